"""From trajectories to the pairs of states that a transfer operator learns from."""

from typing import Any

import numpy as np

from ..checks import require_count, require_numbers

_GAPS = (
    "It must have no NaN or inf. If that is a gap, cut the trajectory there and pass the parts as "
    "a list, so that no pair spans it."
)


def pairs(
    trajectories: Any, lag: int = 1, *, delays: int = 1, spacing: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Each state, and the state `lag` frames later. No pair spans two trajectories.

    Args:
        trajectories: One array with time along axis 0, or a list of them of any lengths. For
            trajectories that are stacked along a first axis, pass `list(array)`.
        lag: In frames. A trajectory that is too short for it gives no pair.
        delays: How many frames make up a state, as in `delay_embedding`.
        spacing: The frames from one of those to the next.

    Of one trajectory, both results are views, so a memory-mapped one is not copied. Of several,
    both are copies.
    """
    lag, span = require_count(lag, "lag"), _span(delays, spacing)
    is_several = isinstance(trajectories, list | tuple) and not all(map(np.isscalar, trajectories))
    parts = [
        require_numbers(part, f"trajectories[{index}]" if is_several else "trajectories", _GAPS)
        for index, part in enumerate(trajectories if is_several else [trajectories])
    ]
    if (
        parts[0].ndim == 1
        and len({x.shape for x in parts}) == 1
        and len(parts) > max(len(parts[0]), 8)
    ):
        raise ValueError(
            f"This list could be {len(parts)} trajectories of {len(parts[0])} numbers, or one of "
            f"{len(parts)} frames. For one, pass np.array(frames). For several, give each the "
            f"shape ({len(parts[0])}, 1)."
        )
    for index, part in enumerate(parts):
        if part.shape[1:] != parts[0].shape[1:]:
            raise ValueError(
                f"Trajectory {index} has frames of shape {part.shape[1:]}, and trajectory 0 of "
                f"shape {parts[0].shape[1:]}. Time must lie along axis 0 of each."
            )
    if (longest := max(map(len, parts))) < span + lag:
        delayed = f" and {delays} delays" if span > 1 else ""
        raise ValueError(
            f"A pair at lag {lag}{delayed} needs {span + lag} frames, and the longest trajectory "
            f"has {longest}. Lower the lag. Time must lie along axis 0, so pass stacked "
            "trajectories as list(array)."
        )
    parts = [part for part in parts if len(part) >= span + lag]
    states = [_windows(part, span, spacing) if span > 1 else part for part in parts]
    if len(states) == 1:
        return states[0][:-lag], states[0][lag:]
    return np.concatenate([x[:-lag] for x in states]), np.concatenate([x[lag:] for x in states])


def delay_embedding(trajectory: Any, delays: int, spacing: int = 1) -> np.ndarray:
    """States of `delays` frames each, which lie along a new last axis with the newest last.

    They stand in for coordinates that were not observed. The result is a view.
    """
    trajectory, span = require_numbers(trajectory, "trajectory", _GAPS), _span(delays, spacing)
    if len(trajectory) < span:
        raise ValueError(f"One state needs {span} frames; the trajectory has {len(trajectory)}.")
    return _windows(trajectory, span, spacing) if span > 1 else trajectory


def _span(delays: int, spacing: int) -> int:
    return 1 + (require_count(delays, "delays") - 1) * require_count(spacing, "spacing")


def _windows(trajectory: np.ndarray, span: int, spacing: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(trajectory, span, axis=0)[..., ::spacing]
