"""Circulant layers beside a Fourier neural operator on Burgers' equation, in the same time.

Both train on the fields and their reflections, and both pick among eight settings by a short run's
error on the validation rows, with 100 fields. Each run has a new process, so ours compiles within
its time.
"""

import itertools
import time
from pathlib import Path

import jax
import numpy as np

import deepkernel as dk
from deepkernel import kernels
from deepkernel.training.optimizers import default_optimizer

from .. import structured
from ..timing import fresh, optional_peer

_BATCH, _DEPTH, _PILOT_STEPS = 8, 4, 200
_WIDTHS, _RATES, _MODES = (16, 32), (3e-3, 1e-2), {"deepkernel": (0, 12), "FNO": (12, 24)}


def circulant(X, Y, loss, *, seconds, width, rate, modes, seed, batch_size):
    start, key = time.perf_counter(), jax.random.key(seed)
    model = dk.DeepRKHM.from_data(
        X, [dk.CirculantSpec(kernels.RBF(), width, modes=modes)] * _DEPTH, key=key
    )
    options = {"objective": dk.Objective(loss), "batch_size": batch_size, "key": key}

    def train(steps, *callbacks):
        optimizer = default_optimizer(steps, rate)
        return dk.fit(model, X, Y, optimizer=optimizer, steps=steps, callbacks=callbacks, **options)

    marks = []  # a pilot run compiles the step, and tells how many fit in what is left
    train(_PILOT_STEPS, lambda progress: marks.append((time.perf_counter(), progress.step)))
    pace = np.min(np.diff(marks, axis=0), axis=0)
    steps = max(
        _PILOT_STEPS, int(0.9 * (start + seconds - time.perf_counter()) * pace[1] / pace[0])
    )
    result = train(steps, lambda _: time.perf_counter() > start + seconds)
    return result.model.predict, int(result.state.step)


def run(name, folder, n, seconds, width, rate, modes, seed):
    task = structured.burgers(folder, n)
    fit = circulant if name == "deepkernel" else optional_peer("peers.fourier_operator").fit
    data, start = map(structured.with_reflections, task.train), time.perf_counter()
    options = {"seconds": seconds, "width": width, "rate": rate, "modes": modes, "seed": seed}
    predict, steps = fit(*data, task.error, batch_size=_BATCH, **options)
    took = time.perf_counter() - start
    errors = (task.error(np.asarray(predict(X)), Y) for X, Y in (task.validation, task.test))
    return *map(float, errors), steps, took


def main(folder: Path, seconds: float = 60, seeds: int = 2):
    names = ["deepkernel", *["FNO"] * bool(optional_peer("peers.fourier_operator"))]
    print(
        "| Fields | Model | Width, rate, modes | Test error, by seed | Steps | Seconds |\n"
        + "|---" * 6
        + "|"
    )
    for name in names:
        trials = {
            setting: fresh("accuracy.fields.run", name, folder, 100, seconds / 4, *setting, seeds)[
                0
            ]
            for setting in itertools.product(_WIDTHS, _RATES, _MODES[name])
        }
        best = min(trials, key=trials.get)
        print(f"{name} on the validation rows: {trials}", flush=True)
        for n in (100, 25):
            runs = [
                fresh("accuracy.fields.run", name, folder, n, seconds, *best, s)
                for s in range(seeds)
            ]
            _, errors, steps, took = np.transpose(runs)
            cells = n, name, best, np.round(errors, 4), f"{steps.mean():,.0f}", f"{took.max():.0f}"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
