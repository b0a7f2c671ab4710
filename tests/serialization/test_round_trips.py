import inspect
import json
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import saved
from support.forging import rewrite
from support.reference import normal, perturbed
from support.samples import matrix_kernel, small_model

import deepkernel as dk
from deepkernel import algebras, estimators, kernels
from deepkernel.serialization import tags

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(20, 2))


def test_every_built_in_part_round_trips_in_complex128(x64, path, rng):
    inputs = normal(rng, 4, 3, 3, is_complex=True)
    scalar = (
        2.0 * kernels.Matern12() * kernels.RationalQuadratic(dk.frozen(2.0)) + kernels.Polynomial()
    )
    specs = [
        dk.LayerSpec(scalar, algebras.BlockDiagonal((1, 2), dtype=np.complex128)),
        dk.LayerSpec(matrix_kernel("sum", True)[0], algebras.Full(3, complex)),
        dk.LayerSpec(matrix_kernel("polynomial", True)[0], algebras.Circulant(3, complex)),
    ]
    model = dk.DeepRKHM.from_data(inputs, specs, head=dk.layers.Dense([9, 2], key=KEY), key=KEY)
    dk.save(path, model)
    assert model.layers[0].weights.dtype == np.complex128
    assert eqx.tree_equal(dk.load(path), model, typematch=True)
    with jax.enable_x64(False), pytest.raises(dk.ModelFileError, match="JAX_ENABLE_X64"):
        dk.load(path)


def test_a_new_process_predicts_the_same(path, tmp_path, rng):
    model = perturbed(small_model(X), rng)
    dk.save(path, model)
    np.save(tmp_path / "X.npy", X)
    script = (
        "import jax, numpy as np, deepkernel as dk;"
        "jax.config.update('jax_disable_most_optimizations', True);"
        "np.save('y.npy', dk.load('model.safetensors').predict(np.load('X.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), model.predict(X))


def own_model(seed=0, width=4, activation=jax.nn.relu, transform=jnp.sin):
    network = eqx.nn.MLP(2, 2, width, 1, activation, key=jax.random.key(seed))
    return {"network": network, "kernel": kernels.RBF(1.0 + seed).compose(transform)}


def test_own_modules_load_into_a_template(path):
    dk.save(path, own_model(seed=1))
    assert eqx.tree_equal(dk.load(path, like=own_model()), own_model(seed=1))
    with pytest.raises(dk.ModelFileError, match="like="):
        dk.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 5}, r"weight.shape is \[4, 2\] in the file and \[5, 2\]"),
        ({"activation": jax.nn.gelu}, "activation is 'relu' in the file and 'gelu'"),
        ({"transform": jnp.cos}, "'sin' in the file and 'cos'"),
    ],
)
def test_a_wrong_template_is_refused(path, change, message):
    dk.save(path, own_model())
    with pytest.raises(dk.ModelFileError, match=message):
        dk.load(path, like=own_model(**change))


def test_a_file_cannot_name_code_to_run(path):
    dk.save(path, kernels.RBF())
    rewrite(path, structure=json.dumps({"type": "this.s", "fields": {}}))
    with pytest.raises(dk.ModelFileError, match="kind that this version"):
        dk.load(path)
    assert "this" not in sys.modules


def test_damaged_and_newer_files_are_refused(path):
    dk.save(path, kernels.RBF(2.0))
    whole = path.read_bytes()
    for data, message in [(whole[:-3], "damaged"), (whole[:-1] + b"\x01", "has changed")]:
        path.write_bytes(data)
        with pytest.raises(dk.ModelFileError, match=message):
            dk.load(path)
    path.write_bytes(whole)
    rewrite(path, format_version="4")
    with pytest.raises(dk.ModelFileError, match="version 4.*Upgrade"):
        dk.load(path)


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    dk.save(path, kernels.RBF(2.0))
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        dk.save(path, kernels.RBF(3.0))
    assert eqx.tree_equal(dk.load(path), kernels.RBF(2.0))
    assert list(path.parent.iterdir()) == [path]


def test_a_save_follows_a_link_and_keeps_the_mode(path):
    dk.save(path, kernels.RBF(2.0))
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path.name)
    dk.save(link, kernels.RBF(3.0))
    assert eqx.tree_equal(dk.load(path), kernels.RBF(3.0))
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    with pytest.raises(OSError, match="regular file"):
        dk.save(path.parent, kernels.RBF())


def test_keys_and_narrow_dtypes_round_trip(path):
    keys = [jax.random.key(1, impl=name) for name in ("rbg", "unsafe_rbg", "threefry2x32")]
    dtypes = [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4]
    tree = keys, [jnp.asarray(np.arange(3).astype(dtype)) for dtype in dtypes]
    dk.save(path, tree)
    for loaded in (dk.load(path), dk.load(path, like=tree)):
        assert eqx.tree_equal(loaded, tree, typematch=True)


@pytest.mark.parametrize("dtype", ["U1", "O", "M8[D]", ">f4", "i1,i1"])
def test_an_array_that_could_not_be_loaded_is_not_saved(path, dtype):
    with pytest.raises(TypeError, match="odd has dtype"):
        dk.save(path, {"odd": np.zeros(2, dtype)})
    assert not path.exists()


def test_a_tag_belongs_to_one_class(path):
    class Linear(eqx.Module):
        pass

    Linear.__module__ = "deepkernel.elsewhere"
    dk.save(path, kernels.Linear())
    assert type(dk.load(path)) is kernels.Linear
    for twin in (tags.Tag("Linear", "a:Linear"), tags.Tag("Other", "deepkernel.kernels:Linear")):
        with pytest.raises(ValueError, match="twice"):
            tags.indexed([*tags.TAGS.values(), twin])


def test_every_public_class_has_a_tag():
    modules = [dk, algebras, kernels, dk.layers, dk.gp, estimators, dk.rkhm, dk.regularizers]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    classes = {x for x in public if inspect.isclass(x) and issubclass(x, eqx.Module)}
    assert {x for x in classes if not inspect.isabstract(x)} - set(tags.tag_names()) == set()


def test_a_file_holds_no_factor_and_no_error_text(path, rng):
    inputs = normal(rng, 300, 2)
    for model in (dk.gp.GaussianProcess, dk.gp.GaussianProcessClassifier):
        dk.save(path, model(kernels.RBF(1.0)).condition(inputs, inputs[:, 0] > 0))
        assert path.stat().st_size < 300 * 300
    dk.save(path, dk.positive(2.0, name="The width"))
    assert b"width" not in path.read_bytes()


@pytest.mark.parametrize("centers", [None, X[:5]])
def test_an_ensemble_of_posteriors_round_trips(centers, path):
    def posterior(noise):
        return dk.gp.GaussianProcess(kernels.RBF(), noise, centers=centers).condition(X, X[:, 0])

    ensemble = eqx.filter_vmap(posterior)(jnp.array([1e-3, 0.3]))
    dk.save(path, {"all": ensemble})
    variances = eqx.filter_vmap(lambda posterior: posterior.mean_and_variance(X + 0.1)[1])
    np.testing.assert_allclose(variances(dk.load(path)["all"]), variances(ensemble), rtol=1e-5)


@pytest.mark.slow
def test_an_estimators_model_loads_without_scikit_learn():
    script = (
        "import sys, numpy, deepkernel; sys.modules['sklearn'] = None;"
        "print(deepkernel.load(sys.argv[1]).predict(numpy.ones((3, 4))).shape)"
    )
    file = saved.FILES / "format_1" / "regressor.safetensors"
    assert subprocess.check_output([sys.executable, "-c", script, file], text=True) == "(3,)\n"
