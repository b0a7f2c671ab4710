"""Training as pure functions, usable under `jit`, `grad` and `vmap`."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from .. import devices
from ..checks import is_traced, require_count, require_key, require_type
from ..objective import Objective
from ..parameters import partition
from ..programs import ONCE, Program
from ..protocol import Finished, as_model
from .batches import Batches, Whole, rows_per_step
from .goal import Goal, History
from .optimizers import shared
from .packing import unpacked
from .rows import Rows


class State(eqx.Module):
    """All that a run needs to go on. Its leaves are arrays, so JAX's own transformations take it.

    At a step whose objective, gradient or update is not finite, `diverged` is set, `params` return
    to the last ones with a finite objective, and nothing changes any more.
    """

    params: PyTree
    optimizer_state: PyTree
    key: PRNGKeyArray
    step: Int[Array, "..."]
    diverged: Bool[Array, "..."]
    _last_good: PyTree
    _fixed_arrays: PyTree
    _other_leaves: tuple[tuple[Any, ...], Any] = eqx.field(static=True)

    @property
    def model(self) -> Any:
        leaves, structure = self._other_leaves
        others = jax.tree.unflatten(structure, leaves)
        return eqx.combine(unpacked(self.params), self._fixed_arrays, others)


def init(model: PyTree, optimizer: optax.GradientTransformation, *, key: PRNGKeyArray) -> State:
    """The state before the first step."""
    require_key(key)
    require_type(optimizer, optax.GradientTransformation, "optimizer", "like optax.adam(1e-2)")
    require_model(model)
    params, rest = partition(model)
    arrays, others = eqx.partition(rest, eqx.is_array)
    leaves, structure = jax.tree.flatten(others)
    params = jax.tree.map(_strongly_typed, params)
    return State(
        params=params,
        optimizer_state=Program(_init_optimizer, ONCE)(shared(optimizer).init, params),
        key=key,
        step=jax.device_put(np.int32(0)),
        diverged=jax.device_put(np.False_),
        _last_good=params,
        _fixed_arrays=arrays,
        _other_leaves=(tuple(leaves), structure),
    )


def require_model(model: Any) -> None:
    is_opaque = jax.tree_util.all_leaves([model]) and not eqx.is_array(model)
    if isinstance(model, Finished | State) or is_opaque:
        raise TypeError(
            f"A {type(model).__name__} is not trained by gradient. Pass a DeepRKHM or a closed "
            "form. A FitResult, a State and a Predictor have theirs at .model, dk.training.run "
            "goes on from a State, and an estimator has its own fit."
        )


def require_untraced(tree: Any) -> None:
    if is_traced(tree):
        raise TypeError(
            "dk.fit reads values on the host, so it cannot run under jit, grad or vmap. Use "
            "dk.training.init and dk.training.run, which can."
        )


def _init_optimizer(init: Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
    return jax.tree.map(_strongly_typed, init(params))


def _strongly_typed(leaf: Any) -> Array:
    """A weakly typed leaf would change type in the first update, and compile the loop again."""
    return jnp.asarray(leaf, jax.typeof(leaf).dtype)


def run(
    state: State,
    X: Any,
    y: Any,
    *,
    optimizer: optax.GradientTransformation,
    steps: int,
    objective: Callable[..., Any] | None = None,
    batch_size: int | None = None,
    sample_weight: Any = None,
    extras: Mapping[str, Any] | None = None,
) -> tuple[State, History]:
    """Take `steps` steps, and return the new state and each step's terms, before its update.

    Batches and keys depend on the state's key and step alone, so two runs of 50 steps equal one
    of 100. Each epoch is a new shuffle, less the rows that do not fill a batch. After a divergence
    the history is NaN. A gradient through the run takes memory that grows as the root of `steps`.
    """
    require_type(state, State, "state", "from dk.training.init, or a FitResult's state")
    steps = require_count(steps, "steps")
    data = Whole.of(Rows.weighted(X, y, sample_weight, extras).take())
    batch_size = rows_per_step(batch_size, len(data.X))
    model = state.model
    if objective is None and batch_size is not None:
        as_model(model)._check_minibatches()
    goal = Goal.of(checked_objective(objective, model), model, len(data.X))
    return _in_stretches(state, data, goal, shared(optimizer), steps, batch_size)


@Program
def _in_stretches(
    state: State, data: Whole, goal: Goal, optimizer: Any, steps: int, batch_size: int | None
) -> tuple[State, History]:
    """A gradient keeps the state at the start of each stretch, and takes its steps again."""
    length, until = math.isqrt(steps), state.step + steps

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def stretch(state: State, _: None) -> tuple[State, History]:
        batches = (
            data if batch_size is None else data.drawn(state.step, length, batch_size, state.key)
        )
        return _steps(state, batches, goal, optimizer, length, until, jax.checkpoint)

    state, history = jax.lax.scan(stretch, state, length=-(-steps // length))
    return state, jax.tree.map(lambda rows: jax.lax.collapse(rows, 0, 2)[:steps], history)


def checked_objective(objective: Any, model: Any) -> Callable[..., Any]:
    if objective is None:
        return getattr(model, "default_objective", None) or Objective()
    try:
        inspect.signature(objective).bind("model", "batch", key=None)
    except TypeError:
        raise TypeError(
            f"objective must be a function of (model, batch, key=); got {objective!r:.80}. Wrap a "
            "loss as dk.Objective(losses.mse)."
        ) from None
    return objective


@Program
def advance(
    state: State,
    data: Batches,
    goal: Goal,
    optimizer: optax.GradientTransformation,
    steps: int,
    until: Int[Array, ""] | np.ndarray,
    mesh: Mesh | None = None,
) -> tuple[State, History]:
    """`steps` steps, idle from step `until` on, so that a short last run compiles nothing new."""
    with devices.tracing_on(mesh):
        return devices.joined(_steps(state, data, goal, optimizer, steps, until))


def _steps(
    state: State,
    data: Batches,
    goal: Goal,
    optimizer: Any,
    steps: int,
    until: Any,
    around_each: Callable[[Any], Any] = lambda step: step,
) -> tuple[State, History]:
    step = jax.jit(lambda state, batch: _step(state, batch, goal, optimizer))

    def idle(state: State, batch: Any) -> tuple[State, History]:
        return state, jax.tree.map(_blank, step.eval_shape(state, batch)[1])

    def step_or_idle(state: State, _: None) -> tuple[State, History]:
        batch = devices.split_rows(data.at(state.step))
        return jax.lax.cond((state.step < until) & ~state.diverged, step, idle, state, batch)

    return jax.lax.scan(around_each(step_or_idle), state, length=steps)


def update(
    optimizer: Any, state: PyTree, params: PyTree, value: Array, gradient: PyTree, function: Any
) -> tuple[PyTree, PyTree]:
    """Optax's update, with what line searches and plateau schedules ask for."""
    step = optax.with_extra_args_support(optimizer).update
    updates, new = step(gradient, state, params, value=value, grad=gradient, value_fn=function)
    return updates, optax.tree.cast_like(new, state)


def _blank(term: jax.ShapeDtypeStruct) -> Array:
    return jnp.full_like(term, jnp.nan if jnp.issubdtype(term.dtype, jnp.inexact) else 0)


def _step(
    state: State,
    batch: tuple[Array, ...],
    goal: Goal,
    optimizer: optax.GradientTransformation,
) -> tuple[State, History]:
    objective_key = jax.random.fold_in(jax.random.split(state.key)[1], state.step)

    def value_and_rest(params: PyTree) -> tuple[Array, Any]:
        params = goal.with_owned(params, goal.owned(state.params))  # which then get no gradient
        model = dataclasses.replace(state, params=params).model
        return goal(model, batch, state.step, objective_key)

    differentiated = jax.value_and_grad(value_and_rest, has_aux=True)
    (value, (terms, stepped)), gradient = differentiated(state.params)
    gradient = jax.tree.map(jnp.conj, gradient)  # JAX's is the conjugate of the ascent direction
    at = state.optimizer_state, state.params, value, gradient
    updates, optimizer_state = update(optimizer, *at, lambda params: value_and_rest(params)[0])
    params = goal.with_owned(optax.apply_updates(state.params, updates), stepped)

    leaves = jax.tree.leaves((value, params))
    is_finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()
    last_good = optax.tree.where(jnp.isfinite(value), state.params, state._last_good)
    return dataclasses.replace(
        state,
        params=optax.tree.where(is_finite, params, last_good),
        optimizer_state=optimizer_state,
        step=state.step + is_finite,
        diverged=~is_finite,
        _last_good=last_good,
    ), terms
