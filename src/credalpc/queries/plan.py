"""Compiling a query on a circuit into a program."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from credalpc.arrays import Ints
from credalpc.data.rows import Rows
from credalpc.engine.frame import LOWER
from credalpc.engine.kernel import Kernel
from credalpc.engine.machine import Job
from credalpc.engine.program import Builder, Program, Slots, Value
from credalpc.engine.structs import Record
from credalpc.model.layout import LEAF, MIX, OUTER, PRODUCT
from credalpc.queries import steps
from credalpc.queries.exactness import always_exact
from credalpc.queries.leafsteps import LeafSteps, Mode
from credalpc.queries.query import Channel, Query, Shape
from credalpc.queries.settable import SetTable

_MOST_PLANS = 32


@dataclass(frozen=True)
class Plan:
    """A program, whose roots are the lower end and, without inputs, the upper end."""

    table: SetTable
    program: Program
    relaxed: bool  # no answer can be called exact
    slots: Ints  # for a descent, where the value of each unit is

    def run(
        self,
        query: Query,
        kernel: Kernel,
        task: Record,
        rows: Rows,
        level: float,
        threads: int,
        passes: int = 1,
    ) -> None:
        Job(self.program, self.table.arrays, query, level, threads).run(
            kernel, task, query.visible(rows), passes
        )


class _Planner:
    """One pass over the blocks, children first.

    A block whose scope holds every split variable is *carried*: it depends on the inputs, and only its lower
    end is needed. One that holds some of them has a value for each channel, and any other has just one.
    """

    def __init__(self, table: SetTable, shape: Shape, mode: Mode) -> None:
        self._table, self._layout, self._shape, self._mode = table, table.layout, shape, mode
        categories = () if shape.target is None else table.layout.variables[shape.target].categories
        self._builder = Builder(len(categories) or (2 if shape.split else 0), mode.searching)
        self._leaves = LeafSteps(self._builder, table, shape, mode)
        self._values: dict[tuple[int, Channel], Value] = {}
        self._carried: dict[int, Slots] = {}

    def plan(self) -> Plan:
        layout, split = self._layout, self._shape.split
        inner = np.repeat(layout.kinds, np.diff(layout.link_start))
        parents = np.bincount(layout.links[inner < LEAF], minlength=len(layout.kinds))
        in_products = np.bincount(layout.links[inner == PRODUCT], minlength=len(layout.kinds))
        private = ((parents == 1) & (in_products == 1)).tolist()
        # Leaves and products that only one product uses are merged into it.
        merged: dict[int, tuple[list[int], list[int]]] = {}
        for block, kind in enumerate(layout.kind_list):
            folded: list[int] = []
            children: list[int] = []
            for child in layout.children[block] if kind < LEAF else ():
                own_leaves, own_children = merged.pop(child, ((), (child,)))
                folded += own_leaves
                children += own_children
            if private[block] and (kind == PRODUCT or (kind >= LEAF and self._leaves.folds(block))):
                merged[block] = (folded, children) if kind == PRODUCT else ([block], [])
            elif split and layout.scopes[block] & split == split:
                self._carried[block] = self._carry(block, self._leaves.densities(folded), children)
            else:
                densities = self._leaves.densities(folded)
                for channel in (0, 1) if layout.scopes[block] & split else (None,):
                    self._values[block, channel] = self._value(block, densities, children, channel)
        return self._finish()

    def _finish(self) -> Plan:
        layout, root = self._layout, len(self._layout.kinds) - 1
        roots = self._carried[root] if self._shape.split else [end[0] for end in self._values[root, None]]
        program = self._builder.finish(roots, walking=self._mode.walking, keep=self._mode.descending)
        slots = np.zeros(len(layout.counts) if self._mode.descending else 0, dtype=np.int64)
        if self._mode.descending:
            for (block, _), value in self._values.items():
                slots[layout.units(block)] = value.lower
            terms = int(
                (np.diff(layout.parameter_start) // layout.widths)[layout.kinds < LEAF].max(initial=0)
            )
            program.indices, program.scratch = 2 * (len(layout.kinds) + terms), max(program.scratch, terms)
        return Plan(self._table, program, self._leaves.relaxed, slots)

    def _child(self, child: int, channel: Channel) -> Value:
        return self._values[child, channel if self._layout.scopes[child] & self._shape.split else None]

    def _spread(self, block: int, child: int, slots: Slots) -> Slots:
        """A child's slots, with one for each unit of a product."""
        if self._layout.kind_list[block] != OUTER:
            return slots
        times = self._layout.width_list[block] // len(slots)
        return (
            [slot for slot in slots for _ in range(times)]
            if child == self._layout.children[block][0]
            else slots * times
        )

    def _terms(self, block: int, parts: list[Slots]) -> Slots:
        """The operands of a block of sums."""
        return (
            steps.by_unit(parts)
            if self._layout.kind_list[block] == MIX
            else [s for part in parts for s in part]
        )

    def _product(self, block: int, densities: list[Value], children: list[int], channel: Channel) -> Value:
        plain = list(densities)
        signed: list[Value] = []
        for child in children:
            value = Value(*(self._spread(block, child, end) for end in self._child(child, channel)))
            (signed if self._layout.scopes[child] & self._shape.signed else plain).append(value)
        factors = [*signed, steps.multiply(self._builder, plain)] if plain else signed
        return reduce(lambda a, b: steps.multiply_intervals(self._builder, a, b), factors)

    def _value(self, block: int, densities: list[Value], children: list[int], channel: Channel) -> Value:
        kind = self._layout.kind_list[block]
        if kind >= LEAF:
            return self._leaves.value(block, channel)
        if kind in (PRODUCT, OUTER):
            return self._product(block, densities, children, channel)
        ends = zip(*(self._child(child, channel) for child in children), strict=True)
        operands = Value(*(self._terms(block, list(end)) for end in ends))
        return steps.add(self._builder, self._table, block, operands, self._mode.largest)

    def _carry(self, block: int, densities: list[Value], children: list[int]) -> Slots:
        kind, builder = self._layout.kind_list[block], self._builder
        if kind >= LEAF:
            return self._leaves.carried(block)
        if kind not in (PRODUCT, OUTER):
            operands = self._terms(block, [self._carried[child] for child in children])
            return steps.add_end(builder, self._table, block, operands, LOWER)
        inside = [child for child in children if self._layout.scopes[child] & self._shape.split]
        if inside[0] in self._carried:
            carried = self._spread(block, inside[0], self._carried[inside[0]])
        else:
            carried = steps.combine_channels(builder, [self._product(block, [], inside, c) for c in (0, 1)])
        outside = [child for child in children if not self._layout.scopes[child] & self._shape.split]
        if not outside and not densities:
            return carried
        return steps.multiply_carried(builder, carried, self._product(block, densities, outside, None))


def plan_for(table: SetTable, query: Query, mode: Mode = Mode(), *, tested: bool = False) -> Plan:  # noqa: B008
    """The program for a query, compiled once. With ``tested``, it walks unless every answer is exact."""
    shape = query.shape()
    plan: Plan | None = table.plans.get((shape, mode, tested))
    if plan is None:
        walking = mode.walking or (tested and not always_exact(table, shape))
        plan = _Planner(table, shape, mode._replace(walking=walking)).plan()
        if len(table.plans) >= _MOST_PLANS:
            table.plans.clear()
        table.plans[shape, mode, tested] = plan
    return plan
