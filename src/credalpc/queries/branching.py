"""Closing the gap on one row: real members of the credal circuit, and branch and bound.

An objective is linear in each unit's vector, or a ratio of two such, so some vertex of each set is best.
Pinning a unit that was asked for two vectors to each of its vertices in turn therefore ends at the truth.
"""

import heapq
import math
from dataclasses import replace
from itertools import count
from numbers import Integral
from typing import NamedTuple

import numpy as np

from credalpc.arrays import Floats
from credalpc.data.rows import Rows
from credalpc.engine.choices import add_over_set
from credalpc.engine.frame import SUM, VERTICES
from credalpc.engine.machine import Machine
from credalpc.errors import DataError
from credalpc.model.freeze import freeze
from credalpc.model.layout import Layout
from credalpc.model.leaves.nested import Nested
from credalpc.queries.leafsteps import Mode
from credalpc.queries.nested import NestedBlock
from credalpc.queries.objectives import Objective
from credalpc.queries.plan import plan_for
from credalpc.queries.query import Query
from credalpc.queries.settable import SetTable, has_weights

Pins = dict[int, Floats]
# The default budget, in passes for each answer: fewer for a large circuit, so that it stays a few seconds.
_MOST_PASSES, _FEWEST_PASSES, _MOST_WORK = 20_000, 16, 200_000_000
_IMPROVING_PASSES = 64
_SAME = 1e-12


class Attempt(NamedTuple):
    """One pass with some units pinned."""

    value: float
    attained: bool
    pins: Pins
    conflicts: list[int]  # the weightiest first
    choices: Floats
    level: float
    inputs: Floats  # those for which the choices were made


class Minimum(NamedTuple):
    """A lower bound, whether it is the minimum, and the best member found."""

    bound: float
    exact: bool
    member: Attempt


def check_budget(exact: object) -> None:
    if not isinstance(exact, (Integral, np.bool_)) or int(exact) < 0:
        raise DataError(f"exact must be True, False or a number of passes, not {exact!r}")


class Branching:
    """Passes over one row at a time, on a private copy of the program and the sets."""

    def __init__(self, table: SetTable, query: Query, budget: bool | int = True) -> None:
        self._table, self._query = table, query
        self.plan = plan_for(table, query, Mode(walking=True))
        self._program = program = replace(self.plan.program, steps=self.plan.program.steps.copy())
        self._machine = Machine(program, table.arrays, len(table.layout.variables))
        steps = program.steps
        self._steps = np.flatnonzero((steps["rule"] == SUM) & (steps["unit"] >= 0))
        self._sizes = np.zeros(len(table.layout.counts), dtype=np.int64)
        for unit, width, size in steps[["unit", "width", "count"]][self._steps].tolist():
            self._sizes[unit : unit + width] = size
        frame = self._machine.frame
        frame.recording, frame.choice_start = 1, self._sizes.cumsum() - self._sizes
        frame.choices, frame.conflicts = (
            np.empty(self._sizes.sum()),
            np.empty(len(self._sizes)),
        )
        default = min(max(_MOST_WORK // (program.cost + 1), _FEWEST_PASSES), _MOST_PASSES)
        self._budget = default * bool(budget) if isinstance(budget, (bool, np.bool_)) else int(budget)
        self.passes_left = 0

    def start(self, row: Rows) -> None:
        """Turn to another row or answer, with a fresh budget."""
        self._row, self.passes_left = self._query.visible(row), self._budget

    def _pin(self, pins: Pins) -> None:
        sets, steps = self._table.arrays, self._program.steps
        steps["function"] = self.plan.program.steps["function"]
        if pins:
            units, sizes = np.array(list(pins)), np.array([len(vector) + 1 for vector in pins.values()])
            data = np.concatenate(
                [sets.data, *(part for vector in pins.values() for part in ([1.0], vector))]
            )
            sets = replace(sets, kind=sets.kind.copy(), start=sets.start.copy(), data=data)
            sets.kind[units], sets.start[units] = (
                VERTICES,
                len(self._table.arrays.data) + sizes.cumsum() - sizes,
            )
            own = steps[self._steps]
            pinned = np.append(0, np.bincount(units, minlength=len(self._sizes)).cumsum())
            touched = pinned[own["unit"] + own["width"]] > pinned[own["unit"]]
            steps["function"][self._steps[touched]] = add_over_set.address
        self._machine.use_sets(sets)

    def _attempt(self, objective: Objective, level: float, pins: Pins) -> Attempt:
        frame = self._machine.frame
        self.passes_left -= 1
        self._pin(pins)
        self._machine.bind(self._program, self._query, level)
        frame.choices[:], frame.conflicts[:] = math.nan, 0
        kernel, task = objective.task(self._program, 1)
        self._machine.run(kernel, task, self._row, 0, 1)
        values, attained = objective.read(task)
        # A pinned unit often has equal ends, where the walk stops without noting it.
        for unit, vector in pins.items():
            frame.choices[frame.choice_start[unit] :][: len(vector)] = vector
        units = np.flatnonzero(frame.conflicts)
        conflicts = units[np.argsort(-frame.conflicts[units], kind="stable")].tolist()
        inputs = self._machine.inputs()
        return Attempt(
            float(values[0, 0]), bool(attained[0, 0]), pins, conflicts, frame.choices.copy(), level, inputs
        )

    def _choice(self, attempt: Attempt, unit: int) -> Floats:
        start = self._machine.frame.choice_start[unit]
        return attempt.choices[start : start + self._sizes[unit]]

    def _vertices(self, unit: int) -> Floats | None:
        return self._table.vertices(unit, self._sizes[unit])

    def _settle(self, objective: Objective, attempt: Attempt) -> Attempt:
        """A member near an attempt: pin each unit in conflict to the first vector asked of it."""
        level = attempt.level
        while attempt.conflicts:
            pins = {unit: self._choice(attempt, unit) for unit in attempt.conflicts}
            attempt = self._attempt(objective, level, {**attempt.pins, **pins})
        precise = self._attempt(objective, 0.0, {})
        return attempt if attempt.attained and attempt.value <= precise.value else precise

    def member(self, objective: Objective, level: float) -> Attempt:
        """A good member, found by moving one pinned unit at a time."""
        outer = self._attempt(objective, level, {})
        best = outer if outer.attained else self._settle(objective, outer)
        stop, improved = self.passes_left - _IMPROVING_PASSES, True
        while improved:
            improved = False
            for unit in list(best.pins):
                vertices = self._vertices(unit)
                for vertex in () if vertices is None else vertices:
                    if self.passes_left <= stop:
                        return best
                    trial = self._attempt(objective, level, {**best.pins, unit: vertex})
                    if trial.attained and _below(trial.value, best.value):
                        best, improved = trial, True
        return best

    def minimize(self, objective: Objective, level: float, sign_only: bool = False) -> Minimum:
        """Branch, lowest bound first. With ``sign_only``, stop once it is known whether the minimum is positive."""
        root = self._attempt(objective, level, {})
        if root.attained or root.value == math.inf or (sign_only and root.value > 0):
            return Minimum(root.value, not self.plan.relaxed, root)
        best, order = self._settle(objective, root), count()
        open_ = [(root.value, 0, next(order), root)]
        while open_ and _below(open_[0][0], best.value):
            bound, _, _, attempt = open_[0]
            if sign_only and (bound > 0 or best.value <= 0):
                break
            options = ((unit, self._vertices(unit)) for unit in attempt.conflicts)
            unit, vertices = next((option for option in options if option[1] is not None), (0, None))
            if vertices is None or len(vertices) > self.passes_left:
                return Minimum(bound, False, best)
            heapq.heappop(open_)
            for vertex in vertices:
                child = self._attempt(objective, level, {**attempt.pins, unit: vertex})
                if child.attained:
                    best = min(best, child, key=lambda found: found.value)
                elif child.value < math.inf:
                    entry = child._replace(choices=np.empty(0))
                    heapq.heappush(open_, (max(child.value, bound), -len(child.pins), next(order), entry))
        bound = min(open_[0][0], best.value) if open_ else best.value
        return Minimum(bound, best.attained and not self.plan.relaxed, best)

    def witness(self, member: Attempt) -> Layout:
        """The precise circuit that a member stands for."""
        table, layout = self._table, self._table.layout
        nodes = layout.nodes()
        for block in table.sets:
            units, node = layout.units(block), nodes[block]
            epsilon, size = table.epsilon(units, np.array([member.level])), self._sizes[units.start]
            start = self._machine.frame.choice_start[units.start]
            vectors = member.choices[start : start + size * node.width].reshape(node.width, size)
            if size and has_weights(layout, block):
                weights = layout.weights(block)
                moved = (1 - epsilon.T) * weights + epsilon.T * vectors
                node.parameters = np.where(np.isnan(vectors), weights, moved).ravel()
            elif isinstance(node, Nested):
                sides = np.nan_to_num(vectors[:, :1] - vectors[:, 1:]).sum(axis=1)
                nodes[block] = NestedBlock(table, block).attaining(
                    self._query, self._row.matrix(), member.level, member.inputs, sides
                )
            elif size and (ends := np.nan_to_num(vectors[:, 0] - vectors[:, 1]).astype(np.int64)).any():
                row, terms = self._query.at_leaf(layout, layout.children[block], 0, self._row.matrix())
                nodes[block] = layout.leaf(block).attaining(row, terms, epsilon, ends)
        for block, node in enumerate(nodes):
            if node.children:
                node.children = [nodes[child] for child in layout.children[block]]
        return replace(freeze(nodes[-1], layout.variables), stated={})


def _below(a: float, b: float) -> bool:
    """Whether a is less than b by more than rounding."""
    return a < b and not math.isclose(a, b, rel_tol=_SAME)
