"""Score the models of a `deepkernel train` folder on MNIST's 10,000 test images.

Without a folder of IDX files, MNIST is downloaded.
"""

import json
from pathlib import Path

import numpy as np

import deepkernel as dk
from deepkernel import datasets


def main(folder: Path, idx_folder: Path | None = None):
    X, y = datasets.mnist_from_folder(idx_folder or datasets.download_mnist(), "test")
    for name, variant in json.loads((folder / "metrics.json").read_text())["variants"].items():
        models = [dk.load(folder / run["model"]) for run in variant["runs"]]
        accuracies = [100 * np.mean(model.predict(X) == y) for model in models]
        spread = np.std(accuracies, ddof=min(1, len(models) - 1))
        print(f"{name}: {np.mean(accuracies):.2f} ± {spread:.2f}% over {len(models)} seeds")
