"""Ten tables as users have them, with categories, gaps and classes."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

CLASSIFICATION = "adult", "bank", "churn", "hypothyroid", "letter", "magic", "phoneme", "spambase"
REGRESSION = "ames", "california"
NAMES = CLASSIFICATION + REGRESSION
_MOST_ROWS = 20_000


def load_split(folder, name, split):
    """Training and test rows. Regression targets are standardized by the training rows."""
    table = pd.read_csv(Path(folder) / f"{name}.csv.gz", keep_default_na=False, na_values=[""])
    table = table.drop_duplicates()
    table = table.iloc[np.random.default_rng(split).permutation(len(table))]
    test, train = table.iloc[: len(table) // 5], table.iloc[len(table) // 5 :][:_MOST_ROWS]
    parts = [(rows.iloc[:, :-1].reset_index(drop=True), rows.iloc[:, -1]) for rows in (train, test)]
    if name in CLASSIFICATION:
        return [(X, np.array(y.tolist())) for X, y in parts]
    mean, deviation = parts[0][1].mean(), parts[0][1].std(ddof=0)
    return [(X, (y.to_numpy() - mean) / deviation) for X, y in parts]


def score(fit, name, train, test):
    """`fit(X, y, classify)` gives a function from rows to probabilities, or to targets."""
    start, cpu_start = time.perf_counter(), time.process_time()
    predict = fit(*train, name in CLASSIFICATION)
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    predicted = np.asarray(predict(test[0]), float)
    if name in CLASSIFICATION:
        predicted /= predicted.sum(axis=1, keepdims=True)
        return {"loss": log_loss(test[1], predicted, labels=np.unique(train[1])), **times}
    return {"loss": float(np.sqrt(np.mean((predicted.ravel() - test[1]) ** 2))), **times}
