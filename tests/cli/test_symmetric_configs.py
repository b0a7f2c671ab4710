from pathlib import Path

import numpy as np
import pytest
from support.commands import train
from support.reference import assert_close

import deepkernel as dk
from deepkernel.cli.config import read_config

CONFIG = """
[data]
source = "file"
path = "fields.npz"
task = "regression"

[model]
num_centers = 8

[[model.layers]]
kernel.type = "equivariant"
kernel.kernel = { type = "rbf" }
kernel.symmetry = { type = "permutations", generators = [[1, 2, 0]], signs = [-1] }

[training]
steps = 50
"""


@pytest.mark.slow
def test_the_saved_model_keeps_its_symmetry_in_the_datas_units(folder, rng):
    X = rng.normal(size=(40, 3)) * [1, 5, 20] + 7
    np.savez("fields.npz", X=X, y=X * np.roll(X, 1, axis=1) ** 2)
    assert train(CONFIG).exit_code == 0
    model = dk.load("out/model.safetensors")
    assert_close(model.predict(-X[:, [1, 2, 0]]), -model.predict(X)[:, [1, 2, 0]], 1e-4)


@pytest.mark.parametrize("scaling", ['scale_inputs = "standard"', 'scale_targets = "shared"'])
def test_a_scaling_that_breaks_the_symmetry_is_refused(scaling, folder):
    Path("run.toml").write_text(CONFIG.replace("[model]", f"{scaling}\n[model]"))
    with pytest.raises(ValueError, match="would break the symmetry"):
        read_config(Path("run.toml"))
