"""From `from_data` through a first `fit` to the first `predict`, for three layers."""

import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import deepkernel as dk

from ..timing import float64_error, fresh, stopwatch

REPEATS = 5


def first_use(term=None, checked=True):
    terms = {
        "norm": lambda: dk.regularizers.RKHMNorm(0.01, all_layers=True),
        "pf": lambda: dk.regularizers.PerronFrobenius(0.01, subsample=64),
    }
    X, key = np.random.default_rng(0).normal(size=(1024, 8)), jax.random.key(0)
    layers = [dk.LayerSpec(dk.kernels.Matern32(), dk.algebras.Diagonal(w)) for w in (16, 16, 1)]
    objective = dk.Objective(regularizers={} if term is None else {term: terms[term]()})
    with stopwatch() as row:
        times = [time.perf_counter()]
        model = jax.block_until_ready(dk.DeepRKHM.from_data(X, layers, key=key))
        times.append(time.perf_counter())
        model = dk.fit(
            model, X, X[:, 0], objective=objective, steps=1, batch_size=256, key=key
        ).model
        times.append(time.perf_counter())
        outputs = jax.block_until_ready(model.predict(X))
        times.append(time.perf_counter())
    row["note"] = "from_data {:.1f}, fit {:.1f}, predict {:.1f}".format(*np.diff(times))
    return row | (
        {"error": float64_error(outputs, dk.DeepRKHM.predict, model, X)} if checked else {}
    )


def fusions(package=None):
    """The fused loops in all optimized programs, which XLA compiles one by one."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, XLA_FLAGS=f"--xla_dump_to={folder} --xla_dump_hlo_as_text"),
    ):
        fresh("speed.startup.first_use", None, False, package=package)
        programs = Path(folder).glob("*after_optimizations.txt")
        return sum(program.read_text().count(" fusion(") for program in programs)


def cases(earlier):
    """The kinds take turns, and each one's best run counts: noise only ever adds."""
    kinds = {"": (None, None), "norm": ("norm", None), "pf": ("pf", None)}
    kinds |= {} if earlier is None else {"earlier": (None, earlier)}
    runs = [
        [fresh("speed.startup.first_use", term, package=folder) for term, folder in kinds.values()]
        for _ in range(REPEATS)
    ]
    best = (min(rows, key=_total) for rows in zip(*runs, strict=True))
    rows = dict(zip(kinds, best, strict=True))
    cold = rows[""]
    cold["note"] += f"; {fusions()} fusions"
    if earlier is not None:
        cold["gain"] = _total(rows["earlier"]) / _total(cold)
        cold["note"] += f", earlier {fusions(earlier)}"
    yield "First use", cold
    for term, name in {"norm": "`RKHMNorm`", "pf": "the PF term"}.items():
        added = rows[term]["compile_seconds"] / cold["compile_seconds"] - 1
        yield f"First use with {name}", rows[term] | {"note": f"adds {added:.0%} to compiling"}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(
            os.environ,
            JAX_COMPILATION_CACHE_DIR=folder,
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        ),
    ):
        _, cached = (fresh("speed.startup.first_use") for _ in range(2))
    yield "First use, cached", cached


def _total(row):
    return row["seconds"] + row["compile_seconds"]
