"""Running the command line."""

from pathlib import Path

from typer.testing import CliRunner

from deepkernel.cli import app

CONFIG = """
[data]
source = "file"
path = "data.npz"
task = "regression"

[[model.layers]]
kernel = { type = "rbf" }
algebra = { type = "diagonal", dim = 1 }

[training]
steps = 200
"""


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def train(text, *options):
    Path("run.toml").write_text(text)
    return run("train", "run.toml", "--out", "out", *options)
