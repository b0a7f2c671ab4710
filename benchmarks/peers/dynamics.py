"""deeptime's VAMPNet and Markov model."""

import jax
import numpy as np
import torch
from deeptime.decomposition.deep import VAMPNet
from deeptime.markov.msm import MaximumLikelihoodMSM

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def vampnet(X, Y, *, width, depth, rate, steps, seed, batch_size=1024):
    """Three features of standardized inputs. Batches are cut by hand, since a loader is slower."""
    torch.manual_seed(seed)
    mean, spread = X.mean(axis=0), X.std(axis=0)
    now, later = (torch.tensor((A - mean) / spread, dtype=torch.float32) for A in (X, Y))
    sizes = [X.shape[1], *[width] * depth]
    hidden = [x for size in sizes[:-1] for x in (torch.nn.Linear(size, width), torch.nn.ELU())]
    lobe = torch.nn.Sequential(*hidden, torch.nn.Linear(width, 3)).to(DEVICE)
    network, now, later = (
        VAMPNet(lobe, None, DEVICE, learning_rate=rate),
        now.to(DEVICE),
        later.to(DEVICE),
    )
    for _ in range(steps):
        rows = torch.randint(len(X), (batch_size,))
        network.partial_fit((now[rows], later[rows]))
    model = network.fetch_model()
    return lambda X: model.transform(((X - mean) / spread).astype(np.float32))


def markov_timescales(dihedrals, lag, cells=24):
    """Of a reversible Markov model on a grid of the two angles, which are in radians."""
    bins = np.floor((dihedrals / (2 * np.pi) % 1) * cells).astype(int) % cells
    states = list(np.unique(bins[..., 0] * cells + bins[..., 1], return_inverse=True)[1])
    return MaximumLikelihoodMSM(lagtime=lag).fit_fetch(states).timescales(3)
