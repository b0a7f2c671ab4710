"""Timing and memory, on whatever device JAX finds."""

import importlib
import platform
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import metadata
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import deepkernel


def machine():
    installed = metadata.packages_distributions()
    packages = [name for name in ("jax", "torch", "gpytorch") if name in installed]
    found = {"Device": describe_machine().partition(",")[0], "Python": platform.python_version()}
    versions = {name: metadata.version(name) for name in packages}
    return found | {"deepkernel": deepkernel.__version__} | versions


def results_folder():
    """Each kind of device has its own."""
    name = describe_machine().partition(",")[0].lower().replace(" ", "-")
    (folder := Path(__file__).parent / "results" / name).mkdir(parents=True, exist_ok=True)
    return folder


def describe_machine():
    from deepkernel.devices import usable_cores  # which an earlier version may lack

    device = jax.devices()[0]
    name = (
        f"{usable_cores()}-core {platform.machine()} CPU"
        if device.platform == "cpu"
        else device.device_kind
    )
    return f"{name}, JAX {jax.__version__}"


def median_seconds(calls, repeats):
    """Each call's median time after a warm-up. The calls take turns, so noise hits them alike."""
    times = [[] for _ in calls]
    for _ in range(1 + repeats):
        for call, record in zip(calls, times, strict=True):
            time.sleep(0.15)  # until the last call's worker threads have stopped spinning
            start, count = time.perf_counter(), 0
            while count == 0 or time.perf_counter() - start < 0.02:  # resolves microseconds
                jax.block_until_ready(call())
                count += 1
            record.append((time.perf_counter() - start) / count)
    return [statistics.median(record[1:]) for record in times]


def matmul():
    """A large float32 product at full precision, and its count of operations."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    a = jnp.asarray(np.random.default_rng(0).normal(size=(size, size)), jnp.float32)
    product = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    return lambda: product(a), 2 * size**3


def matmul_rate():
    call, operations = matmul()
    return operations / median_seconds([call], 15)[0]


@contextmanager
def stopwatch():
    """Fills a dict with the seconds spent tracing and compiling, the rest, and the peak memory."""
    spans, result = [], {}

    def listen(event, start, end, **_):
        if event.startswith("/jax/core/compile"):
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(listen)
    started = time.perf_counter()
    yield result
    total, compiling, reached = time.perf_counter() - started, 0.0, 0.0
    jax.monitoring.unregister_event_time_span_listener(listen)
    for start, end in sorted(spans):  # they nest
        compiling, reached = compiling + max(0, end - max(start, reached)), max(reached, end)
    result |= {"seconds": total - compiling, "compile_seconds": compiling, "peak_mb": peak_mb()}


def peak_mb():
    """The accelerator's peak, or else the process's."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def float64_error(result, function, *arguments):
    """How far `result` is from `function(*arguments)` in float64."""
    with jax.enable_x64():
        return relative_error(result, function(*jax.tree.map(_widened, arguments)))


def relative_error(result, expected):
    """The largest over the items of two tuples, each item taken as one vector."""

    def flat(tree):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=float)

    pairs = zip(result, expected, strict=True) if type(result) is tuple else [(result, expected)]
    return max(float(np.linalg.norm(flat(a) - flat(b)) / np.linalg.norm(flat(b))) for a, b in pairs)


def _widened(leaf):
    if not eqx.is_inexact_array(leaf):
        return leaf
    wide = np.asarray(leaf, np.float64)
    return jax.device_put(wide) if isinstance(leaf, jax.Array) else wide


def optional_peer(module):
    try:
        return importlib.import_module(f"benchmarks.{module}")
    except ModuleNotFoundError as error:
        print(f"A peer is skipped: {error}")
        return None


def fresh(name, *arguments, package=None):
    """Call a function in a new process, which has its own peak memory and compiles anew.

    `package` is a folder with another version of deepkernel, for that process to import.
    """
    if package is not None and not Path(package, "deepkernel").is_dir():
        raise SystemExit(f"{package} holds no deepkernel. Install one there with pip's --target.")
    places = sys.path if package is None else [str(package), *sys.path]
    with (
        mock.patch.object(sys, "path", places),
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        return pool.submit(_call, name, arguments).result()


def _call(name, arguments):
    module, function = name.rsplit(".", 1)
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)
