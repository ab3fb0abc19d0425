"""The tree that links the columns which share most information (Chow and Liu 1968)."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable

#: Cells of a one-hot matrix, or of a table of pair counts, that are held at once.
_CELLS = 1 << 22
_PSEUDO_COUNT = 0.01


def category_states(codes: Ints, variable: Variable, most: int) -> Ints:
    """The state of each category: its own if they are few, else by quantile if they are numbers, or by rank."""
    size = len(variable.categories)
    if size <= most:
        return np.arange(size)
    if all(isinstance(category, Real) for category in variable.categories) and len(codes):
        return np.searchsorted(_edges(codes, most), np.arange(size))
    ranks = np.argsort(np.argsort(-np.bincount(codes, minlength=size), kind="stable"))
    return np.minimum(ranks, most - 1)


def _edges(values: NDArray[Any], most: int) -> NDArray[Any]:
    """Upper ends of all but the last of up to ``most`` bins. A value that fills a bin leaves the rest to others."""
    ordered, edges = np.sort(values), []
    for left in range(most, 1, -1):
        edge = ordered[(len(ordered) - 1) // left]
        if edge == ordered[-1]:
            edge = ordered[max(int(np.searchsorted(ordered, edge)) - 1, 0)]
        if edge == ordered[-1]:
            break
        edges.append(edge)
        ordered = ordered[np.searchsorted(ordered, edge, "right") :]
    return np.array(edges)


def states_of(cells: Floats, variable: Variable, most: int) -> Ints:
    """A column as at most ``most`` states, with -1 for a missing cell."""
    seen, states = ~np.isnan(cells), np.full(len(cells), -1)
    if variable.categories:
        codes = cells[seen].astype(np.int64)
        states[seen] = category_states(codes, variable, most)[codes]
    elif seen.any():
        states[seen] = np.searchsorted(_edges(cells[seen], most), cells[seen])
    return states


def _pair_counts(states: Sequence[Ints], starts: Ints, first: int, last: int) -> NDArray[np.float32]:
    """How often each state of the columns from ``first`` up to ``last`` meets each state of those before ``last``."""
    size, rows = int(starts[last]), len(states[0])
    counts = np.full((size - starts[first], size), _PSEUDO_COUNT, dtype=np.float32)
    owners = np.repeat(np.arange(last), np.diff(starts[: last + 1]))
    levels = (np.arange(size) - starts[owners]).astype(np.int32)[:, np.newaxis]
    step = max(256, _CELLS // size)
    for row in range(0, rows, step):
        part = np.array([column[row : row + step] for column in states[:last]], dtype=np.int32)
        hot = (part[owners] == levels).astype(np.float32)
        counts += hot[starts[first] :] @ hot.T
    return counts


def mutual_information(states: Sequence[Ints]) -> NDArray[np.float32]:
    """For each pair of columns, their mutual information times the rows in which both are observed."""
    sizes = np.array([max(int(column.max()), 0) + 1 for column in states])
    starts, width = np.append(0, sizes.cumsum()), len(sizes)
    information = np.zeros((width, width), dtype=np.float32)
    step = max(1, _CELLS // int(starts[-1] * sizes.max()))

    def entropy(counts: Floats, down: Any, across: Any) -> Floats:
        return np.add.reduceat(np.add.reduceat(counts * np.log(counts), down, axis=0), across, axis=1)

    for first in range(0, width, step):
        last = min(first + step, width)
        joint = _pair_counts(states, starts, first, last).astype(np.float64)
        down, across = starts[first:last] - starts[first], starts[:last]
        own, other = np.add.reduceat(joint, across, axis=1), np.add.reduceat(joint, down, axis=0)
        total = np.add.reduceat(own, down, axis=0)
        information[first:last, :last] = (
            entropy(joint, down, across)
            - entropy(own, down, np.arange(last))
            - entropy(other, np.arange(last - first), across)
            + total * np.log(total)
        )
    return np.asarray(np.maximum(information, information.T))


def dependence_tree(states: Sequence[Ints]) -> list[tuple[int, list[int]]]:
    """Each column with its children in a maximum spanning tree: depth first, children first, the root last.

    The root is the tree's centre, which keeps the circuit shallow.
    """
    information, width = mutual_information(states), len(states)
    neighbours: list[list[int]] = [[] for _ in range(width)]
    best, source = np.full(width, -1.0), np.zeros(width, dtype=np.int64)
    outside, node = np.ones(width, dtype=bool), 0
    for _ in range(width - 1):
        outside[node] = False
        closer = information[node] > best
        best[closer], source[closer] = information[node, closer], node
        node = int(np.where(outside, best, -np.inf).argmax())
        neighbours[node].append(int(source[node]))
        neighbours[source[node]].append(node)
    order, stack = [], [(_centre(neighbours), -1)]
    while stack:
        node, parent = stack.pop()
        order.append((node, [child for child in neighbours[node] if child != parent]))
        stack += [(child, node) for child in order[-1][1]]
    return order[::-1]


def _centre(neighbours: list[list[int]]) -> int:
    """What is left of a tree when its tips are plucked, round after round."""
    degrees = [len(others) for others in neighbours]
    plucked = [node for node, degree in enumerate(degrees) if degree <= 1]
    for node in plucked:
        for other in neighbours[node]:
            degrees[other] -= 1
            if degrees[other] == 1:
                plucked.append(other)
    return plucked[-1]
