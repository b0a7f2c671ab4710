"""The paper's claims on tasks where the matrices' structure matters, over five seeds."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import deepkernel as dk
from deepkernel import kernels, losses, regularizers, symmetries

from .. import structured

_SEEDS, _STEPS, _BATCH, _WEIGHTS = 5, 1000, 16, (1e-4, 1e-2)
TERMS = {
    "RKHM norm": lambda weight: regularizers.RKHMNorm(weight, all_layers=True),
    "PF norm": lambda weight: regularizers.PerronFrobenius(weight, subsample=8),
    "The paper's Gram term": lambda weight: regularizers.GramSpectrum(weight / 100, subsample=8),
}


def as_circulant(signals):
    """A signal is a circulant matrix, whose eigenvalues are its Fourier coefficients."""
    return jnp.fft.fft(signals, norm="ortho")


def logarithm_of(loss, as_matrices):
    """Half of it, so that one weight suits a regularizer on every task."""
    return lambda *pair: jnp.log(loss(*map(as_matrices, pair))) / 2


def layer(symmetry):
    return dk.LayerSpec(kernels.Equivariant(kernels.Matern52(), symmetry))


def compare(name, task, layers, as_matrices):
    trace, operator = (logarithm_of(x, as_matrices) for x in (losses.trace, losses.operator_norm))

    def errors(loss, terms, seed, rows):
        key, (X, Y) = jax.random.key(seed), rows
        model = dk.DeepRKHM.from_data(task.train[0], layers, num_centers=32, key=key)
        options = {"objective": dk.Objective(loss, terms), "steps": _STEPS, "batch_size": _BATCH}
        outputs = np.asarray(dk.fit(model, *task.train, key=key, **options).model.predict(X))
        return task.error(outputs, Y), np.exp(operator(outputs, Y) - operator(0 * Y, Y))

    variants = {"Trace loss": (trace, {}), "Operator-norm loss": (operator, {})}
    for title, term in TERMS.items():  # its weight is chosen on another seed and on other rows
        scores = [errors(trace, {"term": term(w)}, _SEEDS, task.validation)[0] for w in _WEIGHTS]
        term = term(_WEIGHTS[np.argmin(scores)])
        variants[f"{title}, at {term.weight:.0e}"] = trace, {"term": term}
    plain = None
    for title, variant in variants.items():
        runs = np.array([errors(*variant, seed, task.test) for seed in range(_SEEDS)])
        plain = runs if plain is None else plain
        cells = [f"{column.mean():.4f} ± {column.std(ddof=1):.4f}" for column in runs.T]
        wins = (runs[:, 0] < plain[:, 0]).sum()
        print(f"| {name} | {title} | {' | '.join(cells)} | {wins} |", flush=True)


def main(folder: Path, task: list[str] | None = None):
    rotations = [layer(symmetries.Rotations(output)) for output in ("points", "matrix")]
    dimer, fields = structured.water(folder, "dimer"), structured.burgers(folder, 25)
    cases = {
        "Square root": (
            structured.square_root(),
            [layer(symmetries.Conjugation())] * 2,
            jnp.asarray,
        ),
        "Water dimer": (dimer, rotations, jnp.asarray),
        "Burgers": (fields, [dk.CirculantSpec(kernels.RBF(), 8)] * 3, as_circulant),
    }
    print("| Task | Variant | Test error | In the operator norm | Seeds that beat the trace loss |")
    print("|---" * 5 + "|")
    for name, case in cases.items():
        if not task or name in task:
            compare(name, *case)
