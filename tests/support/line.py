"""A straight line to fit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import deepkernel as dk

KEY = jax.random.key(1)
ADAM = optax.adam(3e-2)
X = np.random.default_rng(0).normal(size=(60, 2))
y = np.sin(2 * X[:, 0]) * X[:, 1]


def least_squares(weights, batch, *, key):
    return jnp.mean((batch[0] @ weights - batch[1]) ** 2)


def fit_line(**options):
    options = {"objective": least_squares, "optimizer": optax.sgd(0.1), "key": KEY, **options}
    return dk.fit(jnp.zeros(2), X, y, **options)
