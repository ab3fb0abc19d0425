"""Which units of a circuit are imprecise, and how."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.frame import FOREIGN, GREEDY, PRECISE, SIMPLEX
from credalpc.engine.machine import SetArrays
from credalpc.errors import CircuitError
from credalpc.model.layout import LEAF, MIX, SUM, Layout
from credalpc.model.leaves.categorical import Categorical
from credalpc.model.leaves.nested import InnerSets, Nested
from credalpc.model.sets import Contamination, ImpreciseDirichlet, LocalSet, check_level, is_built_in

Imprecision = str | LocalSet
# Sets that do not follow a dial are held at this level, where a stiffness is just the odds against the set.
_HELD = 0.5
_DIALS: dict[str, LocalSet] = {"contamination": Contamination(1), "dirichlet": ImpreciseDirichlet()}


def has_weights(layout: Layout, block: int) -> bool:
    """Whether a block's parameters are rows of weights."""
    kind = layout.kind_list[block]
    return kind in (SUM, MIX) or (kind >= LEAF and issubclass(layout.family(block), Categorical))


def _eligible(layout: Layout, block: int, leaves: bool) -> bool:
    """Whether a set for the whole circuit applies to this block."""
    if layout.kind_list[block] < LEAF:
        return layout.kind_list[block] in (SUM, MIX)
    return layout.family(block).imprecise_with in ("sums", "leaves" if leaves else "sums")


def inner_members(local_set: LocalSet, weights: Floats) -> Floats:
    """`LocalSet.member` for many rows of weights at once."""
    directions = np.vstack([np.eye(weights.shape[1]), -np.eye(weights.shape[1])])
    total = sum(local_set.minimizers(np.tile(values, (len(weights), 1)), weights) for values in directions)
    return np.asarray(total / len(directions))


class SetTable:
    """The local set of every unit, and the programs compiled for them.

    At a given level, a unit ranges over ``(1 - e) * its weights + e * its set``, where `epsilon` gives e.

    Attributes
    ----------
    layout : Layout
        The circuit, with weights that are a member of every set.
    sets : dict from block to LocalSet
        The imprecise blocks.
    general : set of blocks
        Those whose set is not the whole simplex.
    inner : dict from block to InnerSets
        Of the leaves that hold sums, where one share of the simplex does not describe those.
    dialled : bool
        Whether the sets grow from the precise circuit with the level, or are fixed.
    """

    def __init__(self, layout: Layout, sets: Mapping[int, LocalSet], dialled: bool) -> None:
        self.layout = self.original = layout
        self.dialled = dialled
        self.sets: dict[int, LocalSet] = {}
        self.general: set[int] = set()
        self.inner: dict[int, InnerSets] = {}
        self.plans: dict[Any, Any] = {}
        self._vertices: dict[int, Floats | None] = {}
        units = len(layout.counts) if sets else 1
        self._kind, self._stiffness = np.full(units, PRECISE, dtype=np.uint8), np.full(units, math.inf)
        self._start = np.zeros(units, dtype=np.int64)
        self._data: list[Floats] = [np.zeros(1)]
        self._size = 1
        self._members: dict[int, Floats] = {}
        for block, local_set in sets.items():
            try:
                self._assign(block, local_set)
            except ValueError as error:
                raise CircuitError(f"{layout.label(block)}: {error}") from error
        self.arrays = SetArrays(
            self._kind, self._stiffness, self._start, np.concatenate(self._data), self._foreign
        )
        self._data.clear()
        if self._members:
            parameters = layout.parameters.copy()
            for block, members in self._members.items():
                parameters[layout.parameter_start[block] : layout.parameter_start[block + 1]] = (
                    members.ravel()
                )
            self.layout = replace(layout, parameters=parameters)

    def _assign(self, block: int, local_set: LocalSet) -> None:
        layout, units = self.layout, self.layout.units(block)
        if not isinstance(local_set, LocalSet):
            raise CircuitError(
                f"the imprecision must be a local set, such as Contamination(0.1), not {local_set!r}"
            )
        weighted = has_weights(layout, block)
        holds_sums = not weighted and layout.family(block).imprecise_with == "sums"
        if weighted and layout.weights(block).shape[1] == 1:
            return
        self._kind[units] = SIMPLEX
        simplex = type(local_set) is Contamination and (not self.dialled or local_set.epsilon == 1)
        if type(local_set) is ImpreciseDirichlet:
            # A leaf that holds sums has a count for each of them.
            counts = 1.0 if holds_sums else layout.counts[units]
            if np.isnan(counts).any():
                raise CircuitError(
                    "the imprecise Dirichlet model needs the rows that each node saw; give count="
                )
            if not self.dialled and local_set.s == 0:
                return
            self._stiffness[units] = counts if self.dialled else counts / local_set.s
        elif simplex or not (weighted or holds_sums):
            epsilon = _HELD if self.dialled else getattr(local_set, "epsilon", None)
            if epsilon is None:
                raise CircuitError(
                    f"{type(local_set).__name__} needs an attribute epsilon to make this leaf imprecise"
                )
            if check_level(epsilon) == 0:
                return
            self._stiffness[units] = (1 - epsilon) / epsilon
        else:
            self._stiffness[units] = float(self.dialled)
            self.general.add(block)
            if weighted:
                self._encode(block, local_set)
            elif isinstance(leaf := layout.leaf(block), Nested):
                for size in leaf.sum_sizes():
                    local_set.check(size)
                if not (self.dialled or local_set.centred):
                    self._members[block] = leaf.reweighted(lambda rows: inner_members(local_set, rows))
        self.sets[block] = local_set
        if holds_sums and not simplex and isinstance(leaf := layout.leaf(block), Nested):
            self.inner[block] = InnerSets(leaf, local_set, partial(self.minimizers, local_set))

    def _encode(self, block: int, local_set: LocalSet) -> None:
        rows = self.layout.weights(block)
        local_set.check(rows.shape[1])
        compiled = is_built_in(local_set) and (local_set.centred or not self.dialled)
        for unit, weights in enumerate(rows, self.layout.unit_start[block]):
            self._kind[unit], data = local_set.encode(weights) if compiled else (FOREIGN, np.empty(0))
            self._start[unit], self._size = self._size, self._size + len(data)
            self._data.append(data)
        if not (self.dialled or local_set.centred):
            self._members[block] = inner_members(local_set, rows)

    def greedy(self, block: int) -> Floats | None:
        """The data of a block's sets, with a row per unit, if they are all filled greedily."""
        units = self.layout.units(block)
        if block not in self.general or (self._kind[units] != GREEDY).any():
            return None
        size = 2 + 2 * self.layout.weights(block).shape[1]
        return self.arrays.data[self._start[units.start] :][: (units.stop - units.start) * size].reshape(
            -1, size
        )

    def _set_and_weights(self, unit: int) -> tuple[LocalSet, Floats]:
        block = self.original.block_of(unit)
        return self.sets[block], self.original.weights(block)[unit - self.original.unit_start[block]]

    def _foreign(self, unit: int, values: Floats) -> Floats:
        if sets := self.inner.get(self.original.block_of(unit)):
            return sets.around.pick(sets, values)
        return self.minimizers(*self._set_and_weights(unit), values)

    def minimizers(self, local_set: LocalSet, weights: Floats, values: Floats) -> Floats:
        """`LocalSet.minimize`. Under a dial the set is widened to hold the weights, so that levels nest."""
        vectors = local_set.minimizers(values, weights)
        if not self.dialled:
            return vectors
        return np.where(((vectors - weights) * values).sum(axis=1, keepdims=True) > 0, weights, vectors)

    def vertices(self, unit: int, size: int) -> Floats | None:
        """The extreme points of a unit's set, or None if they are too many."""
        if self._kind[unit] == SIMPLEX:
            return np.eye(size)
        if unit not in self._vertices:
            local_set, weights = self._set_and_weights(unit)
            points = (
                local_set.vertices(weights)
                if is_built_in(local_set)
                else LocalSet.vertices(local_set, weights)
            )
            self._vertices[unit] = (
                np.vstack([points, weights]) if self.dialled and points is not None else points
            )
        return self._vertices[unit]

    def epsilon(self, units: Ints | slice, levels: Floats) -> Floats:
        """The share of its set in each unit at each level, as a ``(levels, units)`` array."""
        level, stiffness = levels[:, np.newaxis], self._stiffness[units]
        with np.errstate(invalid="ignore"):
            return np.asarray(np.nan_to_num(level / (level + stiffness * (1 - level))))


def precise_table(layout: Layout) -> SetTable:
    if "precise" not in layout.cache:
        layout.cache["precise"] = SetTable(layout, {}, dialled=False)
    table: SetTable = layout.cache["precise"]
    return table


def dial_table(layout: Layout, imprecision: Imprecision, leaves: bool) -> SetTable:
    """Sets that grow from the precise circuit at level 0 to the whole of ``imprecision`` at level 1."""
    named = isinstance(imprecision, str) and imprecision in _DIALS
    several = type(imprecision) is Contamination and not isinstance(imprecision.epsilon, float)
    if not (named or isinstance(imprecision, LocalSet)) or several or type(imprecision) is ImpreciseDirichlet:
        raise CircuitError(
            f"imprecision must be 'contamination', 'dirichlet' or one LocalSet for all nodes, not {imprecision!r}"
        )
    local_set = _DIALS[imprecision] if isinstance(imprecision, str) else imprecision
    # Of set objects only the last one's table is kept, and a user's is not reused, since it can change.
    key = (imprecision if named else "set", bool(leaves))
    known, table = layout.cache.get(key, (None, None))
    if known is not local_set or not is_built_in(local_set):
        blocks = [block for block in range(len(layout.kinds)) if _eligible(layout, block, leaves)]
        table = SetTable(layout, dict.fromkeys(blocks, local_set), dialled=True)
        layout.cache[key] = local_set, table
    assert isinstance(table, SetTable)
    return table


def _node_by_node(layout: Layout, epsilon: Any) -> dict[int, LocalSet]:
    if isinstance(epsilon, dict):
        if unknown := epsilon.keys() - set(layout.names.values()):
            raise CircuitError(f"no node is named {unknown.pop()!r}")
        named = {block: name for block, name in layout.names.items() if name in epsilon}
        for block in named:
            if not _eligible(layout, block, leaves=True):
                raise CircuitError(f"{layout.label(block)} cannot be imprecise")
        return {block: Contamination(epsilon[name]) for block, name in named.items()}
    blocks = [block for block, kind in enumerate(layout.kind_list) if kind in (SUM, MIX)]
    if len(epsilon) != len(blocks) or layout.imprecise_leaves:
        raise CircuitError(
            f"a list of epsilons needs one for each of the {len(blocks)} sums, and precise leaves"
        )
    return {block: Contamination(value) for block, value in zip(blocks, epsilon, strict=True)}


def stated_table(layout: Layout) -> tuple[SetTable, float]:
    """The sets of a credal circuit, and the level at which to run them."""
    default, leaves = layout.default, layout.imprecise_leaves
    sets: dict[int, LocalSet] = {}
    if type(default) is Contamination and not isinstance(default.epsilon, float):
        sets = _node_by_node(layout, default.epsilon)
    elif type(default) is Contamination and not layout.stated:
        return dial_table(layout, "contamination", leaves), default.epsilon
    elif default is not None:
        sets = {block: default for block in range(len(layout.kinds)) if _eligible(layout, block, leaves)}
    for block in layout.stated:
        if not _eligible(layout, block, leaves=True):
            raise CircuitError(f"{layout.label(block)} cannot be imprecise")
    return SetTable(layout, {**sets, **layout.stated}, dialled=False), _HELD
