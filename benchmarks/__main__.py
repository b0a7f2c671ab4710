"""The one entry point: python -m benchmarks SUITE NAME."""

import os
from importlib import import_module

import typer

SUITES = {
    "speed": ["table", "operations", "spectral", "likelihood", "gp", "shifts", "transfer"],
    "accuracy": [
        "tables",
        "regression",
        "classification",
        "ablation",
        "gp",
        "uncertainty",
        "mnist",
        "symmetry",
        "fields",
        "dynamics",
    ],
    "theory": ["bound_growth", "generalization", "claims"],
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for suite, names in SUITES.items():
    group = typer.Typer(help=import_module(f"benchmarks.{suite}").__doc__, no_args_is_help=True)
    app.add_typer(group, name=suite)
    for name in names:
        module = import_module(f"benchmarks.{suite}.{name}")
        group.command(name.replace("_", "-"), help=module.__doc__)(module.main)

if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # peers need GPU memory too
    app(prog_name="python -m benchmarks")
