"""The progress bar."""

import sys

import jax
from tqdm import tqdm  # as text, which a notebook shows with or without widgets


def progress_bar(done: int, total: int, is_wanted: bool | None) -> tqdm:
    """By default it shows on a terminal or in a notebook. Only the first process has one."""
    if is_wanted is None and _is_in_a_notebook():
        is_wanted = True
    hidden = True if jax.process_index() else None if is_wanted is None else not is_wanted
    return tqdm(total=total, initial=done, unit="step", disable=hidden, leave=False)


def _is_in_a_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell is not None and (hasattr(shell, "kernel") or "IPKernelApp" in shell.config)
