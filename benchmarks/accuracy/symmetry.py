"""Equivariant closed forms beside flat ones, with fit's defaults. A ridge starts at 1e-6."""

import time
from pathlib import Path

import jax
import numpy as np

import deepkernel as dk
from deepkernel import gp, kernels, symmetries

from .. import structured


def score(form, kernel, task, **options):
    start = time.perf_counter()
    model = dk.fit(
        form.from_data(task.train[0], kernel, **options), *task.train, key=jax.random.key(0)
    ).model
    predictions = np.asarray(model.condition(*task.train).predict(task.test[0]))
    return f"{task.error(predictions, task.test[1]):.4f} ({time.perf_counter() - start:.0f} s)"


def main(folder: Path):
    tasks = {f"Water, {name}": structured.water(folder, name) for name in structured.WATER}
    tasks |= {"Square root": structured.square_root(), "Burgers": structured.burgers(folder, 100)}
    points = np.arange(tasks["Burgers"].train[0].shape[1])
    dihedral = symmetries.Permutations([np.roll(points, 1), -points % len(points)], signs=[1, -1])
    tasks["Burgers, with the reflection"] = tasks["Burgers"]._replace(symmetry=dihedral)
    print("| Task | Flat ridge | Equivariant ridge | Equivariant GP |\n|---|---|---|---|")
    for name, task in tasks.items():
        kernel = kernels.Equivariant(kernels.Matern52(), task.symmetry)
        cells = [score(gp.KernelRidge, kernels.Matern52(), task, ridge=1e-6)]
        cells += [score(gp.KernelRidge, kernel, task, ridge=1e-6)]
        cells += [score(gp.GaussianProcess, kernel, task)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
