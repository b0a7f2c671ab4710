"""Compiling the library's own programs, with XLA options that hold for them alone."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import equinox as eqx
import jax
from jax.extend.core import get_opaque_trace_state

Options = tuple[tuple[str, Any], ...]

# What each kind of work asks of XLA on a CPU.
LARGE: Options = (("xla_cpu_prefer_vector_width", 512),)
# The older emitters compile in half the time, and their loops can take twice as long.
USUAL: Options = (("xla_cpu_use_fusion_emitters", False), *LARGE)
# With a few dozen centers, the default level unrolls whole loops: seconds, for nothing.
SMALL: Options = (*USUAL, ("xla_backend_optimization_level", 1))
ONCE: Options = (*USUAL, ("xla_backend_optimization_level", 0))  # not worth optimizing
_MANY_ROWS = 2048
_usual: ContextVar[Options] = ContextVar("usual", default=USUAL)


class Program:
    """`eqx.filter_jit(function)`. Inside another program it takes that one's options."""

    def __init__(self, function: Callable[..., Any], options: Options = USUAL) -> None:
        functools.update_wrapper(self, function)
        self._function, self._options = function, options

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.jitted(*arguments, **keywords)

    def using(self, options: Options) -> "Program":
        return Program(self._function, options)

    @property
    def jitted(self) -> Any:
        is_tuned = jax.default_backend() == "cpu" and is_outermost()
        options = _usual.get() if self._options is USUAL else self._options
        return _jitted(self._function, options if is_tuned else ())


class SizedProgram(Program):
    """One that is compiled for speed if an argument has many rows."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_large = any(x.shape[:1] >= (_MANY_ROWS,) for x in arguments if eqx.is_array(x))
        return (self.using(LARGE) if is_large else self).jitted(*arguments, **keywords)


@contextmanager
def usually(options: Options) -> Iterator[None]:
    """In this thread, programs that ask for nothing special get these options."""
    token = _usual.set(options)
    try:
        yield
    finally:
        _usual.reset(token)


def size_class(rows: int, per_doubling: int = 8) -> int:
    """The next of a few sizes, whose programs then serve all that lie between."""
    stride = max(32, (1 << (rows - 1).bit_length()) // (2 * per_doubling))
    return -(-rows // stride) * stride


@functools.cache
def _jitted(function: Callable[..., Any], options: Options) -> Any:
    known = dict(filter(_is_known, options))
    return eqx.filter_jit(function, compiler_options=known or None)  # pyright: ignore


@functools.cache
def _is_known(option: tuple[str, Any]) -> bool:
    """XLA's options come and go between releases, and it refuses those that it lacks."""
    try:
        jax.jit(lambda: None).lower().compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return False
    return True


def is_outermost() -> bool:
    """Whether no JAX transformation is at work."""
    now = get_opaque_trace_state()
    with jax.core.eval_context():  # pyright: ignore
        return now == get_opaque_trace_state()
