"""Files that earlier versions wrote, and files that nobody should have written."""

import json
import shutil
import struct

import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import saved
from support.forging import rewrite
from support.reference import assert_close

import deepkernel as dk
from deepkernel.serialization import files

FORMAT_1 = saved.FILES / "format_1"
SAMPLE = FORMAT_1 / "vectors.safetensors"


def in_every_format(*names):
    return pytest.mark.parametrize(
        "file", saved.files_of(names), ids=lambda file: f"{file.parent.name}-{file.stem}"
    )


def expected(file):
    return np.load(file.with_suffix(".npy"))


@in_every_format(*saved.KINDS)
def test_earlier_files_still_predict_the_same(file):
    assert_close(saved.KINDS[file.stem][1](dk.load(file)), expected(file), 1e-4)


@in_every_format("checkpoint")
def test_an_earlier_checkpoint_still_resumes(file, path):
    shutil.copy(file, path)
    checks = []
    result = saved.checkpointed(path, callbacks=[checks.append])
    assert [check.step for check in checks] == [8]
    assert_close(result.model, expected(file), 1e-5)


@in_every_format(*saved.RUNS)
def test_earlier_runs_under_the_default_optimizer_still_resume(file, path):
    shutil.copy(file, path)
    for expected_checks in ([40, 60], []):  # the second time, from the file as it is written now
        checks = []
        result = saved.RUNS[file.stem](path, callbacks=[checks.append])
        assert [check.step for check in checks] == expected_checks
        assert_close(result.history["objective"], expected(file), 1e-3)


def test_a_format_1_run_that_float32_got_wrong_still_resumes(path):
    shutil.copy(file := FORMAT_1 / "sparse_checkpoint.safetensors", path)
    losses = saved.sparse_run(path).history["objective"]
    assert_close(losses[:20], expected(file)[:20], 1e-4)
    assert (len(losses), losses[-1] < losses[19]) == (60, True)


@in_every_format("predictor", "identity_posterior", "sparse_correlated_posterior")
def test_an_earlier_file_still_loads_into_a_template(file):
    assert eqx.tree_equal(dk.load(file, like=saved.KINDS[file.stem][0]()), dk.load(file))


def nested(leaves, *containers):
    return st.recursive(
        leaves,
        lambda parts: st.one_of(
            st.dictionaries(st.text(max_size=3), parts, max_size=3),
            *(st.lists(parts, max_size=3).map(container) for container in containers),
        ),
        max_leaves=8,
    )


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
DTYPES = st.sampled_from(
    ["bool", "uint8", "int64", "float16", "float64", "complex64", "complex128"]
)
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))


@settings(max_examples=200)
@given(nested(SCALARS | ARRAYS | ARRAYS.map(np.transpose), list, tuple))
def test_any_tree_round_trips_bit_for_bit(path, tree):
    def bits(leaf):
        is_array = isinstance(leaf, np.ndarray)
        return (str(leaf.dtype), leaf.shape, leaf.tobytes()) if is_array else repr(leaf)

    dk.save(path, tree)
    assert jax.tree.map(bits, dk.load(path)) == jax.tree.map(bits, tree)


@settings(max_examples=300)
@given(st.integers(0, 10**6), st.binary(min_size=0, max_size=3), st.integers(0, 3) | st.just(10**6))
def test_damage_is_refused_unless_it_changes_nothing(path, position, inserted, removed):
    whole = SAMPLE.read_bytes()
    position %= len(whole)
    path.write_bytes(whole[:position] + inserted + whole[position + removed :])
    try:
        loaded = dk.load(path)
    except dk.ModelFileError:
        return
    assert eqx.tree_equal(loaded, dk.load(SAMPLE), typematch=True)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@settings(max_examples=300)
@given(st.integers(0, 10**6), nested(SCALARS | st.sampled_from(["Kernel", "Frozen"]), list))
def test_a_forged_structure_raises_no_other_error(path, place, value):
    shutil.copy(SAMPLE, path)
    structure = files._read(path)[0]
    found = list(places(structure))
    parent, key = found[place % len(found)]
    parent[key] = value
    rewrite(path, structure=json.dumps(structure))
    try:
        loaded = dk.load(path)
    except dk.ModelFileError:
        return
    assert isinstance(loaded, dk.DeepRKHM)


def test_huge_claims_and_deep_nesting_are_refused(path):
    tensor = {"x": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}}
    header = json.dumps(tensor).encode()
    for content, message in [
        (struct.pack("<Q", 2**60), "the limit is 4,194,304"),
        (struct.pack("<Q", len(header)) + header, "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(dk.ModelFileError, match=message):
            dk.load(path)
    entry = {"array": "0", "shape": [2], "dtype": "float64", "host": True}
    for structure, message in [
        ('{"list":[' * 101 + "]}" * 101, "200 levels"),
        ("[" * 10**6, "damaged"),
        (json.dumps({**entry, "shape": [10**12]}), "shape and dtype"),
        (json.dumps({"list": [entry, entry]}), "damaged"),
    ]:
        dk.save(path, [np.ones(2)])
        rewrite(path, structure=structure)
        with pytest.raises(dk.ModelFileError, match=message):
            dk.load(path)


def test_what_could_not_be_loaded_is_not_saved(path):
    with pytest.raises(dk.ModelFileError, match="too many parts"):
        dk.save(path, "x" * files.MAX_HEADER_BYTES)
    assert not path.exists()
