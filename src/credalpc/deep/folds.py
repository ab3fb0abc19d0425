"""Group the blocks of a layout into folds: blocks of one shape that are evaluated in one batched call."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import Literal, NamedTuple

import numpy as np

from credalpc.arrays import Ints
from credalpc.model.layout import LEAF, MIX, OUTER, PRODUCT, SUM, Layout

Operation = Literal["leaf", "product", "outer", "dense", "tucker", "sparse", "mix"]

# A matrix product sees its terms relative to the largest. That is safe only if the largest has some weight.
_LEAST_DENSE_WEIGHT = 1e-190


class Shape(NamedTuple):
    """What the blocks of a fold have in common."""

    operation: Operation
    height: int
    width: int
    operands: tuple[int, ...]  # the width of each; for a leaf, its kind and its parameters per unit
    targeted: bool  # whether the class variable is in scope
    label: Hashable

    @property
    def grain(self) -> int:
        """The number of units in each of the pieces in which operands are fetched."""
        return math.gcd(*self.operands)

    @property
    def size(self) -> int:
        """How many numbers a block handles for each row."""
        if self.operation == "leaf":
            return self.width
        terms = sum(self.operands)
        if self.operation == "tucker":
            return terms * self.grain // 2
        return terms * self.width if self.operation == "sparse" else max(terms, self.width)


class Edges(NamedTuple):
    """Add the pieces ``taken`` of an earlier fold's log-values to the pieces ``given`` of the operands."""

    source: int
    taken: Ints
    given: Ints


class Fold(NamedTuple):
    shape: Shape
    blocks: list[int]
    edges: list[Edges]

    @property
    def kept(self) -> int:
        """About how many numbers its gradient needs kept for each row."""
        return len(self.blocks) * (self.shape.width if not self.edges else sum(self.shape.operands))


class Stage(NamedTuple):
    """Consecutive folds of a pass, the earlier ones that they read, and their own that are needed later."""

    folds: list[int]
    reads: list[int]
    gives: list[int]


def fold(
    layout: Layout, size: int, target: int | None = None, labels: Mapping[int, Hashable] | None = None
) -> list[Fold]:
    """Folds of about ``size`` numbers per row, children before parents and the root last.

    A product with one parent gets no fold: its factors are added straight into that parent's operand. Blocks
    with different ``labels`` are kept apart. The folds of one shape list their blocks in the same order
    whatever the size.
    """
    parents = Counter(
        child
        for kind, children in zip(layout.kind_list, layout.children, strict=True)
        if kind < LEAF
        for child in children
    )
    operations, operands = _operands(layout, parents)
    heights: dict[int, int] = {}
    groups: dict[Shape, list[int]] = defaultdict(list)
    for block in sorted(operands):
        heights[block] = 1 + max((heights[f] for factors in operands[block] for f in factors), default=-1)
        widths = tuple(layout.width_list[factors[0]] for factors in operands[block])
        if operations[block] == "leaf":
            widths = (layout.kind_list[block], layout.weights(block).shape[1])
        targeted = target is not None and bool(layout.scopes[block] >> target & 1)
        label = labels.get(block) if labels else None
        width = layout.width_list[block]
        groups[Shape(operations[block], heights[block], width, widths, targeted, label)].append(block)
    folds: list[Fold] = []
    places: dict[int, tuple[int, int]] = {}
    for shape in sorted(groups, key=lambda shape: shape.height):
        step = max(1, size // shape.size)
        for start in range(0, len(groups[shape]), step):
            blocks = groups[shape][start : start + step]
            places |= {block: (len(folds), row) for row, block in enumerate(blocks)}
            folds.append(Fold(shape, blocks, _edges(shape, [operands[block] for block in blocks], places)))
    return folds


def stages(folds: list[Fold], size: float) -> list[Stage]:
    """A pass, cut into stages that keep from ``size`` to about twice as many numbers for each row."""
    runs: list[list[int]] = []
    kept, height, highest = math.inf, 0, 0
    for index in _depth_first(folds):
        # Fewest values wait for later stages where a whole subtree has just ended.
        if kept >= 2 * size or (kept >= size and not folds[index].edges and height == highest):
            runs.append([])
            kept = highest = 0
        height = folds[index].shape.height
        highest = max(highest, height)
        runs[-1].append(index)
        kept += folds[index].kept
    reads = [
        sorted({edges.source for index in run for edges in folds[index].edges} - set(run)) for run in runs
    ]
    needed = {len(folds) - 1}.union(*reads)
    return [Stage(run, own, sorted(needed.intersection(run))) for run, own in zip(runs, reads, strict=True)]


def _depth_first(folds: list[Fold]) -> list[int]:
    """An order in which a fold's values are used soon after they are made, while they are in the cache."""
    order: dict[int, None] = {}
    stack = [(len(folds) - 1, iter(folds[-1].edges))]
    while stack:
        source = next((edges.source for edges in stack[-1][1] if edges.source not in order), None)
        if source is None:
            order[stack.pop()[0]] = None
        else:
            stack.append((source, iter(folds[source].edges)))
    return list(order)


def _operands(
    layout: Layout, parents: Counter[int]
) -> tuple[dict[int, Operation], dict[int, list[list[int]]]]:
    """For each block that is in a fold, its operation and, for each operand, the blocks that multiply to it."""
    operations: dict[int, Operation] = {}
    operands: dict[int, list[list[int]]] = {}

    def factors(child: int) -> list[int]:
        absorbed = layout.kind_list[child] == PRODUCT and parents[child] == 1
        return operands.pop(child)[0] if absorbed else [child]

    for block, (kind, children) in enumerate(zip(layout.kind_list, layout.children, strict=True)):
        if kind >= LEAF:
            operations[block], operands[block] = "leaf", []
        elif kind == PRODUCT:
            operations[block], operands[block] = "product", [[f for c in children for f in factors(c)]]
        elif kind == SUM and layout.own_parameters(block).min() < _LEAST_DENSE_WEIGHT:
            operations[block], operands[block] = "sparse", list(map(factors, children))
        elif kind == SUM and _are_squares(layout, children, parents):
            operations[block], operands[block] = "tucker", [f for c in children for f in operands.pop(c)]
        else:
            names: dict[int, Operation] = {SUM: "dense", MIX: "mix", OUTER: "outer"}
            operations[block], operands[block] = names[kind], list(map(factors, children))
    return operations, operands


def _are_squares(layout: Layout, children: list[int], parents: Counter[int]) -> bool:
    """Whether these are unshared outer products whose sides all have one width."""
    if not all(layout.kind_list[child] == OUTER and parents[child] == 1 for child in children):
        return False
    return len({layout.width_list[side] for child in children for side in layout.children[child]}) == 1


def _edges(shape: Shape, members: list[list[list[int]]], places: dict[int, tuple[int, int]]) -> list[Edges]:
    pairs: dict[int, list[tuple[int, int]]] = defaultdict(list)
    grain, given = shape.grain, 0
    for operands in members:
        for factors, width in zip(operands, shape.operands, strict=False):
            pieces = width // grain
            for source, row in map(places.__getitem__, factors):
                pairs[source] += [(row * pieces + piece, given + piece) for piece in range(pieces)]
            given += pieces
    return [Edges(source, *np.array(sorted(found)).T.copy()) for source, found in pairs.items()]
