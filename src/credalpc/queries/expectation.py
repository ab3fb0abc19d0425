"""Expectations and conditional expectations, precise or bounded."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from credalpc.arrays import Bools, Floats, Ints
from credalpc.data.rows import Rows
from credalpc.engine.expectations import Conditional, Evaluation, evaluate, ratio
from credalpc.errors import DataError, ImpossibleEvidenceError
from credalpc.model.factors import Term
from credalpc.model.layout import Layout
from credalpc.queries.bounds import Bounds
from credalpc.queries.branching import Branching
from credalpc.queries.likelihood import log_likelihood, log_likelihood_bounds
from credalpc.queries.nested import FAINT, may_lose_evidence
from credalpc.queries.objectives import Ends, Objective, Ratios
from credalpc.queries.plan import plan_for
from credalpc.queries.query import Query, one_row, take
from credalpc.queries.settable import SetTable, precise_table

Factors = Mapping[int, Term]


@dataclass(frozen=True)
class Evidence:
    """Observed cells, with whatever is known more softly in ``query``. ``single`` marks a query of one row."""

    rows: Rows
    query: Query
    single: bool

    @property
    def empty(self) -> bool:
        return not (self.query.terms or self.query.soft or (self.rows.columns >= 0).any())

    def refuse_impossible(self, impossible: Bools) -> None:
        if self.single and impossible.any():
            raise ImpossibleEvidenceError(
                "the evidence in given has probability zero, so nothing follows from it"
            )


@dataclass(frozen=True)
class Problem:
    """Quantities to minimise for each of some rows."""

    table: SetTable
    level: float
    query: Query
    objective: Objective
    rows: Rows

    def outer(self, threads: int) -> tuple[Floats, Bools]:
        plan = plan_for(self.table, self.query, tested=True)
        kernel, task = self.objective.task(plan.program, len(self.rows))
        plan.run(self.query, kernel, task, self.rows, self.level, threads, self.objective.passes)
        lower, exact = self.objective.read(task)
        return lower, exact & (not plan.relaxed or self.level == 0)

    def _floors_where_faint(self, threads: int) -> Floats:
        """Infinite, except in rows where a member's evidence may be too faint for a forest's plain floats.

        Such a member looks as if it ruled the evidence out, so its ratio is missed and only the floors hold.
        """
        far = may_lose_evidence(self.table, self.level, self.query, self.rows)
        if not (isinstance(self.objective, Ratios) and far.any()):
            return np.array(math.inf)
        plan, evidence = plan_for(self.table, self.query, tested=True), self.objective.evidence
        task = Evaluation(
            slots=plan.program.roots, roots=1, values=np.array([evidence, -evidence]), queries=2
        )
        task.logs = logs = np.empty((len(self.rows), 2))
        plan.run(self.query, evaluate, task, self.rows, self.level, threads, 2)
        faint = far & (logs[:, 0] < logs[:, 1] - FAINT)
        return np.where(faint[:, np.newaxis], self.objective.floors(), math.inf)

    def bounds(self, exact: bool | int, threads: int) -> Bounds:
        """For quantities that come in pairs, a lower end and minus an upper end: ``(rows, pairs)`` bounds.

        Where the evidence is impossible they are infinite, with the lower end above the upper.
        """
        values, attained = self.outer(threads)
        open_ = ~attained & (values < math.inf)
        # Inner bounds may be read much later, when the caller's table has changed.
        indices = np.flatnonzero(open_.any(axis=1))
        kept = take(self.rows, indices)

        def each(branching: Branching) -> Iterator[tuple[int, int, Objective, Rows]]:
            for place, row in enumerate(indices.tolist()):
                for column in np.flatnonzero(open_[row] & ~attained[row]).tolist():
                    branching.start(one_row(kept, place))
                    yield row, column, self.objective.only(row, column), one_row(kept, place)

        found = np.full(values.shape, math.inf) if exact and len(indices) else None
        if found is not None:
            branching = Branching(self.table, self.query, exact)
            for row, column, objective, _ in each(branching):
                minimum = branching.minimize(objective, self.level)
                values[row, column], attained[row, column] = (
                    max(values[row, column], minimum.bound),
                    minimum.exact,
                )
                found[row, column] = math.inf if branching.plan.relaxed else minimum.member.value

        def inner() -> tuple[Floats, Floats]:
            members = values.copy()
            branching = Branching(self.table, self.query)
            for row, column, objective, cells in each(branching):
                member = branching.member(objective, self.level)
                value = member.value if found is None else min(member.value, found[row, column])
                if branching.plan.relaxed:
                    precise = precise_table(branching.witness(member))
                    value = Problem(precise, 0.0, self.query, objective, cells).outer(1)[0][0, 0]
                members[row, column] = value if value < math.inf else math.nan
            return members[:, ::2], 0.0 - members[:, 1::2]

        ends = np.minimum(values, self._floors_where_faint(threads))
        sure = attained & (ends == values)
        settled = not len(indices) and (sure == attained).all()
        return Bounds(
            ends[:, ::2], 0.0 - ends[:, 1::2], sure[:, ::2] & sure[:, 1::2], None if settled else inner
        )


def extent(factors: Factors) -> tuple[float, float]:
    """Numbers below and above every value of the product of the factors."""
    low = high = 1.0
    for term in factors.values():
        corners = [a * b if a and b else 0.0 for a in (low, high) for b in term.extent()]
        low, high = min(corners), max(corners)
    return low, high


def _split(
    evidence: Evidence, factors: Factors
) -> Iterator[tuple[Ints | slice, Rows, Factors, Floats | float]]:
    """Group the rows by which factors they observe. Those are just numbers, and leave the query as a scale."""
    rows, query = evidence.rows, evidence.query
    present = [v for v in factors if rows.columns[v] >= 0 and v not in query.soft and v not in query.terms]
    cells = Rows(len(rows), rows.columns[present], rows.chunk).matrix() if present else np.empty((0, 0))
    if np.isnan(cells).all():
        yield slice(None), rows, *_unit_sized(factors)
        return
    patterns, groups = np.unique(~np.isnan(cells), axis=0, return_inverse=True)
    for group, pattern in enumerate(patterns):
        indices = np.flatnonzero(groups.ravel() == group)
        observed = {present[column]: cells[indices, column] for column in np.flatnonzero(pattern)}
        unobserved, size = _unit_sized({v: term for v, term in factors.items() if v not in observed})
        scale = math.prod(
            (factors[v](values) for v, values in observed.items()), start=np.full(len(indices), size)
        )
        yield indices, take(rows, indices), unobserved, scale


def _unit_sized(factors: Factors) -> tuple[Factors, float]:
    """Factors whose listed values are near 1 in size, and the power of two that they were divided by."""
    sized, scale = dict(factors), 1.0
    for variable, term in factors.items():
        if term.weights is not None:
            size = math.ldexp(0.5, math.frexp(abs(term.weights).max())[1])
            sized[variable], scale = Term(weights=term.weights / size), scale * size
    return sized, scale


def _conditional(factors: Factors, given: Query) -> tuple[Query, Floats, Floats]:
    """The query for a conditional expectation, with the inputs that give its numerator and its denominator."""
    (variable, term), *others = factors.items()
    if others or term.weights is None or variable in given.soft:
        return replace(given, numerator=factors), np.array([1.0, 0.0]), np.array([0.0, 1.0])
    known = given.terms[variable].weights if variable in given.terms else None
    weights = np.ones(len(term.weights)) if known is None else known
    terms = {other: own for other, own in given.terms.items() if other != variable}
    return replace(given, terms=terms, target=variable), term.weights * weights, weights


def problem_for(table: SetTable, level: float, factors: Factors, evidence: Evidence) -> Problem:
    """Both ends of the expectation of factors on unobserved variables."""
    if evidence.empty:
        return Problem(table, level, Query(factors), Ends(), evidence.rows)
    query, values, weights = _conditional(factors, evidence.query)
    objective = Ratios.both_ends(values[np.newaxis], weights, np.array([extent(factors)]))
    return Problem(table, level, query, objective, evidence.rows)


def _certain(table: SetTable, level: float, evidence: Evidence, threads: int) -> Bounds:
    """The bounds on a constant 1, which are undefined where the evidence is impossible."""
    likelihood = log_likelihood_bounds(table, level, evidence.rows, threads, evidence.query)
    defined = likelihood.upper[:, np.newaxis] > -math.inf
    return Bounds(np.where(defined, 1.0, math.inf), np.where(defined, 1.0, -math.inf), defined)


def expectation_bounds(
    table: SetTable, level: float, factors: Factors, evidence: Evidence, exact: bool | int, threads: int
) -> Bounds:
    """Bounds on the conditional expectation of a product of factors, for each row."""
    parts = []
    for indices, rows, unobserved, scale in _split(evidence, factors):
        own = replace(evidence, rows=rows)
        if unobserved:
            bounds = problem_for(table, level, unobserved, own).bounds(exact, threads)
        else:
            bounds = _certain(table, level, own, threads)
        evidence.refuse_impossible(bounds.lower == math.inf)
        parts.append((indices, scale, bounds))
    low, high = extent(factors)
    count = len(evidence.rows)

    def assemble(inner: bool) -> tuple[Floats, Floats]:
        lower, upper = np.empty(count), np.empty(count)
        for indices, scale, bounds in parts:
            a, b = (end[:, 0] for end in ((bounds.inner_lower, bounds.inner_upper) if inner else bounds))
            with np.errstate(invalid="ignore"):
                a, b = (
                    np.where(scale == 0, 0.0, scale * np.where(np.greater(scale, 0), *pair))
                    for pair in ((a, b), (b, a))
                )
            # Nothing is attained under impossible evidence, where the bounds are vacuous.
            impossible = bounds.lower[:, 0] == math.inf
            lower[indices] = np.where(impossible, math.nan if inner else low, np.clip(a, low, high))
            upper[indices] = np.where(impossible, math.nan if inner else high, np.clip(b, low, high))
        return lower, upper

    attained = np.empty(count, dtype=bool)
    for indices, _, bounds in parts:
        attained[indices] = bounds.exact[:, 0]
    return Bounds(*assemble(False), attained, lambda: assemble(True))


def expectation_witness(
    table: SetTable, level: float, factors: Factors, evidence: Evidence, upper: bool, exact: bool | int
) -> Layout:
    """The member that comes closest to one end of a single query."""
    ((_, _, unobserved, scale),) = _split(evidence, factors)
    if unobserved:
        problem = problem_for(table, level, unobserved, evidence)
        query, objective = (
            problem.query,
            problem.objective.only(0, int(upper != bool(np.all(np.less(scale, 0))))),
        )
    else:
        # Every member that allows the evidence gives the same answer, so take the one that likes it best.
        evidence.refuse_impossible(~_certain(table, level, evidence, 1).exact)
        query, objective = evidence.query, Ends((-1,))
    branching = Branching(table, query, exact)
    branching.start(evidence.rows)
    minimum = branching.minimize(objective, level) if exact else None
    member = branching.member(objective, level) if minimum is None else minimum.member
    evidence.refuse_impossible(np.array(member.value == math.inf))
    return branching.witness(member)


def expectation(layout: Layout, factors: Factors, evidence: Evidence, threads: int) -> Floats:
    """The precise conditional expectation for each row, NaN where the evidence is impossible or too far out."""
    result = np.empty(len(evidence.rows))
    for indices, rows, unobserved, scale in _split(evidence, factors):
        if unobserved:
            query, values, weights = _conditional(unobserved, evidence.query)
            task = Conditional(values=values, evidence=weights, lower=np.empty(len(rows)))
            plan_for(precise_table(layout), query).run(query, ratio, task, rows, 0.0, threads)
            result[indices] = scale * task.lower
        else:
            possible = log_likelihood(layout, rows, threads, evidence.query) > -math.inf
            result[indices] = np.where(possible, scale, math.nan)
    if evidence.single and np.isnan(result).any():
        evidence.refuse_impossible(
            log_likelihood(layout, evidence.rows, threads, evidence.query) == -math.inf
        )
        raise DataError(
            "the evidence in given is too far from the circuit for a conditional to be worked out"
        )
    return np.clip(result, *extent(factors))
