"""Completing rows: at random, or with their most probable values."""

import math
from collections.abc import Callable

import numpy as np

from credalpc.arrays import Bools, Floats, Ints
from credalpc.data.rows import Rows
from credalpc.engine.descent import Descent, descend
from credalpc.engine.machine import Job
from credalpc.engine.program import Builder
from credalpc.model.layout import Layout, Stack
from credalpc.model.selectivity import is_selective
from credalpc.queries.leafsteps import Mode
from credalpc.queries.likelihood import log_likelihood
from credalpc.queries.plan import plan_for
from credalpc.queries.query import NO_QUERY, Query
from credalpc.queries.settable import precise_table

_ARRAYS = ("kinds", "widths", "link_start", "links", "parameter_start", "parameters")
_SWEEPS = 20
# Local search tries every value of a variable only if it has at most this many.
_MOST_TRIED = 32


def _reached(
    layout: Layout, rows: Rows, query: Query, threads: int, seed: int | None, largest: bool = False
) -> Ints:
    """The leaf units at the end of each row's path. Without a seed, sums take their largest term."""
    plan = plan_for(precise_table(layout), query, Mode(descending=True, largest=largest))
    evidence = largest or bool(query.terms or query.soft) or bool((rows.columns >= 0).any())
    task = Descent(
        blocks=len(layout.kinds),
        unit_start=np.array(layout.unit_start),
        **{n: getattr(layout, n) for n in _ARRAYS},
    )
    task.slots, task.evidence = plan.program.places[plan.slots], int(evidence)
    task.greedy, task.seed = int(seed is None), seed or 0
    task.variables, task.reached = len(layout.variables), np.full((len(rows), len(layout.variables)), -1)
    program = plan.program
    if not evidence:
        builder = Builder(0, staged=False)
        program = builder.finish(builder.constant(1, lambda *_: (np.ones((1, 1)), np.zeros((1, 1)))))
        program.indices, program.scratch = plan.program.indices, plan.program.scratch
        program.costs = [100 * task.variables]
    Job(program, plan.table.arrays, query, 0.0, threads).run(descend, task, query.visible(rows), 4)
    return np.asarray(task.reached)


def _complete(
    layout: Layout, reached: Ints, cells: Floats, fill: Callable[[Stack, Ints, Ints], Floats]
) -> Floats:
    """Fill the missing cells with ``fill(stack, units within it, row numbers)``."""
    if "owners" not in layout.cache:
        owners = np.full((2, len(layout.counts) + 1), -1)
        for index, stack in enumerate(layout.stacks[0]):
            owners[0, stack.units], owners[1, stack.units] = index, np.arange(len(stack.units))
        layout.cache["owners"] = owners
    stack_of, place = layout.cache["owners"]
    by_variable, missing = np.array(cells.T, order="C"), np.isnan(cells).T.copy()
    reached = np.ascontiguousarray(reached.T)
    for index, stack in enumerate(layout.stacks[0]):
        units = reached[stack.variables[0]]
        chosen = np.flatnonzero((stack_of[units] == index) & missing[stack.variables].any(axis=0))
        if len(chosen):
            values = fill(stack, place[units[chosen]], chosen)
            for column, variable in enumerate(stack.variables):
                own = by_variable[variable]
                own[chosen] = np.where(missing[variable, chosen], values[:, column], own[chosen])
    return by_variable.T


def sample(layout: Layout, rows: Rows, query: Query, rng: np.random.Generator, threads: int = 1) -> Floats:
    """Each row with its unobserved and softly observed cells drawn. Every row must be possible."""
    result = np.empty((len(rows), len(layout.variables)))
    for part, block in query.visible(rows).parts():
        cells = block.matrix()
        unknown = cells.copy()
        unknown[:, list(query.soft)] = math.nan

        def draw(stack: Stack, units: Ints, chosen: Ints, cells: Floats = cells) -> Floats:
            own, terms = query.at_leaf(layout, stack.variables, None, cells, chosen)
            return stack.leaf.sample(units, own, terms, rng)

        reached = _reached(layout, block, query, threads, int(rng.integers(2**63)))
        result[part] = _complete(layout, reached, unknown, draw)
    return result


def _modes(layout: Layout, reached: Ints, cells: Floats) -> Floats:
    return _complete(
        layout,
        reached,
        cells,
        lambda stack, units, chosen: stack.leaf.mode(units, cells[chosen[:, np.newaxis], stack.variables])[0],
    )


def _climb(layout: Layout, cells: Floats, states: Floats, logs: Floats, threads: int) -> None:
    """Improve completed rows in place until no move helps.

    One move takes the modes of the leaves that best explain the state, and the others change one category.
    """
    free, active = np.isnan(cells), np.flatnonzero(logs > -math.inf)

    def offer(chosen: Ints, candidates: Floats) -> Ints:
        new = log_likelihood(layout, Rows.of(candidates), threads)
        better = new > logs[chosen] + 1e-12
        states[chosen[better]], logs[chosen[better]] = candidates[better], new[better]
        return chosen[better]

    for _ in range(_SWEEPS):
        if not len(active):
            return
        reached = _reached(layout, Rows.of(states[active]), NO_QUERY, threads, None)
        moved = [offer(active, _modes(layout, reached, cells[active]))]
        for index, variable in enumerate(layout.variables):
            chosen, count = active[free[active, index]], len(variable.categories)
            for code in range(count if count <= _MOST_TRIED else 0):
                if len(others := chosen[states[chosen, index] != code]):
                    candidates = states[others]
                    candidates[:, index] = code
                    moved.append(offer(others, candidates))
        active = np.unique(np.concatenate(moved))


def most_probable(layout: Layout, rows: Rows, threads: int = 1) -> tuple[Floats, Floats, Bools]:
    """Each row completed, its log-density, and whether no other completion can be more probable."""
    if "selective" not in layout.cache:
        layout.cache["selective"] = all(f.exact_mode for f in layout.families) and is_selective(layout)
    count, selective = len(rows), layout.cache["selective"]
    states, logs = np.empty((count, len(layout.variables))), np.empty(count)
    exact = np.full(count, selective)
    for part, block in rows.parts():
        cells = block.matrix()
        states[part] = _modes(layout, _reached(layout, block, NO_QUERY, threads, None, largest=True), cells)
        logs[part] = log_likelihood(layout, Rows.of(states[part]), threads)
        if not selective:
            # With one category open, the search tries every completion.
            tried = np.array([0 < len(variable.categories) <= _MOST_TRIED for variable in layout.variables])
            exact[part] = np.isnan(cells) @ np.where(tried, 1, 2) <= 1
            _climb(layout, cells, states[part], logs[part], threads)
    return states, logs, exact
