"""Where work runs: the platform, and rows spread over a mesh of devices."""

import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from .checks import require_type

_ROWS = "deepkernel_rows"
_FEW_CORES = 4


def by_platform(*, cpu: Any, accelerator: Any) -> Any:
    """A tile that fits a CPU's cache would starve a GPU."""
    return cpu if jax.default_backend() == "cpu" else accelerator


def row_mesh(mesh: Mesh | None) -> Mesh | None:
    """All devices of a user's mesh, whatever its axes, along the one axis that splits rows."""
    require_type(mesh, Mesh | None, "mesh", 'a mesh, such as jax.make_mesh((8,), ("rows",))')
    return None if mesh is None else Mesh(mesh.devices.ravel(), (_ROWS,), (AxisType.Auto,))


def tracing_on(mesh: Mesh | None) -> AbstractContextManager[Any]:
    """Inside `jit`, the mesh that `split_rows`, `joined` and `on_each_device` act on."""
    return nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def device_count() -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size if _ROWS in mesh.auto_axes else 1


def split_rows(tree: PyTree[Array]) -> PyTree[Array]:
    return _constrained(tree, PartitionSpec(_ROWS))


def joined(tree: PyTree[Array]) -> PyTree[Array]:
    """Whole on every device."""
    return _constrained(tree, PartitionSpec())


def _constrained(tree: PyTree[Array], spec: PartitionSpec) -> PyTree[Array]:
    return tree if device_count() == 1 else jax.lax.with_sharding_constraint(tree, spec)


def on_each_device(function: Callable[[Any], Any], rows: PyTree[Array]) -> Any:
    """A row-wise function on each device's own rows. XLA cannot split a loop over them itself."""
    count, devices = len(jax.tree.leaves(rows)[0]), device_count()
    if devices == 1:
        return function(rows)

    def by_device(column: Array) -> Array:
        padding = jnp.repeat(column[:1], -count % devices, axis=0)
        return jnp.concatenate([column, padding]).reshape(devices, -1, *column.shape[1:])

    results = jax.vmap(function)(split_rows(jax.tree.map(by_device, rows)))
    return jax.tree.map(lambda column: jax.lax.collapse(column, 0, 2)[:count], results)


def replicate(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Arrays that every process holds alike, as arrays on all devices. JAX checks that they do."""
    if mesh is None:
        return tree
    sharding = NamedSharding(mesh, PartitionSpec())

    def put(leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(put(jax.random.key_data(leaf)), dtype=leaf.dtype)
        with jax.enable_x64(jax.enable_x64.value or isinstance(leaf, Array)):  # none is rounded
            return jax.device_put(np.asarray(leaf), sharding)

    return jax.tree.map(put, tree)


def distribute(
    read: Callable[[slice], np.ndarray], shape: tuple[int, ...], axis: int, mesh: Mesh | None
) -> Array:
    """An array that is split along `axis`. A process calls `read` only for its devices' parts."""
    with jax.enable_x64():  # `read` has chosen the dtype
        if mesh is None:
            return jax.device_put(read(slice(None)))
        sharding = NamedSharding(mesh, PartitionSpec(*[None] * axis, _ROWS))
        return jax.make_array_from_callback(shape, sharding, lambda index: read(index[axis]))  # pyright: ignore


def local_copy(tree: PyTree[Array], mesh: Mesh | None) -> PyTree[Array]:
    """Replicated arrays as ordinary ones, on this process's first device."""
    return tree if mesh is None else jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


def usable_cores() -> int:
    """Those that this process may run on, which a scheduler or `taskset` can limit."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def undivided_cores() -> AbstractContextManager[Any]:
    """On a small CPU, keep LAPACK on one thread.

    After each call its own threads spin, on the cores that XLA's threads need next.
    """
    if jax.default_backend() != "cpu" or usable_cores() > _FEW_CORES:
        return nullcontext()
    return _ONE_BLAS_THREAD


class _OneBlasThread:
    """The limit is the whole process's, so the first to enter sets it and the last lifts it."""

    def __init__(self) -> None:
        self._lock, self._holders, self._limit = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._holders == 0:
                self._limit.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
            self._holders += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders == 0:
                self._limit.close()


_ONE_BLAS_THREAD = _OneBlasThread()


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    importlib.import_module("scipy.linalg")  # JAX's LAPACK, which must be loaded to be found
    return threadpoolctl.ThreadpoolController()
