import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import numpy as np
import pytest
from support.commands import CONFIG, run, train

import deepkernel as dk
from deepkernel import datasets
from deepkernel.cli import trial
from deepkernel.cli.config import read_config
from deepkernel.cli.task import Task
from deepkernel.models import Scaler

CONFIGS = Path(__file__).parents[2] / "configs"


def test_the_demo(tmp_path):
    result = run("train", CONFIGS / "digits.toml", "--out", tmp_path)
    assert re.search("test accuracy.*PF norm.*RKHM norm", result.output, re.DOTALL)
    accuracy = json.loads((tmp_path / "metrics.json").read_text())["test_accuracy"]
    assert accuracy >= 0.97
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")
    data = datasets.digits(seed=0)
    predictions = dk.load(tmp_path / "model.safetensors").predict(data.X_test.reshape(-1, 64))
    assert np.mean(predictions == data.y_test) == accuracy


def test_regression_in_the_datas_own_units(folder):
    assert train(CONFIG).exit_code == 0
    for name in ("y.npy", "y.csv"):
        assert run("predict", "out/model.safetensors", "data.npz", "--out", name).exit_code == 0
    with np.load("data.npz") as data:
        np.testing.assert_allclose(np.load("y.npy"), data["y"], rtol=0, atol=3)
    np.testing.assert_array_equal(np.loadtxt("y.csv", skiprows=1), np.load("y.npy"))

    before = Path("out/model.safetensors").read_bytes()
    assert "--overwrite" in train(CONFIG).output
    assert (
        "--overwrite"
        in run("predict", "out/model.safetensors", "data.npz", "--out", "y.csv").output
    )
    assert train(CONFIG.replace("dim = 1", "dim = 2"), "--overwrite").exit_code == 2
    assert Path("out/model.safetensors").read_bytes() == before

    np.save("wide.npy", np.ones((3, 2)))
    assert "(3, 2)" in run("predict", "out/model.safetensors", "wide.npy", "--out", "z.csv").output


def test_text_labels_a_head_and_early_stopping(folder):
    text = CONFIG.replace('"regression"', '"classification"\ntarget = "label"')
    assert train(text + "validation_fraction = 0.2\npatience = 2\n[model.head]\n").exit_code == 0
    run("predict", "out/model.safetensors", "data.npz", "--out", "y.csv")
    rows = list(csv.reader(Path("y.csv").read_text().splitlines()))
    assert (len(rows), rows[0], rows[1], rows[-1]) == (81, ["prediction"], ["early"], ["late"])


def test_variants_and_seeds(folder):
    text = CONFIG + "[variants.long]\n[variants.short]\ntraining.steps = 5\n"
    assert train(text, "--seeds", 2).exit_code == 0
    metrics = json.loads(Path("out/metrics.json").read_text())
    long, short = metrics["variants"].values()
    errors = [trial["test_rmse"] for trial in long["runs"]]
    assert errors[0] != errors[1]
    assert metrics["test_rmse"] == np.mean(errors) < short["mean"]["test_rmse"]
    assert long["std"]["test_rmse"] == np.std(errors, ddof=1)
    assert len(list(folder.rglob("*.safetensors"))) == 4


def test_a_diverged_run_keeps_its_last_good_model_and_the_others_go_on(folder):
    wild = 'training = { optimizer = "sgd", learning_rate = 1e12, clip = 0 }'
    result = train(f"{CONFIG}[variants.wild]\n{wild}\n[variants.tame]\n")
    assert result.exit_code == 1
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert (list(metrics["variants"]), len(metrics["failures"])) == (["tame"], 1)
    assert re.search(r"diverged at step \d+.*model.partial.safetensors", result.output)
    assert np.isfinite(dk.load("out/model.partial.safetensors").predict([1.7e9])).all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"rbf"', '"gauss"', r"model.layers\[0\].kernel.type: 'gauss' is not one of 'rbf', .*'lap"),
        ('"rbf"', '"rbf", lengthscale = -1', r"layers\[0\].kernel: lengthscale must be positive"),
        ('"rbf"', '"rbf", variance = "big"', r"layers\[0\].kernel.variance: .*number"),
        ('"rbf"', '"heat", variance = 2', r"kernel: unknown key 'variance'; .* time, normalized"),
        (
            "steps = 200",
            '[objective.regularizers.r]\ntype = "rkhm_norm"',
            "r.weight: this key is req",
        ),
        ("steps", "stpes", "training: unknown key 'stpes'; the valid keys are steps, batch_size"),
        ("steps = 200", 'optimizer = "adm"', "training.optimizer: .*'adam', 'adamw' or 'sgd'"),
        ("steps = 200", "steps = 0", "training.steps: .*greater than 0"),
        (", dim = 1", "", r"model.layers\[0\].algebra.dim: this key is required"),
        ('source = "file"', "", "data.source: this key is required"),
        ('{ type = "rbf" }', '"rbf"', r"kernel: must be a table"),
        ("dim = 1", "dim = 3", r"shape \(3,\).*dim = 1"),
        ("data.npz", "absent.npz", "No such file.*absent.npz"),
        ("task =", 'target = "z"\ntask =', "no array named 'z'. It has: X, y, label"),
        ("[training]", "[training", "not valid UTF-8 TOML.*line 11"),
    ],
)
def test_a_wrong_config_names_the_key_and_the_choices(folder, old, new, message):
    result = train(CONFIG.replace(old, new))
    assert result.exit_code == 2
    assert re.search(message, result.output)


def test_a_late_variant_is_refused_before_any_training(folder):
    result = train(CONFIG + "[variants.a]\n[variants.b]\ndata.shape = [2]\n")
    assert "Variant b: data.shape" in result.output
    assert not Path("out").exists()


def test_a_reshaping_model_takes_the_datas_own_shape():
    values = np.arange(24.0).reshape(6, 2, 2)
    np.testing.assert_array_equal(
        Scaler.from_data(values, 2.0, (4,)).apply(values), values.reshape(6, 4) / 2
    )


def test_every_layer_reaches_patch_layers(folder):
    layers = 'every_layer = { kernel.type = "rbf", jitter = 0.5 }\n'
    layers += 'layers = [{ type = "patch", channels = 2 }]'
    Path("run.toml").write_text(f'data.source = "digits"\n[model]\n{layers}')
    assert read_config(Path("run.toml"))["default"].model.layers[0].jitter == 0.5


def test_nested_kernel_tables(folder):
    product = '{ type = "matrix_product", kernel = { type = "laplacian" }, a_blocks_of_ones = 2 }'
    kernel = f'{{ type = "sum", parts = [{product}, {{ type = "periodic", period = 3 }}] }}'
    Path("run.toml").write_text(
        CONFIG.replace('{ type = "rbf" }', kernel).replace("dim = 1", "dim = 4")
    )
    built = read_config(Path("run.toml"))["default"].model.layers[0].build().kernel
    np.testing.assert_array_equal(built.left.a, np.kron(np.eye(2), np.ones((2, 2))))
    assert built.right.kernel.period == pytest.approx(3)


def test_a_kernel_reaches_configs_by_its_constructor_alone(folder):
    table = '{ type = "scaled", scale = 3, kernel = { type = "polynomial", degree = 4 } }'
    Path("run.toml").write_text(CONFIG.replace('{ type = "rbf" }', table))
    built = read_config(Path("run.toml"))["default"].model.layers[0].build().kernel.kernel
    assert eqx.tree_equal(built, 3.0 * dk.kernels.Polynomial(4))


def test_checks_score_a_sample_and_the_end_every_row(folder, monkeypatch):
    counts, scores = [], Task.scores
    monkeypatch.setattr(trial, "_WATCHED_ROWS", 10)
    monkeypatch.setattr(
        Task,
        "scores",
        lambda task, *rest: counts.append(len(task.data.y_train)) or scores(task, *rest),
    )
    assert train(CONFIG).exit_code == 0
    assert counts[:-1] == [10] * 5
    assert counts[-1] >= 60


@pytest.mark.slow
def test_the_command_keeps_its_programs_where_it_can(folder):
    Path("run.toml").write_text(CONFIG)
    command = [
        sys.executable,
        "-m",
        "deepkernel",
        "train",
        "run.toml",
        "--overwrite",
        "--out",
        "out",
    ]
    models, environment = [], {k: v for k, v in os.environ.items() if not k.startswith("JAX_COMP")}
    for caches in ("caches", "caches", "run.toml"):  # empty, filled, and not a folder
        places = environment | {"XDG_CACHE_HOME": str(folder / caches), "MPLCONFIGDIR": str(folder)}
        assert subprocess.run(command, env=places, capture_output=True, check=True).stderr == b""
        models.append(dk.load("out/model.safetensors"))
    assert list(Path("caches/deepkernel").glob("jit_advance*"))
    assert eqx.tree_equal(*models)
