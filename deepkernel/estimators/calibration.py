"""Weights, variances and probabilities, fitted to held-out rows."""

import math

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

_INTERVAL = 0.95


def mean_weights(
    terms: Float[np.ndarray, "n terms"],
    y: Float[np.ndarray, " n"],
    start: Float[np.ndarray, " terms"],
) -> Float[np.ndarray, " terms"]:
    """Nonnegative least squares, with a pull toward `start` that matters where rows are few."""
    pull = 2 * np.sqrt(np.mean((terms @ start - y) ** 2) + 1e-12)
    system = np.vstack([terms, pull * np.eye(len(start))])
    return optimize.nnls(system, np.concatenate([y, pull * start]))[0]


def variance_weights(
    terms: Float[np.ndarray, "n terms"], errors: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " terms"]:
    """The positive mix of `terms` under which `errors` are likeliest. The first term is 1."""
    squares = errors**2 + 1e-12
    units = squares.mean() / (terms.mean(axis=0) + 1e-30)

    def deviance(shares: np.ndarray) -> tuple[float, np.ndarray]:
        variance = terms @ (units * shares)
        slope = (1 - squares / variance) / variance
        return np.mean(np.log(variance) + squares / variance), units * (slope @ terms) / len(terms)

    # With few rows, the constant keeps a large share.
    bounds = [(20 / (20 + len(terms)), None)] + [(0, None)] * (len(units) - 1)
    start = np.eye(len(units))[0]
    weights = units * optimize.minimize(deviance, start, jac=True, bounds=bounds).x
    # Under heavy tails, the likeliest variance gives intervals that cover too much or too little.
    slack = max(0.01, 2 * math.sqrt(_INTERVAL * (1 - _INTERVAL) / len(terms)))
    levels = np.clip([_INTERVAL - slack, _INTERVAL + slack], 0, 1)
    low, high = np.quantile(squares / (terms @ weights), levels) / special.chdtri(1, 1 - _INTERVAL)
    return weights * np.clip(1, low, high if levels[1] < 1 else np.inf)


def logit_weights(
    terms: Float[np.ndarray, "n classes terms"],
    one_hot: Float[np.ndarray, "n classes"],
    start: Float[np.ndarray, " terms"],
) -> tuple[Float[np.ndarray, " terms"], Float[np.ndarray, " classes"]]:
    """The likeliest nonnegative weights and biases, under a unit Gaussian prior around `start`."""
    count, classes = len(start), one_hot.shape[1]
    center = np.concatenate([start, np.zeros(classes)])

    def cost(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(terms @ parameters[:count] + parameters[count:], axis=1)
        excess, moves = np.exp(logs) - one_hot, parameters - center
        slope = np.concatenate([np.einsum("ik,ikt->t", excess, terms), excess.sum(axis=0)])
        return (moves**2).sum() / 2 - (one_hot * logs).sum(), moves + slope

    bounds = [(0, None)] * count + [(None, None)] * classes
    found = optimize.minimize(cost, center, jac=True, bounds=bounds).x
    return found[:count], found[count:]
