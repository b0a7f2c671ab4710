"""`train` deletes and replaces only the files that a run wrote."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import saved
from support.commands import CONFIG, run, train
from support.reference import assert_close

import deepkernel as dk

pytestmark = pytest.mark.usefixtures("folder")

FORMAT_1 = saved.FILES / "format_1"
SHORT = CONFIG.replace("200", "5")
BESIDE = ["models/big-seed42.safetensors", "checkpoints/random-seeds.json", "gap.png"]
BESIDE += [".draft.scratch", f".{'0' * 32}.scratch", ".lock"]


def put(*names):
    for name in names:
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text('{"mine": 1}')


def are_whole(*names):
    return all(Path("out", name).read_text() == '{"mine": 1}' for name in names)


@pytest.mark.parametrize("option", [[], ["--overwrite"], ["--resume"]])
@pytest.mark.parametrize(
    "name", ["model.safetensors", "metrics.json", "run.json", "checkpoints/default-seed0.json"]
)
def test_a_users_file_in_the_way_is_named_and_kept(name, option):
    put(name, *BESIDE)
    result = train(SHORT, *option)
    assert (result.exit_code, name in result.output, "--overwrite" in result.output) == (2, 1, 0)
    assert are_whole(name, *BESIDE)


def test_overwrite_deletes_the_earlier_run_and_nothing_else():
    put(*BESIDE)
    assert train(SHORT, "--seeds", 2).exit_code == 0
    second = Path("out/models/default-seed1.safetensors")
    killed = second.with_name(f".{second.name}.{'a' * 32}.scratch")
    killed.touch()

    put("model.partial.safetensors")  # a name that the run could have used, and did not
    assert "model.partial.safetensors" in train(SHORT, "--overwrite").output
    assert (second.exists(), are_whole("model.partial.safetensors")) == (True, True)
    Path("out/model.partial.safetensors").unlink()

    record = json.loads(Path("out/run.json").read_text())
    record["files"].append("../data.npz")
    Path("out/run.json").write_text(json.dumps(record))
    assert train(SHORT, "--overwrite").exit_code == 0
    assert [path.exists() for path in (second, killed, Path("data.npz"))] == [False, False, True]
    assert are_whole(*BESIDE)


@pytest.mark.parametrize("option", ["--resume", "--overwrite"])
@pytest.mark.parametrize("earlier", ["format_1", "format_2"])
@pytest.mark.slow
def test_an_earlier_folder_goes_on_or_is_replaced(earlier, option):
    shutil.copytree(saved.FILES / earlier / "run", "out")
    put(*BESIDE)
    assert run("train", FORMAT_1 / "run.toml", "--out", "out", option).exit_code == 0
    runs = json.loads(Path("out/metrics.json").read_text())["variants"]["default"]["runs"]
    assert_close([row["test_rmse"] for row in runs], np.load(FORMAT_1 / "run.npy"), 1e-3)
    assert len(json.loads(Path("out/run.json").read_text())["starts"]) == 1 + (option == "--resume")
    assert (list(Path("out").rglob("*partial*")), are_whole(*BESIDE)) == ([], True)


@pytest.mark.slow
def test_train_runs_where_the_package_is_not_installed():
    script = """
import runpy
from importlib import metadata

find = metadata.Distribution.from_name
metadata.Distribution.from_name = lambda name: find(name.replace("deepkernel", "absent"))
runpy.run_module("deepkernel", run_name="__main__")
"""
    Path("run.toml").write_text(SHORT)
    environment = {**os.environ, "PYTHONPATH": str(Path(dk.__file__).parents[1])}
    command = [sys.executable, "-c", script, "train", "run.toml", "--out", "out"]
    subprocess.run(command, env=environment, check=True)
    assert json.loads(Path("out/run.json").read_text())["starts"][0]["deepkernel"] == dk.__version__


@pytest.mark.parametrize("name", ["models/default-seed1.safetensors", "model.partial.safetensors"])
def test_a_format_1_folder_owns_only_what_its_trials_got_to(name):
    shutil.copytree(FORMAT_1 / "run", "out")
    put(name)
    result = run("train", FORMAT_1 / "run.toml", "--out", "out", "--overwrite")
    assert (name in result.output, are_whole(name)) == (True, True)
