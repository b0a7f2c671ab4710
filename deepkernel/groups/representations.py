"""A group of signed permutations, on the host: its elements and its irreducible blocks."""

import functools
from typing import Any

import numpy as np

MOST_ELEMENTS, MOST_COORDINATES = 5040, 4096

Table = tuple[tuple[int, ...], ...]


def checked_generators(generators: Any, signs: Any) -> tuple[Table, Table]:
    """Refuses what generates no group, or one that is too large."""
    rows = [np.asarray(row) for row in generators] if np.iterable(generators) else []
    size = rows[0].size if rows else 0
    if not size or not all(
        row.shape == (size,) and row.dtype.kind in "iu" and (np.sort(row) == np.arange(size)).all()
        for row in rows
    ):
        raise ValueError(
            "generators must be a list of permutations, each with the integers from 0 to d − 1 "
            f"once, as in [[1, 2, 0]]; got {generators!r:.80}."
        )
    if size > MOST_COORDINATES:
        raise ValueError(
            f"A group permutes at most {MOST_COORDINATES:,} coordinates; got {size:,}."
        )
    signs = [1] * len(rows) if signs is None else signs
    given = [np.asarray(row) for row in signs] if np.iterable(signs) else []
    if len(given) != len(rows) or not all(
        row.shape in ((), (size,)) and np.isin(row, (1, -1)).all() for row in given
    ):
        raise ValueError(
            f"signs must list, for each of {len(rows)} generators, 1 or −1, or {size} of those; "
            f"got {signs!r:.80}."
        )
    tables = (
        tuple(tuple(row.tolist()) for row in rows),
        tuple(tuple(np.broadcast_to(row, size).astype(int).tolist()) for row in given),
    )
    closure(*tables)
    return tables


@functools.lru_cache(maxsize=32)
def closure(generators: Table, signs: Table) -> np.ndarray:
    """Each element's permutation and signs, `(G, 2, d)`, with the identity first."""
    size = len(generators[0])
    found = [np.stack([np.arange(size), np.ones(size)]).astype(np.int32)]
    seen, pairs = {found[0].tobytes()}, np.stack([generators, signs], axis=1).astype(np.int32)
    for element in found:  # which grows
        for order, sign in pairs:
            product = np.stack([element[0, order], sign * element[1, order]])
            if product.tobytes() not in seen:
                seen.add(product.tobytes())
                found.append(product)
        if len(found) > MOST_ELEMENTS:
            raise ValueError(
                f"These generators give over {MOST_ELEMENTS:,} elements, and a kernel sums over "
                "them all. Use a subgroup, or for the shifts of a grid, symmetries.Shifts."
            )
    return np.stack(found)


@functools.lru_cache(maxsize=8)
def independent_elements(generators: Table, signs: Table) -> tuple[np.ndarray, np.ndarray]:
    """The first elements whose matrices span the group's, and the inverse of their Gram matrix."""
    orders, flips = closure(generators, signs).swapaxes(0, 1)
    chosen, inverse = [], np.zeros((0, 0))
    for index, (order, flip) in enumerate(zip(orders, flips, strict=True)):
        overlaps = ((orders[chosen] == order) * flips[chosen] * flip).sum(axis=1)
        weights = inverse @ overlaps
        if (rest := len(order) - overlaps @ weights) > 1e-6:
            chosen.append(index)
            column = np.append(weights, -1)
            inverse = np.pad(inverse, (0, 1)) + np.outer(column, column) / rest
    return np.array(chosen), inverse


@functools.lru_cache(maxsize=8)
def irreducible(generators: Table, signs: Table) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """For each stack, its axes `(count, d, p, q)` and the elements' matrices `(count, G, p, p)`.

    A generic symmetric matrix that commutes with the group has irreducible eigenspaces. Saved
    weights are in these axes, so nothing here may depend on an eigensolver's choices.
    """
    orders, flips = closure(generators, signs).swapaxes(0, 1)
    size, random = orders.shape[1], np.random.RandomState(0)  # NumPy never changes this stream
    generic = random.standard_normal((size, size))
    commuting = sum(
        np.outer(s, s) * generic[np.ix_(o, o)] for o, s in zip(orders, flips, strict=True)
    )
    values, vectors = np.linalg.eigh(commuting + np.transpose(commuting))
    edges = np.flatnonzero(np.diff(values) > 1e-11 * np.abs(values).max()) + 1

    kinds: list[tuple[np.ndarray, list[np.ndarray]]] = []  # the matrices, and each copy's axes
    for space in np.split(vectors, edges, axis=1):
        p = space.shape[1]
        axes = space @ _nearest_orthogonal(space.T @ generic[:, :p])
        matrices = axes.T @ (flips[..., None] * axes[orders])
        for first, copies in kinds:
            if first.shape == matrices.shape and np.allclose(
                np.einsum("gaa->g", first), np.einsum("gaa->g", matrices), atol=1e-6
            ):
                intertwiner = (matrices @ generic[:p, :p] @ first.mT).sum(axis=0)
                copies.append(axes @ _nearest_orthogonal(intertwiner))
                break
        else:
            kinds.append((matrices, [axes]))

    stacks: dict[tuple[int, ...], list[tuple[np.ndarray, np.ndarray]]] = {}
    for matrices, copies in kinds:
        axes = np.stack(copies, axis=-1)
        stacks.setdefault(axes.shape, []).append((axes, matrices))
    return tuple(
        (np.stack([axes for axes, _ in blocks]), np.stack([matrices for _, matrices in blocks]))
        for blocks in stacks.values()
    )


def _nearest_orthogonal(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(matrix)
    return left @ right
