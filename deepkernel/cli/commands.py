"""The `deepkernel` command: arguments, messages and exit codes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import numpy as np
import typer

from ..cells import Decimal, Thousands
from ..checks import NumericalError, require_choice
from ..datasets import read_array, read_table, write_predictions
from ..datasets.tables import Table
from ..models import DeepRKHM
from ..protocol import Finished
from ..serialization import load
from ..training import TrainingInterrupted

app = typer.Typer(
    help="Train deep RKHMs from a config, and predict with them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the earlier results at --out.")
]


@app.command()
def train(
    config: Annotated[Path, typer.Argument(help="A TOML file.")],
    out: Annotated[Path, typer.Option(help="The folder for metrics, models and figures.")],
    seeds: Annotated[int | None, typer.Option(min=1, help="How many seeds to run.")] = None,
    variant: Annotated[list[str] | None, typer.Option(help="Run only these variants.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run at --out.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Train every variant and seed of a config."""
    from .comparison import run_experiment  # slow to import, and of no use to `predict`
    from .config import read_config

    with _reported_errors():
        configs = read_config(config)
        for name in variant or []:
            require_choice(name, configs, "--variant")
        changes = {} if seeds is None else {"seeds": seeds}
        chosen = {name: configs[name].model_copy(update=changes) for name in variant or configs}
        summary = run_experiment(
            chosen, out, resume=resume, overwrite=overwrite, announce=_print_trial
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
    data: Annotated[Path, typer.Argument(help="Inputs: CSV, TSV, Parquet, .npy or .npz.")],
    out: Annotated[Path, typer.Option(help="A .csv or .npy file, with one row for each input.")],
    features: Annotated[str, typer.Option(help="The array to read from a .npz file.")] = "X",
    separator: Annotated[
        str | None, typer.Option(help="The character between a text table's cells, or 'tab'.")
    ] = None,
    decimal: Annotated[Decimal, typer.Option(help="A text table's decimal mark.")] = ".",
    thousands: Annotated[
        Thousands | None, typer.Option(help="A text table's thousands separator.")
    ] = None,
    encoding: Annotated[str, typer.Option(help="A text table's encoding.")] = "utf-8",
    skip_rows: Annotated[int, typer.Option(min=0, help="Lines above the header.")] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Predict with a saved model."""
    with _reported_errors():
        require_choice(out.suffix.lower(), (".csv", ".npy"), "The ending of --out")
        if out.exists() and any(map(out.samefile, (model, data))):
            raise FileExistsError(f"{out} is an input of this command. Use another --out.")
        if out.exists() and not overwrite:
            raise FileExistsError(f"{out} exists. Use another --out, or --overwrite.")
        loaded = load(model)
        if not isinstance(loaded, Finished | DeepRKHM):
            raise ValueError(
                f"{model} holds a {type(loaded).__name__}, which does not predict. Pass a model "
                "from train, a fitted estimator, a DeepRKHM or a posterior, not a checkpoint."
            )
        text_options = {
            "separator": separator,
            "decimal": decimal,
            "thousands": thousands,
            "encoding": encoding,
            "skip_rows": skip_rows,
        }
        X = _read_inputs(data, getattr(loaded, "columns", None), features, text_options)
        outputs = loaded.predict(X)
        write_predictions(out, np.asarray(outputs))
    typer.echo(f"Wrote {len(outputs)} predictions to {out}")


def _read_inputs(
    path: Path, columns: tuple[str, ...] | None, features: str, text_options: dict[str, Any]
) -> np.ndarray:
    """Columns by name, where both the model and the file have names, and otherwise in order."""
    if path.suffix.lower() in (".npy", ".npz"):
        array = read_array(path, features)
        if not array.dtype.names:
            return array
        table = Table.from_array(path, array)
    else:
        # Blank rows stay, since the outputs must line up.
        table = read_table(path, drop_blank_rows=False, needed=columns or (), **text_options)
    return table.numbers(columns or table.names_besides([]))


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
    for key, text in {"data": metrics["data"], **lines}.items():
        typer.echo(f"  {_words(key):<15} {text}")


def _words(key: str) -> str:
    return key.replace("_", " ")


@contextmanager
def _reported_errors() -> Iterator[None]:
    """Exit with 2 for bad input, 1 for a numerical failure and 130 for Ctrl-C."""
    try:
        yield
    except TrainingInterrupted as stop:
        _fail(f"{stop.reason} Add --resume to go on.", 130)
    except NumericalError as error:
        _fail(str(error), 1)
    except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
        _fail(str(error), 2)


def _fail(message: str, code: int) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(code)
