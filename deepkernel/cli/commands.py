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
from ..estimators.predictors import BlendClassifier, BlendRegressor
from ..models import DeepRKHM
from ..protocol import Finished
from ..serialization import load, save
from ..training import TrainingInterrupted
from .fitting import Kind, Roles, frame_of

app = typer.Typer(
    help="Fit a table or train deep RKHMs from a config, and predict with the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the earlier results at --out.")
]
Separator = Annotated[
    str | None, typer.Option(help="The character between a text table's cells, or 'tab'.")
]
DecimalMark = Annotated[Decimal, typer.Option(help="A text table's decimal mark.")]
ThousandsMark = Annotated[
    Thousands | None, typer.Option(help="A text table's thousands separator.")
]
TextEncoding = Annotated[str, typer.Option(help="A text table's encoding.")]
SkipRows = Annotated[int, typer.Option(min=0, help="Lines above the header.")]
_TEXT_OPTIONS = "separator", "decimal", "thousands", "encoding", "skip_rows"


@app.command()
def fit(
    context: typer.Context,
    table: Annotated[Path, typer.Argument(help="CSV, TSV or Parquet, with a header.")],
    target: Annotated[str, typer.Option(help="The column to predict.")],
    out: Annotated[Path, typer.Option(help="The model file to write.")],
    task: Annotated[Kind | None, typer.Option(help="By default, what the target suggests.")] = None,
    categories: Annotated[
        list[str] | None, typer.Option(help="A column whose numbers are codes. Repeat for more.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(help="A column to leave out. Repeat for more.")
    ] = None,
    weights: Annotated[str | None, typer.Option(help="A column of row weights.")] = None,
    groups: Annotated[
        str | None, typer.Option(help="A column whose equal rows are held out together.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The estimator's random_state.")] = 0,
    separator: Separator = None,
    decimal: DecimalMark = ".",
    thousands: ThousandsMark = None,
    encoding: TextEncoding = "utf-8",
    skip_rows: SkipRows = 0,
    overwrite: Overwrite = False,
) -> None:
    """Fit the default estimator to a table, with no config."""
    with _reported_errors():
        _require_free(out, [table], overwrite)
        rows = read_table(table, needed=[target], **_text_options(context))
        roles = Roles.of(rows, target, weights, groups, categories or (), ignore or ())
        kind, reason = roles.task() if task is None else (task, "--task says so")
        typer.echo(f"Read {len(rows.row_numbers):,} rows. The task is {kind}, since {reason}.")
        estimator = roles.fitted(kind, seed)
        save(out, estimator)
    typer.echo("\n".join([*roles.report(estimator), f"Wrote the model to {out}"]))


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
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="A model file.")],
    data: Annotated[Path, typer.Argument(help="Inputs: CSV, TSV, Parquet, .npy or .npz.")],
    out: Annotated[Path, typer.Option(help="A .csv or .npy file, with one row for each input.")],
    features: Annotated[str, typer.Option(help="The array to read from a .npz file.")] = "X",
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column for each class.")
    ] = False,
    interval: Annotated[
        float | None, typer.Option(help="Add the bounds that hold this share, such as 0.9.")
    ] = None,
    separator: Separator = None,
    decimal: DecimalMark = ".",
    thousands: ThousandsMark = None,
    encoding: TextEncoding = "utf-8",
    skip_rows: SkipRows = 0,
    overwrite: Overwrite = False,
) -> None:
    """Predict with a saved model."""
    with _reported_errors():
        require_choice(out.suffix.lower(), (".csv", ".npy"), "The ending of --out")
        if (probabilities or interval is not None) and out.suffix.lower() != ".csv":
            raise ValueError("Probabilities and intervals are named columns. End --out in .csv.")
        _require_free(out, [model, data], overwrite)
        loaded = load(model)
        if not isinstance(loaded, Finished | DeepRKHM):
            raise ValueError(
                f"{model} holds a {type(loaded).__name__}, which does not predict. Pass a model "
                "from fit or train, an estimator, a DeepRKHM or a posterior, not a checkpoint."
            )
        for is_asked, kind, message in (
            (probabilities, BlendClassifier, "--probabilities needs a classifier"),
            (interval is not None, BlendRegressor, "--interval needs a regressor"),
        ):
            if is_asked and not isinstance(loaded, kind):
                raise ValueError(f"{message} from fit or the estimators, and {model} holds none.")
        X = _read_inputs(data, loaded, features, _text_options(context))
        outputs, more = _answers(loaded, X, probabilities, interval)
        write_predictions(out, outputs, more)
    typer.echo(f"Wrote {len(outputs)} predictions to {out}")


def _text_options(context: typer.Context) -> dict[str, Any]:
    return {name: context.params[name] for name in _TEXT_OPTIONS}


def _require_free(out: Path, inputs: list[Path], overwrite: bool) -> None:
    if out.is_dir():
        raise IsADirectoryError(f"{out} is a folder. Give --out the name of a file.")
    if out.exists() and any(map(out.samefile, inputs)):
        raise FileExistsError(f"{out} is an input of this command. Use another --out.")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists. Use another --out, or --overwrite.")


def _answers(
    model: Any, X: Any, probabilities: bool, interval: float | None
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    if probabilities:
        chances, labels = model.predict_proba(X), model.labels
        columns = {f"probability_{label}": x for label, x in zip(labels, chances.T, strict=True)}
        return np.asarray(labels)[chances.argmax(axis=1)], columns
    bounds = () if interval is None else model.predict_interval(X, interval)
    return np.asarray(model.predict(X)), dict(zip(("lower", "upper"), bounds, strict=False))


def _read_inputs(path: Path, model: Any, features: str, text_options: dict[str, Any]) -> Any:
    """Columns by name, where both the model and the file have names, and otherwise in order."""
    columns = getattr(model, "columns", None)
    if path.suffix.lower() in (".npy", ".npz"):
        array = read_array(path, features)
        if not array.dtype.names:
            return array
        table = Table.from_array(path, array)
    else:
        # Blank rows stay, since the outputs must line up.
        table = read_table(path, drop_blank_rows=False, needed=columns or (), **text_options)
    names = columns or table.names_besides([])
    reads_cells = getattr(model, "encoding", None) is not None
    return frame_of(table, names) if reads_cells else table.numbers(names)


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
