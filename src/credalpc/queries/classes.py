"""Queries about one categorical variable, the class, for each row of a table."""

import math
from collections.abc import Mapping
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from credalpc.arrays import Bools, Floats, Ints
from credalpc.data.rows import Rows
from credalpc.engine import dominance
from credalpc.engine.dominance import ABSOLUTE_TOLERANCE, TIE, Comparison
from credalpc.engine.expectations import Posterior, posterior
from credalpc.engine.frame import INPUTS
from credalpc.engine.kernel import Kernel
from credalpc.errors import DataError
from credalpc.model.layout import Layout
from credalpc.model.sets import check_level
from credalpc.queries.bounds import Bounds
from credalpc.queries.branching import Branching, Minimum
from credalpc.queries.expectation import Problem
from credalpc.queries.leafsteps import Mode
from credalpc.queries.likelihood import log_likelihood_bounds
from credalpc.queries.objectives import Gamble, Ratios
from credalpc.queries.plan import plan_for
from credalpc.queries.query import Query, one_row, soft_query
from credalpc.queries.settable import Imprecision, SetTable, dial_table, precise_table

# How closely a level is found, relative to its size: by default, and when an exact answer is asked for.
_TOLERANCE, _EXACT_TOLERANCE = 1e-4, 1e-10


class Overturning(NamedTuple):
    """A member of the credal circuit under which a rival is at least as good as the precise prediction."""

    layout: Layout
    level: float
    predicted: int
    rival: int


class ClassQueries:
    """Posteriors, bounds, sets and robustness of a class. Cheap to make: programs are kept with the layout.

    Parameters
    ----------
    imprecision : str, LocalSet or SetTable
        What epsilon dials up.
    costs : (C, C) array, optional
        Indexed by the true class, then the decision.
    """

    def __init__(
        self,
        layout: Layout,
        target: int,
        imprecision: Imprecision | SetTable = "contamination",
        *,
        leaves: bool = False,
        costs: Floats | None = None,
        soft: Mapping[str, Any] | None = None,
        threads: int = 1,
    ) -> None:
        variable = layout.variables[target]
        if variable.kind != "category":
            raise DataError(f"the target must have categories, but {variable.name!r} is a {variable.kind}")
        self._evidence = soft_query(layout, soft)
        if target in self._evidence.terms or target in self._evidence.soft:
            raise DataError(f"the target {variable.name!r} cannot have soft evidence")
        self._query = Query(self._evidence.terms, self._evidence.soft, target)
        self._layout, self._imprecision, self._leaves, self._threads = layout, imprecision, leaves, threads
        self._count = count = len(variable.categories)
        self._costs = None if costs is None else np.ascontiguousarray(costs, dtype=np.float64)
        if self._costs is not None and (
            self._costs.shape != (count, count) or not np.isfinite(self._costs).all()
        ):
            raise DataError(f"costs must be a finite {count} by {count} matrix")

    @cached_property
    def _table(self) -> SetTable:
        if isinstance(self._imprecision, SetTable):
            return self._imprecision
        return dial_table(self._layout, self._imprecision, self._leaves)

    @property
    def _cost_matrix(self) -> Floats:
        return 1 - np.eye(self._count) if self._costs is None else self._costs

    def _shares(self, rows: Rows, as_logs: bool) -> Floats:
        task = Posterior(as_logs=int(as_logs), table=np.empty((len(rows), self._count)))
        plan_for(precise_table(self._layout), self._query).run(
            self._query, posterior, task, rows, 0.0, self._threads, 2
        )
        return np.asarray(task.table)

    def log_joint(self, rows: Rows) -> Floats:
        """The log-density of each row with each class."""
        return self._shares(rows, True)

    def posterior(self, rows: Rows) -> Floats:
        """Class probabilities; the prior for a row that is impossible."""
        shares = self._shares(rows, False)
        impossible = np.isnan(shares[:, 0])
        if impossible.any():
            assert self._query.target is not None
            nothing = Rows.of(np.empty((1, 0)), np.full(len(rows.columns), -1))
            shares[impossible] = ClassQueries(self._layout, self._query.target)._shares(nothing, False)
        return shares

    def best(self, posterior: Floats) -> Ints:
        """The decision of least expected cost; of several that tie, the first, so that rounding has no say."""
        gains = posterior if self._costs is None else -(posterior @ self._costs)
        top = np.take_along_axis(gains, gains.argmax(axis=1, keepdims=True), axis=1)
        return np.asarray((gains >= top - TIE * abs(top)).argmax(axis=1))

    def _compare(self, kernel: Kernel, rows: Rows, passes: int, tested: bool = True, **fields: Any) -> Bools:
        """Run a task of `dominance`, and return which rows' answers are exact."""
        plan = plan_for(self._table, self._query, Mode(searching=True), tested=tested)
        task = Comparison(rank=dominance.rank.address, compare=dominance.compare.address, **fields)
        task.exact = exact = np.ones(len(rows), dtype=bool)
        if "tolerance" in fields:
            _, level, inputs = plan.program.costs
            together = kernel is dominance.robustness and 0 < (self._count - 2) * inputs <= 2 * level
            task.search = dominance.search.address
            task.goal = (dominance.compare_all if together else dominance.compare).address
        if self._costs is not None:
            task.costed, task.costs = 1, self._costs
        plan.run(self._query, kernel, task, rows, 0.0, self._threads, passes)
        return exact & (not plan.relaxed)

    def comparison_cost(self) -> int:
        """The work in comparing two classes on one row, in the engine's units."""
        return plan_for(self._table, self._query, Mode(searching=True)).program.costs[INPUTS]

    def _classes(self, rows: Rows, classes: Ints) -> Ints:
        selection = np.ascontiguousarray(classes, dtype=np.int64)
        assert selection.shape == (len(rows),) and ((selection >= 0) & (selection < self._count)).all()
        return selection

    def robustness(self, rows: Rows, exact: bool | int = False) -> tuple[Floats, Bools]:
        """The level up to which the best decision dominates all others, and where that is not understated."""
        levels, tolerance = np.empty(len(rows)), _EXACT_TOLERANCE if exact else _TOLERANCE
        attained = self._compare(dominance.robustness, rows, 8, levels=levels, tolerance=tolerance)
        if exact and not attained.all():
            branching = Branching(self._table, self._query, exact)
            for index in np.flatnonzero(~attained).tolist():
                levels[index], attained[index] = self._raise_level(
                    branching, one_row(rows, index), levels[index]
                )
        return levels, attained

    def entry_levels(self, rows: Rows, classes: Ints | None = None) -> Floats:
        """A level, just past the lowest, at which each class is in `sets`; infinite if there is none."""
        levels = np.empty((len(rows), self._count) if classes is None else len(rows))
        chosen = {} if classes is None else {"selecting": 1, "selection": self._classes(rows, classes)}
        self._compare(
            dominance.entry_levels,
            rows,
            8 * self._count,
            False,
            levels=levels,
            tolerance=_TOLERANCE,
            **chosen,
        )
        return levels

    def sets(
        self, rows: Rows, epsilon: float, criterion: str = "maximality", exact: bool | int = False
    ) -> tuple[Bools, Bools]:
        """The undominated decisions, and where no set is larger than it has to be."""
        level = check_level(epsilon)
        if criterion == "interval":
            return self._interval_sets(rows, level, exact)
        if criterion != "maximality":
            raise DataError(f"criterion must be 'maximality' or 'interval', not {criterion!r}")
        members = np.empty((len(rows), self._count), dtype=bool)
        attained = self._compare(dominance.undominated, rows, 3, members=members, level=level)
        if not attained.all():
            attained |= members.sum(axis=1) == 1
        if exact and not attained.all():
            branching = Branching(self._table, self._query, exact)
            for index in np.flatnonzero(~attained).tolist():
                branching.start(one_row(rows, index))
                attained[index] = self._thin(branching, members[index], level)
        return members, attained

    def bounds(
        self, rows: Rows, epsilon: float, classes: Ints | None = None, exact: bool | int = False
    ) -> Bounds:
        """Bounds on the probability of every class, or of one for each row. Vacuous if a row is impossible."""
        level, values = check_level(epsilon), np.eye(self._count)
        selection = None if classes is None else self._classes(rows, classes)
        shape = (len(rows), self._count if selection is None else 1)
        lower, upper, attained = np.empty(shape), np.empty(shape), np.empty(shape, dtype=bool)
        inexact: list[tuple[slice, Bounds]] = []
        for part, block in rows.parts(4 * shape[1]):
            found = self._expectations(
                block, level, values, None if selection is None else selection[part], exact
            )
            possible = found.lower < math.inf
            lower[part], upper[part] = (
                np.where(possible, found.lower, 0.0),
                np.where(possible, found.upper, 1.0),
            )
            attained[part] = found.exact
            inexact += [] if found.exact.all() else [(part, found)]

        def inner() -> tuple[Floats, Floats]:
            ends = lower.copy(), upper.copy()
            for part, found in inexact:
                for end, own in zip(ends, (found.inner_lower, found.inner_upper), strict=True):
                    end[part] = np.where(found.lower < math.inf, own, math.nan)
            return ends

        bounds = Bounds(lower, upper, attained, inner if inexact else None)
        return bounds if classes is None else bounds.at(np.s_[:, 0])

    def _expectations(
        self, rows: Rows, level: float, values: Floats, selection: Ints | None, exact: bool | int
    ) -> Bounds:
        extents = np.column_stack([values.min(axis=1), values.max(axis=1)])
        objective = Ratios.both_ends(values, np.ones(self._count), extents, selection)
        return Problem(self._table, level, self._query, objective, rows).bounds(exact, self._threads)

    def _interval_sets(self, rows: Rows, level: float, exact: bool | int) -> tuple[Bools, Bools]:
        gains = np.eye(self._count) if self._costs is None else -self._costs.T
        bounds = self._expectations(rows, level, gains, None, exact)
        best = bounds.lower.max(axis=1, keepdims=True)
        evidence = log_likelihood_bounds(
            self._table, level, self._query.visible(rows), self._threads, self._evidence
        )
        void = evidence.lower == -math.inf
        with np.errstate(invalid="ignore"):
            members = void[:, np.newaxis] | (best - bounds.upper <= TIE * (abs(best) + abs(bounds.upper)))
        return members, void | bounds.exact.all(axis=1) | (members.sum(axis=1) == 1)

    def lead(self, branching: Branching, winner: int, loser: int, level: float) -> Minimum:
        """Whether one decision dominates another, which it certainly does if the bound is positive."""
        gain = self._cost_matrix[:, loser] - self._cost_matrix[:, winner]
        return branching.minimize(Gamble(gain - TIE * abs(gain)), level, sign_only=True)

    def _thin(self, branching: Branching, members: Bools, level: float) -> bool:
        """Remove from a set what branching shows to be dominated, and say whether it settled everything."""
        settled = True
        for loser in np.flatnonzero(members).tolist():
            certain = True
            for winner in np.flatnonzero(members).tolist():
                if winner != loser and members[loser]:
                    lead = self.lead(branching, winner, loser, level)
                    members[loser], certain = lead.bound <= 0, certain and lead.exact
            settled &= certain or not members[loser]
        return settled or members.sum() == 1

    def _raise_level(self, branching: Branching, row: Rows, low: float) -> tuple[float, bool]:
        """Bisect upward from a level that is known to be survived."""
        best = int(self.best(self.posterior(row))[0])
        rivals = [rival for rival in range(self._count) if rival != best]
        branching.start(row)
        high = level = 1.0
        settled = True
        while high - low > max(_EXACT_TOLERANCE * low, ABSOLUTE_TOLERANCE):
            if branching.passes_left <= 0:
                return low, False
            leads = {rival: self.lead(branching, best, rival, level) for rival in rivals}
            if all(lead.bound > 0 for lead in leads.values()):
                low = level
            else:
                high, rivals = level, [rival for rival, lead in leads.items() if lead.bound <= 0]
                settled = any(leads[rival].exact for rival in rivals)
            level = high / 8 if low * 64 < high else (low + high) / 2
        return low, settled or low == 1

    def overturning(self, row: Rows, level: float | None, exact: bool | int) -> Overturning | None:
        """A member that overturns one row's prediction: at a level, or else as low as one is found."""
        best = int(self.best(self.posterior(row))[0])
        branching = Branching(self._table, self._query, exact)
        levels = [level]
        if level is None:
            low = float(self.robustness(row, exact)[0][0])
            step = max(2 * _TOLERANCE * low, 2 * ABSOLUTE_TOLERANCE)
            levels = sorted({min(low + step * 4**power, 1.0) for power in range(21)})
        for trial in levels:
            assert trial is not None
            branching.start(row)
            for rival in range(self._count):
                if rival != best and (member := self.lead(branching, best, rival, trial).member).value <= 0:
                    witness = branching.witness(member)
                    if not branching.plan.relaxed or self._decision_under(witness, row) != best:
                        return Overturning(witness, trial, best, rival)
        return None

    def _decision_under(self, layout: Layout, row: Rows) -> int:
        """The decision of another circuit on one row."""
        other = copy(self)
        other._layout = layout
        return int(other.best(other.posterior(row))[0])
