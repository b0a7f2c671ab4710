import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.gaussian_process import kernels as sk

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_heat_flow_overfits_without_regularization(tmp_path):
    accuracies = runpy.run_path(str(EXAMPLES / "heat_flow.py"))["main"](tmp_path / "heat.png")
    (free_train, free_test), (train, test) = accuracies
    assert free_train > train
    assert test > free_test + 0.05
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_nuts_matches_the_posterior_on_a_grid():
    example = runpy.run_path(str(EXAMPLES / "numpyro_hyperparameters.py"))
    samples, X, y = example["main"](), example["X"], example["y"]
    grid = np.stack(np.meshgrid(np.linspace(-2.5, 2, 30), np.linspace(-5, -1, 30)), -1).reshape(
        -1, 2
    )

    def log_density(log_lengthscale, log_noise):
        covariance = sk.Matern(np.exp(log_lengthscale), nu=2.5)(X[:, None]) + np.exp(
            log_noise
        ) * np.eye(len(X))
        prior = stats.norm.logpdf([log_lengthscale, log_noise], [0, -3]).sum()
        return prior + stats.multivariate_normal(cov=covariance).logpdf(y)

    weights = np.exp([log_density(*point) for point in grid])
    mean = np.average(grid, axis=0, weights=weights)
    deviation = np.sqrt(np.average((grid - mean) ** 2, axis=0, weights=weights))
    draws = np.log([samples["lengthscale"], samples["noise_variance"]])
    np.testing.assert_allclose((draws.mean(axis=1) - mean) / deviation, 0, atol=0.25)
    np.testing.assert_allclose(draws.std(axis=1), deviation, rtol=0.2)


@pytest.mark.slow
def test_the_transfer_operators_figures(tmp_path, optimized):
    error, (fixed, learned) = runpy.run_path(str(EXAMPLES / "transfer_operators.py"))["main"](
        tmp_path
    )
    assert error < 0.03
    np.testing.assert_allclose(learned, [4.235, 21.42, 35.74], rtol=0.12)
    assert fixed[2] > 2 * learned[2]
    assert len(list(tmp_path.glob("*.png"))) == 2


def test_every_example_is_run_here():
    source = Path(__file__).read_text(encoding="utf-8")
    assert [path.name for path in EXAMPLES.glob("*.py") if f'"{path.name}"' not in source] == []
