import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from support.commands import CONFIG, train

import deepkernel as dk
from deepkernel.cli import trial


def outcome(out):
    metrics = json.loads(Path(out, "metrics.json").read_text())
    runs = [{**run, "seconds": 0} for run in metrics["variants"]["default"]["runs"]]
    return runs, [dk.load(Path(out, run["model"])) for run in runs]


@pytest.mark.slow
@pytest.mark.usefixtures("folder")
def test_ctrl_c_and_resume_on_the_command_line(monkeypatch):
    config = CONFIG + "batch_size = 16\n[report]\ngap_at = [30.0]\n"
    train(config, "--seeds", 2)
    Path("out").rename("whole")
    write = trial.write_json

    def interrupt(path, notes):
        if "seed1" in path.name and "150" in notes["checks"]:
            raise KeyboardInterrupt
        write(path, notes)

    with monkeypatch.context() as patch:
        patch.setattr(trial, "write_json", interrupt)
        result = train(config, "--seeds", 2)
    assert (result.exit_code, "--resume" in result.output) == (130, True)
    assert "holds an earlier run" in train(config).output
    assert (
        "training of variant" in train(config.replace("16", "8"), "--seeds", 2, "--resume").output
    )
    Path("data.npz").rename("kept.npz")
    np.savez("data.npz", X=np.arange(80), y=np.arange(80))
    assert "data_digest of variant" in train(config, "--seeds", 2, "--resume").output
    Path("kept.npz").replace("data.npz")
    assert train(config, "--seeds", 2, "--resume").exit_code == 0
    assert eqx.tree_equal(outcome("out"), outcome("whole"))
    assert not list(Path("out").rglob("*partial*"))

    record = json.loads(Path("out/run.json").read_text())
    config = record["configs"]["default"]
    assert (config["seed"], config["seeds"], config["training"]["optimizer"]) == (0, 2, "adam")
    assert [start["jax"] for start in record["starts"]] == [jax.__version__] * 2


@pytest.mark.slow
@pytest.mark.usefixtures("folder")
def test_a_killed_run_resumes_to_the_same_model():
    config = CONFIG.replace("200", "3000") + "batch_size = 16\ncheck_every = 10\n"
    Path("run.toml").write_text(config + "checkpoint_seconds = 0\n")
    command = [sys.executable, "-c", "from deepkernel.cli import app; app()", "train", "run.toml"]
    subprocess.run([*command, "--out", "whole"], check=True)
    checkpoint = Path("out/checkpoints/default-seed0.safetensors")
    for step in (1, 400, 900):
        with subprocess.Popen([*command, "--out", "out", "--resume"]) as run:
            while not checkpoint.exists() or dk.load(checkpoint)["last"]["step"] < step:
                assert run.poll() is None
                time.sleep(0.05)
            run.send_signal(signal.SIGSTOP)
            try:
                assert (
                    "Another run is writing"
                    in train(Path("run.toml").read_text(), "--overwrite").output
                )
            finally:
                run.kill()
    subprocess.run([*command, "--out", "out", "--resume"], check=True)
    assert eqx.tree_equal(outcome("out"), outcome("whole"))
