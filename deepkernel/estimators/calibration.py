"""Weights, variances and probabilities, fitted to held-out rows."""

import math

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

_INTERVAL = 0.95
_WEIGHT_PRECISION = 4  # a rare class leaves few rows to judge the terms by
_LEVELS = 65
_PRIOR_ROWS = 20  # of normal errors, beside the held-out ones

Weights = Float[np.ndarray, " n"]


def mean_weights(
    terms: Float[np.ndarray, "n terms"],
    y: Float[np.ndarray, " n"],
    start: Float[np.ndarray, " terms"],
    weights: Weights,
) -> Float[np.ndarray, " terms"]:
    """Nonnegative least squares, with a pull toward `start` that matters where rows are few."""
    terms, y = terms * np.sqrt(weights)[:, None], y * np.sqrt(weights)
    pull = 2 * np.sqrt(np.mean((terms @ start - y) ** 2) + 1e-12)
    system = np.vstack([terms, pull * np.eye(len(start))])
    return optimize.nnls(system, np.concatenate([y, pull * start]))[0]


def variance_weights(
    terms: Float[np.ndarray, "n terms"], errors: Float[np.ndarray, " n"], weights: Weights
) -> Float[np.ndarray, " terms"]:
    """The positive mix of `terms` under which `errors` are likeliest. The first term is 1."""
    squares, weights = errors**2 + 1e-12, weights / weights.sum()
    units = weights @ squares / (weights @ terms + 1e-30)

    def deviance(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        variance = terms @ (units * shares)
        slope = weights * (1 - squares / variance) / variance
        return weights @ (np.log(variance) + squares / variance), units * (slope @ terms)

    # With few rows, the constant keeps a large share.
    bounds = [(20 / (20 + len(terms)), None)] + [(0, None)] * (len(units) - 1)
    start = np.eye(len(units))[0]
    mix = units * optimize.minimize(deviance, start, jac=True, bounds=bounds).x
    # Under heavy tails, the likeliest variance gives intervals that cover too much or too little.
    slack = max(0.01, 2 * math.sqrt(_INTERVAL * (1 - _INTERVAL) / len(terms)))
    levels = np.clip([_INTERVAL - slack, _INTERVAL + slack], 0, 1)
    low, high = _quantiles(squares / (terms @ mix), levels, weights) / special.chdtri(
        1, 1 - _INTERVAL
    )
    return mix * np.clip(1, low, high if levels[1] < 1 else np.inf)


def error_quantiles(scores: Float[np.ndarray, "n k"], weights: Weights) -> tuple[np.ndarray, float]:
    """A `Spread`'s scores and reach. From few errors, they stay near the normal law's."""
    rows = weights.sum() ** 2 / (weights**2).sum()
    reach = max(1.0, -float(special.ndtri(min(3 / rows, 0.5))))  # three rows lie beyond
    normal = np.linspace(-reach, reach, _LEVELS)
    found = np.column_stack([_quantiles(x, special.ndtr(normal), weights) for x in scores.T])
    trust = rows / (rows + _PRIOR_ROWS)
    return trust * found + (1 - trust) * normal[:, None], reach


def _quantiles(values: np.ndarray, levels: np.ndarray, weights: Weights) -> np.ndarray:
    """A new value falls into each gap between these, and beyond each end, equally often."""
    order, even = np.argsort(values), weights.mean()
    places = (weights[order].cumsum() + (even - weights[order]) / 2) / (weights.sum() + even)
    return np.interp(levels, places, values[order])


def logit_start(is_correction: np.ndarray) -> Float[np.ndarray, " terms"]:
    """The network's logits count half beside a GP's standardized shares, which are smaller."""
    start = 1.0 * ~is_correction
    start[0] /= start.sum()
    return start


def logit_weights(
    terms: Float[np.ndarray, "n classes terms"],
    one_hot: Float[np.ndarray, "n classes"],
    start: Float[np.ndarray, " terms"],
    log_shares: Float[np.ndarray, " classes"],
    weights: Weights,
) -> tuple[Float[np.ndarray, " terms"], Float[np.ndarray, " classes"]]:
    """The likeliest nonnegative weights and biases, under a Gaussian prior around these."""
    count, classes = len(start), one_hot.shape[1]
    center = np.concatenate([start, log_shares])
    precisions = np.repeat([_WEIGHT_PRECISION, 1], [count, classes])

    def cost(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(terms @ parameters[:count] + parameters[count:], axis=1)
        excess, moves = weights[:, None] * (np.exp(logs) - one_hot), parameters - center
        slope = np.concatenate([np.einsum("ik,ikt->t", excess, terms), excess.sum(axis=0)])
        pull = precisions * moves
        return pull @ moves / 2 - weights @ (one_hot * logs).sum(axis=1), pull + slope

    bounds = [(0, None)] * count + [(None, None)] * classes
    found = optimize.minimize(cost, center, jac=True, bounds=bounds).x
    return found[:count], found[count:]
