"""The Fourier neural operator of the neuraloperator package, trained for a given time."""

import math
import time

import jax
import numpy as np
import torch
from neuralop.models import FNO

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def fit(X, Y, loss, *, seconds, width, rate, modes, seed, batch_size):
    """With no positional embedding it commutes with shifts, which then need no augmentation."""
    start = time.perf_counter()
    torch.manual_seed(seed)
    model = FNO((2 * modes,), 1, 1, width, positional_embedding=None).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=1e-4)
    X, Y = (torch.as_tensor(A, dtype=torch.float32, device=DEVICE) for A in (X, Y))
    steps = 0
    while (done := (time.perf_counter() - start) / seconds) < 1:
        share = min(done / 0.05, (1 + math.cos(math.pi * max(done - 0.05, 0) / 0.95)) / 2)
        optimizer.param_groups[0]["lr"] = rate * share
        rows = torch.randperm(len(X))[:batch_size]
        optimizer.zero_grad()
        loss(model(X[rows, None])[:, 0], Y[rows]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        steps += 1

    @torch.no_grad()
    def predict(X):
        inputs = torch.as_tensor(np.asarray(X), dtype=torch.float32, device=DEVICE)
        return model(inputs[:, None])[:, 0].cpu().numpy()

    return predict, steps
