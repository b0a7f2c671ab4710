"""Functions with a derivative rule of their own."""

from collections.abc import Callable
from typing import Any

import equinox as eqx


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
