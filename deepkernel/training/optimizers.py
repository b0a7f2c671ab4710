"""The default optimizer, and what Optax's own are known to do."""

import functools
from collections.abc import Hashable
from types import FunctionType, NoneType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

LEARNING_RATE, CLIP = 2e-2, 1.0

# Those that neither know nor care where one parameter ends and the next begins.
_BLIND_TO_SHAPES = {
    *("identity", "clip", "clip_by_global_norm", "add_decayed_weights", "trace"),
    *("scale", "scale_by_schedule", "scale_by_adam", "scale_by_rms"),
}
_DEEPEST = 32  # closures in closures; one may hold itself


def default_optimizer(
    steps: int, learning_rate: float = LEARNING_RATE
) -> optax.GradientTransformation:
    """Its settings are arrays, so that others compile nothing."""
    settings = np.array(learning_rate, float), np.array(steps, np.int32)
    return optax.GradientTransformation(_default_init, eqx.Partial(_default_update, *settings))


def warmup_cosine(peak: Any, steps: Any) -> optax.Schedule:
    """A linear rise over the first 5% of the steps, then a cosine decay to zero."""
    rise = steps // 20

    def rate(step: Any) -> Any:
        fallen = jnp.minimum((step - rise) / (steps - rise), 1)
        share = jnp.where(
            step < rise, step / jnp.maximum(rise, 1), 0.5 + jnp.cos(jnp.pi * fallen) / 2
        )
        return peak * share

    return rate


def _clipped_adam(peak: Any, steps: Any) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(CLIP), optax.adam(warmup_cosine(peak, steps)))


def _default_init(params: Any) -> Any:
    return _clipped_adam(1.0, 1).init(params)


def _default_update(peak: Any, steps: Any, *arguments: Any) -> Any:
    return _clipped_adam(peak, steps).update(*arguments)


def is_blind_to_shapes(update: Any) -> bool:
    """Whether an optimizer's `update` is known to act on packed parameters as on separate ones."""
    if isinstance(update, eqx.Partial):
        return update.func is _default_update
    if not _is_from_optax(update):
        return False
    maker = update.__code__.co_qualname.partition(".")[0]
    held = [cell.cell_contents for cell in update.__closure__ or ()]
    if maker not in ("chain", "with_extra_args_support"):
        return maker in _BLIND_TO_SHAPES and all(map(_is_one_number, held))
    parts = [f for x in held for f in ([x.update] if hasattr(x, "update") else np.ravel(x))]
    return bool(parts) and all(map(is_blind_to_shapes, parts))


def _is_one_number(setting: Any) -> bool:
    """Or a schedule of one. An array would broadcast, and a dtype would set the state apart."""
    if callable(setting) and not isinstance(setting, type):
        return jax.eval_shape(lambda step: setting(step), np.int32(0)).shape == ()
    return isinstance(setting, int | float | np.generic | NoneType)


def shared(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """An earlier optimizer that Optax built from the same numbers, whose steps are compiled."""
    try:
        slot = _slot(recipe := _recipe(optimizer))
        if not slot or _recipe(slot[0]) != recipe:  # its owner may have changed a list in it
            slot[:] = [optimizer]
        return slot[0]
    except ValueError:
        return optimizer


@functools.lru_cache(maxsize=64)
def _slot(recipe: Hashable) -> list[Any]:
    return []


def _recipe(part: Any, depth: int = 0) -> Hashable:
    """A user's function may read what has changed since, so only Optax's own have one."""
    if type(part) in (int, float):
        return part  # a schedule may turn one into the other
    if isinstance(part, bool | str | NoneType | np.generic | np.dtype):
        return type(part), part
    if _is_from_optax(part):
        cells = [cell.cell_contents for cell in part.__closure__ or ()]
        kind, inner = (
            part.__code__,
            [*cells, part.__defaults__, *(part.__kwdefaults__ or {}).items()],
        )
    elif isinstance(part, functools.partial):
        kind, inner = type(part), [part.func, part.args, *part.keywords.items()]
    else:
        kind, inner = type(part), part
    if not isinstance(inner, tuple | list) or depth > _DEEPEST:
        raise ValueError("This optimizer holds more than numbers and Optax's functions.")
    return kind, *(_recipe(item, depth + 1) for item in inner)


def _is_from_optax(part: Any) -> bool:
    return isinstance(part, FunctionType) and part.__globals__.get("__name__", "").startswith(
        "optax."
    )
