"""The `deepkernel` command: arguments, messages and exit codes."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import numpy as np
import typer

from .checks import NumericalError, require_choice
from .config import read_config
from .datasets import read_array
from .experiments import run_experiment
from .models import Predictor
from .models import predict as predict_outputs
from .serialization import load
from .training import TrainingInterrupted

app = typer.Typer(
    help="Train deep RKHMs from a config, and predict with them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Delete all earlier results at --out.")
]


@app.command()
def train(
    config: Annotated[Path, typer.Argument(help="A TOML file.")],
    out: Annotated[Path, typer.Option(help="The folder for metrics, models and figures.")],
    seeds: Annotated[int | None, typer.Option(min=1, help="How many seeds to run.")] = None,
    variant: Annotated[list[str] | None, typer.Option(help="Run only these variants.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Train every variant and seed of a config."""
    with _reported_errors():
        configs = read_config(config)
        for name in variant or []:
            require_choice(name, configs, "--variant")
        chosen = {name: configs[name] for name in variant or configs}
        summary = run_experiment(
            chosen, out, seeds=seeds, overwrite=overwrite, announce=_print_trial
        )
    for name, results in summary["variants"].items():
        if (count := len(results["runs"])) > 1:
            mean, std = results["mean"], results["std"]
            keys = [key for key in mean if key.startswith(("test_", "gap"))]
            figures = [f"{_words(key)} {mean[key]:.4g} ± {std[key]:.2g}" for key in keys]
            typer.echo(f"{name}, {count} seeds: {', '.join(figures)}")
    if summary["failures"]:
        _fail("\n".join(summary["failures"]), 1)
    typer.echo(f"Wrote metrics.json, the model and figures to {out}")


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="A model file.")],
    data: Annotated[Path, typer.Argument(help="Inputs, in a .npy or .npz file.")],
    out: Annotated[Path, typer.Option(help="A .csv or .npy file, with one row for each input.")],
    features: Annotated[str, typer.Option(help="The array to read from a .npz file.")] = "X",
    overwrite: Overwrite = False,
) -> None:
    """Predict with a saved model."""
    with _reported_errors():
        require_choice(out.suffix.lower(), (".csv", ".npy"), "The ending of --out")
        if out.exists() and not overwrite:
            raise FileExistsError(f"{out} exists. Use another --out, or --overwrite.")
        loaded, X = load(model), read_array(data, features)
        outputs = loaded.predict(X) if isinstance(loaded, Predictor) else predict_outputs(loaded, X)
        _write_predictions(out, np.asarray(outputs))
    typer.echo(f"Wrote {len(outputs)} predictions to {out}")


def _write_predictions(path: Path, predictions: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, predictions)
        return
    names = [
        "_".join(["prediction", *map(str, index)]) for index in np.ndindex(predictions.shape[1:])
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([names, *predictions.reshape(-1, len(names)).tolist()])


def _print_trial(variant: str, metrics: dict[str, Any]) -> None:
    typer.echo(
        f"{variant}, seed {metrics['seed']}: {metrics['steps']} steps, {metrics['seconds']:.0f} s"
    )
    if "test_accuracy" in metrics:
        lines = {key: f"{metrics[key]:.2%}" for key in ("train_accuracy", "test_accuracy")}
    else:
        lines = {key: f"{metrics[key]:.4g}" for key in ("train_rmse", "test_rmse")}
    if "pf_norm" in metrics:
        layers = ", ".join(f"{norm:.4g}" for norm in metrics["pf_norms"]) or "none"
        lines["PF norm"] = (
            f"{metrics['pf_norm']:.4g} (per layer: {layers}; ridge {metrics['pf_ridge']:g}, "
            f"{metrics['pf_samples']} samples)"
        )
    elif "pf_unavailable" in metrics:
        lines["PF norm"] = metrics["pf_unavailable"]
    if "rkhm_norm" in metrics:
        lines["RKHM norm"] = f"{metrics['rkhm_norm']:.4g}"
    for key, text in lines.items():
        typer.echo(f"  {_words(key):<15} {text}")


def _words(key: str) -> str:
    return key.replace("_", " ")


@contextmanager
def _reported_errors() -> Iterator[None]:
    """Exit with 2 for bad input, 1 for a numerical failure and 130 for Ctrl-C."""
    try:
        yield
    except TrainingInterrupted as stop:
        _fail(stop.reason, 130)
    except NumericalError as error:
        _fail(str(error), 1)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        _fail(str(error), 2)


def _fail(message: str, code: int) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(code)
