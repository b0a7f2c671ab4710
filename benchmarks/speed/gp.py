"""Gaussian processes beside GPyTorch and BoTorch: variational, iterative, and in a loop."""

import re
import time
from pathlib import Path
from typing import Annotated

import equinox as eqx
import jax
import numpy as np
import typer

import deepkernel as dk
from deepkernel import gp, kernels

from ..timing import describe_machine, fresh, stopwatch
from ..uci import load_split, score

CENTERS = BATCH_SIZE = 512
STEPS = (50, 100, 150, 200, 250, 300, 400, 500, 700, 1000)
TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial-optimization.md"


def load(data, name):
    if name != "magic":
        return load_split(data / "uci", name, 0)
    import pandas as pd

    table = pd.read_csv(data / "tables" / "magic.csv.gz").drop_duplicates()
    table = table.iloc[np.random.default_rng(0).permutation(len(table))]
    X, y, cut = table.iloc[:, :-1].to_numpy(), table.iloc[:, -1].to_numpy() == "g", len(table) // 5
    X = (X - X[cut:].mean(axis=0)) / X[cut:].std(axis=0)
    return (X[cut:], 1.0 * y[cut:]), (X[:cut], 1.0 * y[:cut])


def their_nll(data, name, seconds, natural):
    from ..peers.gpytorch_models import svgp

    train, test = load(data, name)
    if name != "magic":
        return score(lambda X, y: svgp(X, y, seconds, CENTERS, False, natural), train, test)["nll"]
    chances = svgp(*train, seconds, CENTERS, True, natural)(test[0])[0]
    return -np.log(np.where(test[1] == 1, chances, 1 - chances)).mean()


def our_nll(data, name, steps):
    (X, y), test = load(data, name)
    with stopwatch() as row:
        key, likelihood = jax.random.key(0), gp.Bernoulli() if name == "magic" else gp.Gaussian()
        model = gp.VariationalGP.from_data(
            X, kernels.Matern52(), likelihood=likelihood, num_centers=CENTERS, key=key
        )
        model = dk.fit(model, X, y, batch_size=BATCH_SIZE, steps=steps, progress=False, key=key)
    return float(model.model.loss(*test)), row["seconds"] + row["compile_seconds"]


def variational(data, seconds=30):
    """Each of our runs starts a new process, and compiles anew."""
    for name in ("kin40k", "protein", "magic"):
        goals = [fresh("speed.gp.their_nll", data, name, seconds, x) for x in (False, True)]
        print(f"{name}: GPyTorch has {goals[0]:.4f} by Adam, {goals[1]:.4f} by natural gradients")
        for steps in STEPS:
            nll, spent = fresh("speed.gp.our_nll", data, name, steps)
            print(f"  {steps} steps: {nll:.4f} in {spent:.1f} s", flush=True)
            if nll <= min(goals):
                break


def one_step(data, rows, noise, peer):
    """The first call of the loss and its gradient. KeOps has compiled before, and we have not."""
    X, y = (part[:rows] for part in load(data, "kin40k")[0])
    if peer is not None:
        from ..peers.gpytorch_models import iterative_step

        iterative_step(X[:1000], y[:1000], noise, 8**0.5, peer == "KeOps")()
    with stopwatch() as row:
        if peer is None:
            key, kernel = jax.random.key(0), kernels.Matern52(np.full(8, 8**0.5))
            solver = gp.ConjugateGradients(key=key)
            model = gp.GaussianProcess(kernel, noise, mean=gp.ConstantMean(), solver=solver)
            step = eqx.filter_value_and_grad(gp.negative_log_marginal_likelihood, has_aux=True)
            (loss, terms), _ = jax.block_until_ready(eqx.filter_jit(step)(model, (X, y)))
            row |= {"loss": loss, **terms}
        else:
            row["loss"] = iterative_step(X, y, noise, 8**0.5, peer == "KeOps")()
    return {name: round(float(value), 4) for name, value in row.items()}


def exact_loss(data, rows):
    X, y = (part[:rows] for part in load(data, "kin40k")[0])
    model = gp.GaussianProcess(kernels.Matern52(np.full(8, 8**0.5)), 0.1)
    return float(-model.log_marginal_likelihood(X, y) / rows)


def iterative(data):
    """Without KeOps, GPyTorch holds several dense matrices, so it gets only a third of the rows."""
    print(f"12000 rows, Cholesky: loss {fresh('speed.gp.exact_loss', data, 12_000):.4f}")
    for rows, noise, peers in (
        (12_000, 0.1, ["dense"]),
        (36_000, 0.1, ["KeOps"]),
        (36_000, 0.01, []),
    ):
        for peer in (None, *peers):
            result = fresh("speed.gp.one_step", data, rows, noise, peer)
            print(f"{rows} rows, noise {noise}, {peer or 'deepkernel'}: {result}", flush=True)


def hartmann(X):
    """In six dimensions, with a maximum of 3.32."""
    widths = [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14]]
    widths += [[3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
    peaks = [[1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991]]
    peaks += [[2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381]]
    squares = (X[..., None, :] - np.array(peaks) / 1e4) ** 2
    return np.exp(-(np.array(widths) * squares).sum(axis=-1)) @ [1.0, 1.2, 3.0, 3.2]


def our_proposer(rng):
    """The tutorial's own code."""
    exec(re.findall(r"```python\n(.*?)```", TUTORIAL.read_text("utf-8"), re.DOTALL)[0], code := {})
    models = [code["first_model"](6)]

    def propose(X, y):
        models[0], point = code["one_round"](models[0], X, y, rng)
        return point

    return propose


def fifty_rounds(seed, is_ours):
    rng = np.random.default_rng(seed)
    X, seconds, compiling = rng.uniform(size=(10, 6)), [], 0
    if is_ours:
        propose = our_proposer(rng)
    else:
        from ..peers.botorch_loop import proposer

        propose = proposer(seed, restarts=10, candidates=512)
    for _ in range(50):
        y, start = hartmann(X), time.perf_counter()
        with stopwatch() as row:
            X = np.vstack([X, propose(X, y)])
        seconds.append(time.perf_counter() - start)
        compiling += row["compile_seconds"] > 0.05
    return np.median(seconds[35:46]), sum(seconds), compiling, hartmann(X).max()


def optimization(_):
    for is_ours in (True, False):
        runs = np.array([fresh("speed.gp.fifty_rounds", seed, is_ours) for seed in range(6)])
        print(
            f"{'deepkernel' if is_ours else 'BoTorch'}: {np.median(runs[:, 0]):.3f} s a round near "
            f"n=50, {np.median(runs[:, 1]):.1f} s in all, at most {runs[:, 2].max():.0f} rounds "
            f"compile; best values {runs[:, 3].round(2)}"
        )


def main(
    data: Annotated[Path, typer.Argument(help="Holds uci/ and tables/magic.csv.gz.")],
    only: Annotated[str | None, typer.Option(help="variational, iterative or optimization")] = None,
):
    print(describe_machine())
    for case in (variational, iterative, optimization):
        if only in (None, case.__name__):
            case(data)
