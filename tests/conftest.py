import gc
import os
from pathlib import Path

os.environ["SCIPY_ARRAY_API"] = "1"  # without it, scikit-learn skips one of its checks

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

gc.set_threshold(50_000, 20, 100)  # tracing makes many objects, and few of them are garbage
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=10,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile as XLA does for users")
    parser.addoption("--full-defaults", action="store_true", help="train as long as users do")


def pytest_configure(config):
    # The tests are small, so their time is nearly all compilation.
    if not config.getoption("optimized"):
        jax.config.update("jax_disable_most_optimizations", True)
        flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
        if jax.__version_info__ < (0, 11):  # later versions have only the emitters that are slow
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join(flags)


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled program takes memory maps, and Linux aborts a process that has 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def optimized():
    """For a test that trains for longer than it compiles."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["float32", "float64"])
def tolerance(request):
    """Runs a test in both precisions, and gives the relative error to expect."""
    with jax.enable_x64(request.param == "float64"):
        yield 1e-9 if request.param == "float64" else 1e-4


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    jax.clear_caches()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"
