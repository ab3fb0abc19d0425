"""A circuit as operations for the passes over a tile, in parts that threads can run side by side.

Threads share out the circuit, not the rows. So each statistic has one writer, needs no copy for each thread,
and comes out the same however many there are.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from credalpc.arrays import Ints
from credalpc.model import layout as kinds
from credalpc.model.layout import Layout
from credalpc.model.leaves.base import Leaf
from credalpc.model.leaves.categorical import Categorical
from credalpc.tiles.tile import DENSE, LOGS, LOOKUP, MIX, OUTER, PRODUCT, STACK

_PARTS = 8
#: Up to this many categorical leaves of a product are looked up. More are added as logarithms, by a matrix
#: product with their cells coded one-hot, if they have few enough categories for that.
MOST_LOOKED_UP, _MOST_CODED = 3, 256
#: A segment's features should stay in cache.
_MOST_FEATURES = 1024


class Segment(NamedTuple):
    """Leaves of one product whose log-densities are linear in ``size`` features of each one's cell."""

    family: type[Leaf]
    size: int
    blocks: list[int]


@dataclass
class Operation:
    """``block`` holds its weights, if it has any. A LOGS multiplies its ``segments`` and ``given`` leaves.

    The flows of a leaf operation that is ``kept`` outlast the pass, for Python to read and clear.
    """

    kind: int
    width: int
    children: list[int] = field(default_factory=list)
    block: int = -1
    segments: list[Segment] = field(default_factory=list)
    given: list[int] = field(default_factory=list)
    kept: bool = False


def _is_coded(layout: Layout, block: int) -> bool:
    categories = layout.variables[layout.children[block][0]].categories
    return issubclass(layout.family(block), Categorical) and len(categories) <= _MOST_CODED


def _logs(layout: Layout, blocks: list[int]) -> Operation:
    groups, given = defaultdict(list), []
    for block in blocks:
        family = layout.family(block)
        if issubclass(family, Categorical):
            groups[Categorical, len(layout.variables[layout.children[block][0]].categories)].append(block)
        elif family.exponential is not None and block not in layout.objects:
            groups[family, family.exponential.size].append(block)  # type: ignore[index]
        else:
            given.append(block)
    segments = []
    for (family, size), members in groups.items():
        step = _MOST_FEATURES // size
        segments += [
            Segment(family, size, members[start : start + step]) for start in range(0, len(members), step)
        ]
    return Operation(LOGS, layout.width_list[blocks[0]], segments=segments, given=given, kept=bool(given))


def _folded(layout: Layout, factors: list[int], parents: list[int]) -> list[int]:
    """The leaves of a product that are multiplied as logarithms, where no unit can underflow too early."""
    own = [child for child in factors if layout.kind_list[child] >= kinds.LEAF]
    coded = [child for child in own if parents[child] == 1 and _is_coded(layout, child)]
    others = [child for child in own if not issubclass(layout.family(child), Categorical)]
    others = [child for child in others if parents[child] == 1]
    return others + coded if others or len(coded) > MOST_LOOKED_UP else []


def _merged(layout: Layout, parents: list[int]) -> dict[int, list[int]]:
    """Each inner block's children, with a product that only one product uses merged into that one."""
    merged: dict[int, list[int]] = {}
    for block, kind in enumerate(layout.kind_list):
        if kind < kinds.LEAF:
            merged[block] = []
            for child in layout.children[block]:
                nested = kind == layout.kind_list[child] == kinds.PRODUCT and parents[child] == 1
                merged[block] += merged.pop(child) if nested else [child]
    return merged


def operations(layout: Layout) -> list[Operation]:
    """Children before parents, the root last."""
    inner = np.repeat(layout.kinds, np.diff(layout.link_start)) < kinds.LEAF
    parents = np.bincount(layout.links[inner], minlength=len(layout.kinds)).tolist()
    ops: list[Operation] = []
    place: dict[int, int] = {}

    def add(op: Operation) -> int:
        ops.append(op)
        return len(ops) - 1

    def placed(block: int) -> int:
        if block not in place:
            looked_up = issubclass(layout.family(block), Categorical)
            lookup = Operation(LOOKUP, layout.width_list[block], block=block)
            place[block] = add(lookup if looked_up else _logs(layout, [block]))
        return place[block]

    for block, below in _merged(layout, parents).items():
        kind, width = layout.kind_list[block], layout.width_list[block]
        folded = _folded(layout, below, parents) if kind == kinds.PRODUCT else []
        children = [add(_logs(layout, folded))] if folded else []
        children += map(placed, sorted(set(below) - set(folded)) if folded else below)
        terms = sum(ops[child].width for child in children)
        if kind in (kinds.PRODUCT, kinds.OUTER):
            product = Operation(PRODUCT if kind == kinds.PRODUCT else OUTER, width, children)
            place[block] = add(product) if len(children) > 1 else children[0]
        elif kind == kinds.MIX or (width == 1 and terms == len(children)):
            place[block] = add(Operation(MIX, width, children, block))
        else:
            stacked = [add(Operation(STACK, terms, children))] if len(children) > 1 else children
            place[block] = add(Operation(DENSE, width, stacked, block))
    placed(len(layout.kinds) - 1)
    return ops


def tables(
    layout: Layout,
    ops: list[Operation],
    starts: dict[int, int],
    features: Callable[[type[Leaf], list[int]], list[int]] | None = None,
) -> tuple[Ints, Ints, Ints]:
    """The operations, links and segments as the kernels read them, yet without rows for values and flows.

    ``starts`` is where each block's weights are, or by its first block a segment's. ``features`` gives the
    first row of a family's features for each of some variables.
    """
    table = []
    segments: list[tuple[int, ...]] = []
    links: list[int] = []
    for op in ops:
        link, count = (len(segments), len(op.segments)) if op.kind == LOGS else (len(links), len(op.children))
        if op.kind == LOOKUP:
            link, count = layout.children[op.block][0], layout.weights(op.block).shape[1]
        table.append((op.kind, op.width, 0, 0, link, count, starts.get(op.block, 0), op.kept))
        links += op.children
        for family, size, blocks in op.segments:
            coded, variables = family.exponential is None, [layout.children[block][0] for block in blocks]
            segments.append((size, coded, 0, 0, len(links), len(blocks), starts[blocks[0]]))
            links += variables if coded or features is None else features(family, variables)
    return np.array(table), np.array(links, dtype=np.int64), np.array(segments, dtype=np.int64).reshape(-1, 7)


def cost(op: Operation, ops: list[Operation]) -> int:
    """Roughly, in multiplications for each row."""
    terms = sum(ops[child].width for child in op.children) if op.kind == DENSE else 8 * len(op.children)
    return op.width * (16 + terms + sum(segment.size * len(segment.blocks) for segment in op.segments))


def parts_of(ops: list[Operation]) -> Ints:
    """For each operation a part, which needs no other, or the number of parts for the top that needs them all."""
    costs = [cost(op, ops) for op in ops]
    limit, leader, top = sum(costs) / _PARTS, list(range(len(ops))), [False] * len(ops)

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    for index, op in enumerate(ops):
        below = set(map(find, op.children))
        total = costs[index] + sum(costs[group] for group in below)
        top[index] = index == len(ops) - 1 or (bool(below) and total > limit) or any(top[g] for g in below)
        if not top[index]:
            costs[index] = total
            for group in below:
                leader[group] = index
    loads, part = [0] * _PARTS, np.full(len(ops), _PARTS)
    groups = [index for index in range(len(ops)) if leader[index] == index and not top[index]]
    for group in sorted(groups, key=lambda group: -costs[group]):
        part[group] = lightest = loads.index(min(loads))
        loads[lightest] += costs[group]
    return part[[find(index) for index in range(len(ops))]]


def in_parts(ops: list[Operation]) -> tuple[list[Operation], list[range]]:
    """The operations part after part, and the range of each part that has any. The last is the top."""
    part = parts_of(ops)
    order = np.argsort(part, kind="stable")
    place = np.argsort(order).tolist()
    for op in ops:
        op.children = [place[child] for child in op.children]
    ends = np.bincount(part).cumsum().tolist()
    return [ops[index] for index in order], [
        range(*pair) for pair in zip([0, *ends], ends, strict=False) if pair[0] < pair[1]
    ]


def flow_rows(ops: list[Operation], parts: list[range]) -> tuple[list[int], int]:
    """Where each operation's flows are, and the rows needed. Within a part, rows are reused to stay in cache."""
    rows, end = [-1] * len(ops), 0
    for part in reversed(parts):
        free: dict[int, list[int]] = defaultdict(list)
        for index in reversed(part):
            for needed in [index, *ops[index].children]:
                width = ops[needed].width
                if rows[needed] < 0:
                    # Flows that Python reads at the end, or that wait for another part, keep rows to themselves.
                    reuse = free[width] and needed in part and not ops[needed].kept
                    rows[needed], end = (free[width].pop(), end) if reuse else (end, end + width)
            if not ops[index].kept:
                free[ops[index].width].append(rows[index])
    return rows, end
