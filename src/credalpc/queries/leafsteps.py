"""The steps that give leaves their values under a query."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from credalpc.arrays import Floats
from credalpc.engine import leaves
from credalpc.engine.frame import LEVEL, LOWER, ROWS
from credalpc.engine.kernel import Kernel
from credalpc.engine.program import Builder, Fill, Slots, Value
from credalpc.engine.wide import widen
from credalpc.errors import CircuitError
from credalpc.model.layout import LEAF, SUM, Layout, Stack
from credalpc.model.leaves.base import LeafBounds, Site
from credalpc.model.leaves.categorical import Categorical, look_up, lookup_table
from credalpc.model.leaves.gaussian import Gaussian
from credalpc.model.leaves.nested import Nested
from credalpc.model.leaves.readings import log_reading, reading_settings, reading_size
from credalpc.queries import steps
from credalpc.queries.nested import NestedBlock
from credalpc.queries.query import Channel, Query, Shape
from credalpc.queries.settable import SetTable

# From this many units on, a lone categorical leaf is looked up, with no logarithms.
_WIDE = 4


class Mode(NamedTuple):
    """How a program will be used."""

    searching: bool = False  # the level changes within a tile
    walking: bool = False  # the exactness test runs on it
    descending: bool = False  # every unit's value is read afterwards
    largest: bool = False  # sums and unobserved leaves give their maximum


class _Constants(NamedTuple):
    """What the kernels of all stacks read, in one array."""

    values: Floats
    starts: list[int]
    sizes: list[int]  # per unit


def _constants(layout: Layout, peaks: bool) -> _Constants:
    if ("constants", peaks) not in layout.cache:
        tables = []
        for leaf, _, units in layout.stacks[0]:
            if leaf.kernel is None:
                tables.append(np.empty((1, 0)))
            elif peaks:
                tables.append(
                    leaf.mode(np.arange(len(units)), np.full((len(units), 1), np.nan))[1][:, np.newaxis]
                )
            else:
                tables.append(leaf.constants())
        starts = np.cumsum([0, *(table.size for table in tables)]).tolist()
        values = np.concatenate([table.ravel() for table in tables])
        layout.cache["constants", peaks] = _Constants(values, starts, [table.shape[1] for table in tables])
    constants: _Constants = layout.cache["constants", peaks]
    return constants


def _ends(stack: Stack, bounds: LeafBounds, rows: int, imprecise: bool) -> tuple[Floats, Floats]:
    """A leaf's answer as wide numbers: the lower ends, then the upper ones if it is imprecise."""
    lower, upper, log_scale, upper_log_scale = LeafBounds(*bounds)
    ends = [(lower, log_scale), (upper, log_scale if upper_log_scale is None else upper_log_scale)]
    shape = (rows, len(stack.units))
    parts = [widen(np.broadcast_to(values, shape), scale) for values, scale in ends[: 1 + imprecise]]
    mantissas, exponents = (np.hstack(part) for part in zip(*parts, strict=True))
    if not (np.isfinite(mantissas) & (exponents < np.inf)).all():
        raise CircuitError(f"the expectation of {stack.leaf!r} is not a finite number")
    return mantissas, exponents


class LeafSteps:
    """Emits the leaves of one program."""

    def __init__(self, builder: Builder, table: SetTable, shape: Shape, mode: Mode) -> None:
        self._builder, self._table, self._shape, self._mode = builder, table, shape, mode
        self._layout = table.layout
        self._stacks, self._places = table.layout.stacks
        self._filled: dict[tuple[int, Channel], Value] = {}
        self._categories: dict[tuple[int, Channel], Slots] = {}
        # Whether some leaf is bounded twice, as if it could differ between the two.
        self.relaxed = False

    def _has_terms(self, block: int, channel: Channel) -> bool:
        shape = self._shape
        split = shape.split if channel == 0 or shape.target is not None else 0
        return bool(self._layout.scopes[block] & (shape.weighed | split)) and not self._is_read(block)

    def _is_read(self, block: int) -> bool:
        """Whether a leaf is a Gaussian under soft evidence alone, which has a kernel of its own."""
        return bool(self._layout.scopes[block] & self._shape.read) and self._layout.family(block) is Gaussian

    @cached_property
    def _readings(self) -> int:
        count = len(self._layout.variables)
        return self._builder.memory(reading_size(count), lambda query: reading_settings(query.soft, count))

    def folds(self, block: int) -> bool:
        """Whether a leaf can go to `densities`, with the others of its product."""
        special = self._layout.scopes[block] & (self._shape.weighed | self._shape.split)
        special = special and not self._is_read(block)
        watched = block in self._table.general or (self._mode.walking and block in self._table.sets)
        return self._layout.family(block).kernel is not None and not special and not watched

    def densities(self, blocks: Sequence[int]) -> list[Value]:
        """Factors whose product is the density of some compiled leaves at the observed cells."""
        groups = defaultdict(list)
        for block in blocks:
            groups[block in self._table.sets].append(block)
        return [
            steps.both_ends(self._builder, lambda end, group=group: self._density(group, end), not imprecise)  # type: ignore[misc]
            for imprecise, group in groups.items()
        ]

    def _density(self, blocks: list[int], end: int) -> Slots:
        layout, imprecise = self._layout, blocks[0] in self._table.sets
        alone = len(blocks) == 1 and not imprecise and not self._mode.largest
        if alone and layout.family(blocks[0]) is Categorical and layout.width_list[blocks[0]] >= _WIDE:
            return self._look_up(blocks[0])
        operands: dict[tuple[Kernel, bool], list[int]] = defaultdict(list)
        for peaks in (False, True)[: 1 + self._mode.largest]:
            constants = _constants(layout, peaks)
            for block in blocks:
                stack, offset = self._places[block]
                kernel = log_reading if self._is_read(block) else layout.family(block).kernel
                kernel, size = leaves.add_peaks if peaks else kernel, constants.sizes[stack]
                assert kernel is not None
                start = constants.starts[stack] + offset * size
                operands[kernel, peaks] += (layout.children[block][0], start, size, layout.unit_start[block])
        width, stage, out = layout.width_list[blocks[0]], LEVEL if imprecise else ROWS, None
        for (kernel, peaks), data in operands.items():
            reals, option = _constants(layout, peaks).values, int(out is not None)
            fields: dict[str, Any] = {
                "count": len(data) // 4,
                "unit": 0 if imprecise else -1,
                "end": end,
                "option": option,
            }
            if kernel is log_reading:
                fields.update(memory=self._readings, cost=10 * width * len(data))
            out = self._builder.step(kernel, width, data=data, stage=stage, into=out, reals=reals, **fields)
        return self._builder.step(leaves.exponentiate, width, stage=stage, into=out)

    def _look_up(self, block: int) -> Slots:
        layout, weights = self._layout, self._layout.weights(block)
        if ("lookup", block) not in layout.cache:
            layout.cache["lookup", block] = lookup_table(weights)
        fields: dict[str, Any] = {"option": layout.children[block][0], "reals": layout.cache["lookup", block]}
        return self._builder.step(
            look_up, len(weights), cost=8 * len(weights), count=weights.shape[1], **fields
        )

    def value(self, block: int, channel: Channel) -> Value:
        """Both ends of a leaf on its own."""
        layout, table = self._layout, self._table
        imprecise, family = block in table.sets, layout.family(block)
        if issubclass(family, Categorical) and not self.folds(block):
            categories = self._category_values(layout.children[block][0], channel)
            return steps.add(self._builder, table, block, Value(categories, categories), self._mode.largest)
        if family.kernel is not None and not self._has_terms(block, channel):
            value = self.densities([block])[0]
        elif emitted := self._emitted(block, channel, carried=False):
            value = emitted
        elif issubclass(family, Nested) and not self._mode.largest:
            value = NestedBlock(table, block).value(self._builder, self._shape, channel)
        else:
            stack, offset = self._places[block]
            lower, upper = (
                end[offset : offset + layout.width_list[block]] for end in self._stack(stack, channel)
            )
            value = self._builder.value(lower, upper if imprecise else lower)
        if (
            imprecise
            and channel is not None
            and (self._has_terms(block, 1) or len(layout.children[block]) > 1)
        ):
            self.relaxed = True
        elif imprecise and self._mode.walking:
            value = steps.between_ends(self._builder, value, layout.unit_start[block], block)
        return value

    def carried(self, block: int) -> Slots:
        """The lower end of a leaf whose scope holds all that the inputs depend on."""
        builder = self._builder
        if self._shape.target is not None and issubclass(self._layout.family(block), Categorical):
            return steps.add_end(builder, self._table, block, builder.inputs, LOWER)
        if emitted := self._emitted(block, None, carried=True):
            return emitted.lower
        if issubclass(self._layout.family(block), Nested):
            return NestedBlock(self._table, block).value(builder, self._shape, None, carried=True).lower
        return steps.combine_channels(
            builder, [self.value(block, channel) for channel in range(len(builder.inputs))]
        )

    def _emitted(self, block: int, channel: Channel, carried: bool) -> Value | None:
        """The steps of a family that writes its own, if they can answer this query."""
        table, shape, variables = self._table, self._shape, self._layout.children[block]
        leaf = self._stacks[self._places[block][0]].leaf
        keyed = None if leaf.keyed is None else variables[leaf.keyed]
        others = self._layout.scopes[block] & ~(0 if keyed is None else 1 << keyed)
        # A numerator's terms are in the first channel alone.
        split = 0 if channel == 1 and shape.target is None else shape.split
        if others & (shape.weighed | split) or self._mode.largest:
            return None
        if carried and shape.target is None:
            return None
        categories = self._builder.inputs
        if not carried:
            categories = [] if keyed is None else self._category_values(keyed, channel)
        unit = self._layout.unit_start[block] if block in table.sets else -1
        sets = table.inner.get(block)
        return leaf.emit(Site(self._builder, variables, unit, sets, categories, self._pool(block)))

    def _pool(self, block: int) -> Floats | None:
        """The weights that a precise leaf's units have in its one reader, if that is a precise sum."""
        layout, links = self._layout, np.flatnonzero(self._layout.links == block)
        readers = np.searchsorted(layout.link_start, links, "right") - 1
        parent, *others = readers[layout.kinds[readers] < LEAF].tolist() or [block]
        alone = not others and layout.kind_list[parent] == SUM and layout.width_list[parent] == 1
        if not alone or self._mode.descending or {block, parent} & self._table.sets.keys():
            return None
        siblings = layout.children[parent]
        start = int(layout.widths[siblings[: siblings.index(block)]].sum())
        weights: Floats = layout.weights(parent)[0, start : start + layout.width_list[block]]
        return weights if weights.any() else None

    def _category_values(self, variable: int, channel: Channel) -> Slots:
        """What the evidence and the terms give each category of a variable."""
        if (variable, channel) not in self._categories:
            count, soft = len(self._layout.variables[variable].categories), self._shape.soft >> variable & 1

            def setting(query: Query) -> Floats:
                term = query.fixed_term(variable, channel, count)
                weights = np.ones(count) if term is None or term.weights is None else term.weights
                return np.append(weights, np.asarray(query.soft[variable])) if soft else weights

            memory = self._builder.memory(count + soft * count * count, setting)
            slots = self._builder.step(
                leaves.weigh_categories, count, option=variable, count=soft, memory=memory
            )
            self._categories[variable, channel] = self._builder.value(slots, slots).lower
        return self._categories[variable, channel]

    @cached_property
    def _imprecise_stacks(self) -> set[int]:
        return {self._places[block][0] for block in self._table.sets if block in self._places}

    def _stack(self, index: int, channel: Channel) -> Value:
        """The ends of a whole stack, as its family works them out in Python."""
        if (index, channel) not in self._filled:
            stack, imprecise = self._stacks[index], index in self._imprecise_stacks
            fill, width = self._fill(stack, channel, imprecise), len(stack.units)
            by_row = stack.leaf.kernel is None or self._shape.soft >> stack.variables[0] & 1
            if by_row or (imprecise and self._mode.searching):
                slots = self._builder.callback(width * (1 + imprecise), fill, LEVEL if imprecise else ROWS)
            else:
                slots = self._builder.constant(width * (1 + imprecise), fill)
            self._filled[index, channel] = Value(slots[:width], slots[-width:])
        return self._filled[index, channel]

    def _fill(self, stack: Stack, channel: Channel, imprecise: bool) -> Fill:
        table, largest, width = self._table, self._mode.largest, len(stack.units)

        def fill(query: Query, rows: Floats, levels: Floats) -> tuple[Floats, Floats]:
            own, terms = query.at_leaf(table.layout, stack.variables, channel, rows)
            if largest:
                logs = stack.leaf.mode(np.tile(np.arange(width), len(own)), own.repeat(width, axis=0))[1]
                return _ends(stack, LeafBounds(1.0, 1.0, logs.reshape(len(own), width)), len(own), False)
            epsilon = table.epsilon(stack.units, levels) if imprecise else np.zeros((len(own), width))
            return _ends(stack, stack.leaf.expectation(own, terms, epsilon), len(own), imprecise)

        return fill
