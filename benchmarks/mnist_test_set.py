"""Score the models of a `deepkernel train` folder on MNIST's 10,000 test images.

python benchmarks/mnist_test_set.py RUN_FOLDER [IDX_FOLDER]

Without a folder of IDX files, MNIST is downloaded.
"""

import json
import sys
from pathlib import Path

import numpy as np

import deepkernel as dk
from deepkernel import datasets


def main(run_folder, idx_folder=None):
    folder = Path(run_folder)
    X, y = datasets.mnist_from_folder(idx_folder or datasets.download_mnist(), "test")
    for name, variant in json.loads((folder / "metrics.json").read_text())["variants"].items():
        models = [dk.load(folder / run["model"]) for run in variant["runs"]]
        accuracies = [100 * np.mean(model.predict(X) == y) for model in models]
        spread = np.std(accuracies, ddof=min(1, len(models) - 1))
        print(f"{name}: {np.mean(accuracies):.2f} ± {spread:.2f}% over {len(models)} seeds")


if __name__ == "__main__":
    main(*sys.argv[1:])
