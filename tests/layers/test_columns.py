import dataclasses

import jax
import numpy as np
from support.reference import assert_close, normal

from deepkernel.layers import ColumnLayer


def test_a_column_layer_interpolates_between_its_knots(rng):
    X = np.column_stack([rng.integers(4, size=50), rng.integers(3, size=50) ** 2]).astype(float)
    layer, new = ColumnLayer.from_data(X, 3, key=jax.random.key(0)), rng.uniform(-1, 5, (20, 2))
    assert_close(layer.apply(new), np.c_[new, np.zeros(20)], 1e-6)
    weights = np.zeros(layer.weights.shape, np.float32)
    weights[:5] = normal(rng, 5, 3)
    layer = dataclasses.replace(layer, _weights=jax.device_put(weights))

    def additive(X):
        heights = (np.r_[0, own.cumsum()] for own in (weights[:3, 2], weights[3:5, 2]))
        return sum(map(np.interp, X.T, ([0, 1, 2, 3], [0, 1, 4]), heights))

    assert_close(layer.apply(new)[:, 2], additive(new) - additive(X).mean(), 1e-5)
    assert_close(layer.squared_norm(), (weights**2).sum(axis=0).max(), 1e-5)
