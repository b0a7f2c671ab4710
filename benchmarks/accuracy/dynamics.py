"""Learned kernels beside deeptime's VAMPNet: the hidden Prinz potential, and alanine dipeptide.

VAMPNet picks its settings on other seeds, or on validation trajectories. Each Prinz method has a
new process, so its first seed's time includes compilation and whatever else is done once.
"""

import itertools
import time
from pathlib import Path

import jax
import numpy as np

import deepkernel as dk
from deepkernel import algebras, kernels, transfer

from .. import trajectories
from ..timing import describe_machine, fresh, optional_peer
from ..trajectories import PRINZ_LAG, PRINZ_RATES

_SEEDS, _TUNING_SEEDS = range(5), range(10, 13)
_NETWORKS = [
    {"width": width, "depth": depth, "rate": rate}
    for width, depth, rate in itertools.product((16, 64), (2, 3), (3e-3, 1e-2))
]
_ALANINE_LAG, _ALANINE_STEPS = 10, 1000


def learned(X, Y, kernel, key, num_centers, batch_size, steps, **options):
    model = transfer.TransferOperator.from_data(
        X, kernel, rank=4, num_centers=num_centers, key=key, **options
    )
    model = dk.fit(model, X, Y, batch_size=batch_size, steps=steps, progress=False, key=key).model
    return model.condition(X, Y)


def hidden_rates(method, seeds, options):
    """For each seed: the three rates, and the seconds."""
    peer, rows = optional_peer("peers.dynamics") if method == "VAMPNet" else None, []
    for seed in seeds:
        X, Y = transfer.pairs(trajectories.prinz(seed, hidden=True))
        start = time.perf_counter()
        if peer:
            features = peer.vampnet(X, Y, seed=seed, **options)
            times = trajectories.timescales(features(X), features(Y), PRINZ_LAG)
        else:
            key, layers = jax.random.key(seed), [dk.LayerSpec(kernels.RBF(), algebras.Diagonal(4))]
            if method == "DeepRKHM":
                inner = dk.DeepRKHM.from_data(X, 2 * layers, num_centers=32, key=key)
            else:
                inner = dk.layers.Dense([10, 4], key=key)
            fitted = learned(X, Y, kernels.RBF().compose(inner), key, 32, 256, **options)
            times = np.asarray(fitted.timescales(PRINZ_LAG))[1:]
        rows.append([*1 / times, time.perf_counter() - start])
    return np.array(rows)


def _error(rows):
    return np.abs(rows[:, :3] / PRINZ_RATES - 1)


def hidden_prinz(peer):
    runs = [("DeepRKHM", {"steps": 300}), ("Linear map", {"steps": 300})]
    if peer:

        def tuning_error(network):
            return _error(hidden_rates("VAMPNet", _TUNING_SEEDS, network | {"steps": 500})).mean()

        best = min(_NETWORKS, key=tuning_error)
        runs += [("VAMPNet", best | {"steps": steps}) for steps in (250, 500, 1000)]
    print("| Method | Mean rates | Mean error | Worst | First run | Later runs |")
    for method, options in runs:
        rows = fresh("accuracy.dynamics.hidden_rates", method, _SEEDS, options)
        print(
            f"| {method} {options} | {rows[:, :3].mean(axis=0).round(2)} | "
            f"{_error(rows).mean():.1%} | {_error(rows).max():.1%} | {rows[0, 3]:.1f} s | "
            f"{np.median(rows[1:, 3]):.2f} s |",
            flush=True,
        )


def alanine(folder, peer):
    distances, dihedrals = trajectories.alanine(folder)

    def ours(X, Y, seed, **_):
        fitted = learned(X, Y, kernels.RBF(), jax.random.key(seed), 200, 1024, 300, reversible=True)
        return fitted, lambda X: np.asarray(fitted.eigenfunctions(X))[:, 1:]

    def theirs(X, Y, seed, **network):
        return None, peer.vampnet(X, Y, steps=_ALANINE_STEPS, seed=seed, **network)

    def held_out(method, training, testing, seed, **network):
        X, Y = transfer.pairs(list(distances[training]), _ALANINE_LAG)
        start, features = time.perf_counter(), method(X, Y, seed, **network)[1]
        seconds, tests = time.perf_counter() - start, list(distances[testing])
        return trajectories.vamp_score(*map(features, transfer.pairs(tests, _ALANINE_LAG))), seconds

    X, Y = transfer.pairs(list(distances), _ALANINE_LAG)
    print("Timescales, ours:", np.asarray(ours(X, Y, 0)[0].timescales(_ALANINE_LAG))[1:])
    if peer:
        print("Markov model:", peer.markov_timescales(dihedrals, _ALANINE_LAG))
    order = np.arange(len(distances))
    for seed, (training, testing) in enumerate(((order[:5], order[5:]), (order[5:], order[:5]))):
        print(
            f"Held out {testing}, score and seconds. Ours:", held_out(ours, training, testing, seed)
        )
        if peer:
            best = max(
                _NETWORKS, key=lambda x: held_out(theirs, training[:3], training[3:], seed, **x)
            )  # noqa: B023
            print(f"VAMPNet {best}:", held_out(theirs, training, testing, seed, **best), flush=True)


def main(folder: Path | None = None):
    """With a folder that holds alanine_dipeptide.npz, that system; without, the Prinz potential."""
    print(describe_machine())
    peer = optional_peer("peers.dynamics")
    hidden_prinz(peer) if folder is None else alanine(folder, peer)
