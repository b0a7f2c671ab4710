"""Sample a GP's hyperparameters with NumPyro's NUTS, through deepkernel's marginal likelihood.

pip install numpyro
python examples/numpyro_hyperparameters.py
"""

import jax
import numpy as np
import numpyro
from numpyro.distributions import LogNormal
from numpyro.infer import MCMC, NUTS

from deepkernel import gp, kernels

rng = np.random.default_rng(0)
X = rng.uniform(-3, 3, 40)
y = np.sin(2 * X) + 0.2 * rng.normal(size=40)


def model(X, y):
    lengthscale = numpyro.sample("lengthscale", LogNormal(0.0, 1.0))
    noise_variance = numpyro.sample("noise_variance", LogNormal(-3.0, 1.0))
    process = gp.GaussianProcess(kernels.Matern52(lengthscale), noise_variance)
    numpyro.factor("likelihood", process.log_marginal_likelihood(X, y))


def main():
    sampler = MCMC(NUTS(model), num_warmup=300, num_samples=1000, progress_bar=False)
    sampler.run(jax.random.key(0), X, y)
    sampler.print_summary()
    return sampler.get_samples()


if __name__ == "__main__":
    main()
