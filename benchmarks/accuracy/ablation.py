"""What each part of the default estimators earns inside the whole, on splits 3 to 5.

A set of over 2,000 rows gets split 3 only. A term of the blend is left out by weighing the others
again. Any other change is a new fit.
"""

import collections
import functools
from pathlib import Path
from unittest import mock

import numpy as np
from scipy import special

from deepkernel.estimators import DeepRKHMClassifier, DeepRKHMRegressor, calibration
from deepkernel.layers import ColumnLayer

from .. import tables, uci
from ..timing import results_folder

SETS = "concrete", "airfoil", "pol", "california", "churn", "spambase", "phoneme", "letter"
FITS = {
    "a linear column layer": {"num_knots": 2},
    "1 kernel layer in place of 3": {"depth": 1},
    "plus the PF norm, at 0.02": {"pf_weight": 0.02},
}
LEFT_OUT = {  # the terms are the network, a residual and a target in each view, and the GP
    "no corrections": range(1, 7),
    "none in the first layer's view": (1, 2),
    "none in the last layer's view": (3, 4),
    "none in the stretched view": (5, 6),
    "none of the targets themselves": (2, 4, 6),
    "no closed-form layer": (7,),
}


def fitted(name, train, num_knots=32, **options):
    """The model, and its held-out rows with their terms."""
    cls = DeepRKHMClassifier if name in tables.CLASSIFICATION else DeepRKHMRegressor
    estimator, kept = cls(**options), []
    trained, build = estimator._trained, ColumnLayer.from_data
    estimator._trained = lambda *arguments: kept.append(trained(*arguments)) or kept[0]
    with mock.patch.object(ColumnLayer, "from_data", functools.partial(build, num_knots=num_knots)):
        return estimator.fit(*train).model_, kept[0]


def loss(model, trained, test, left_out=()):
    (X, y), held = test, trained.held
    is_used = ~np.isin(np.arange(model.model.weights.shape[1]), left_out)
    known = trained.fitted.estimates.means[..., is_used]
    new = model.model.estimate(model.scaled(X))[1].means[..., is_used]
    if model.labels is None:
        start = ~trained.fitted.is_correction[is_used]
        weights = calibration.mean_weights(
            known[:, 0], held.y[:, 0], start / start.sum(), held.weights
        )
        return uci.rmse(model.targets.invert(new @ weights), y)
    start = calibration.logit_start(trained.fitted.is_correction[is_used])
    log_shares = np.log(held.y.mean(axis=0))
    weights, biases = calibration.logit_weights(known, held.y, start, log_shares, held.weights)
    return -special.log_softmax(new @ weights + biases, axis=1)[y[:, None] == model.labels].mean()


def column(name, splits):
    losses = collections.defaultdict(float)
    for train, test in splits:
        whole = fitted(name, train)
        losses["whole"] += loss(*whole, test)
        for label, options in FITS.items():
            losses[label] += loss(*fitted(name, train, **options), test)
        for label, terms in LEFT_OUT.items():
            losses[label] += loss(*whole, test, terms)
    return [f"{losses[label] / losses['whole']:.3f}" for label in FITS | LEFT_OUT]


def main(uci_folder: Path, tables_folder: Path):
    columns = []
    for name in SETS:
        source, folder = (tables, tables_folder) if name in tables.NAMES else (uci, uci_folder)
        splits = (3, 4, 5) if name in uci.SMALL else (3,)
        columns.append(column(name, [source.load_split(folder, name, split) for split in splits]))
        print(name, *columns[-1], flush=True)
    rows = [
        ["Change", *SETS],
        ["---"] * (1 + len(SETS)),
        *zip(FITS | LEFT_OUT, *columns, strict=True),
    ]
    text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    (results_folder() / "ablation.md").write_text(text)
    print(text)
