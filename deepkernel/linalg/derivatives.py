"""Functions with a derivative rule of their own."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax


class custom_jvp:
    """`eqx.filter_custom_jvp`, with a rule that survives inside `scan`.

    Differentiating a scan inlines such functions, so a second derivative would silently miss their
    rule. It leaves a checkpoint whole; XLA is free to merge what this one would recompute.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._custom = eqx.filter_custom_jvp(function)
        self._guarded = eqx.filter_checkpoint(
            lambda *arguments: self._custom(*arguments), prevent_cse=False
        )

    def __call__(self, *arguments: Any) -> Any:
        return self._guarded(*arguments)

    def def_jvp(self, rule: Callable[..., Any]) -> None:
        self._custom.def_jvp(rule)


def pushforward(function: Callable[[Any], Any], tree: Any, tangent: Any) -> tuple[Any, Any]:
    """`jax.jvp` in the leaves that have a tangent."""
    has_tangent = jax.tree.map(lambda leaf: leaf is not None, tangent, is_leaf=lambda x: x is None)
    moving, fixed = eqx.partition(tree, has_tangent, is_leaf=lambda x: x is None)
    return jax.jvp(lambda moving: function(eqx.combine(moving, fixed)), (moving,), (tangent,))


def without_derivative(tree: Any) -> Any:
    arrays, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), rest)
