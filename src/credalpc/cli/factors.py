"""A parsed query, turned into the factors and evidence that a circuit takes."""

import math
import operator
import warnings
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

from credalpc.cli.info import range_text
from credalpc.cli.settings import find_value
from credalpc.cli.syntax import Condition, Query, QueryError
from credalpc.data.cells import date_seconds
from credalpc.data.grids import Grid
from credalpc.data.rows import listed
from credalpc.data.variables import Variable
from credalpc.model.factors import Between, Moment, OneOf
from credalpc.tables.spelling import Names, number

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "=": "=", "!=": "!="}
_YES_NO = (("true", "false"), ("yes", "no"), ("1", "0"), ("t", "f"), ("y", "n"))


class Resolver:
    """Gives a query's words their meaning among a model's variables."""

    def __init__(self, variables: Sequence[Variable], ranges: Mapping[str, Grid] | None = None) -> None:
        self._variables, self._ranges = variables, ranges or {}
        self._names = Names([variable.name for variable in variables])

    def variable(self, name: str) -> Variable:
        """The variable that a word names."""
        matches = self._names.find(name)
        if len(matches) != 1:
            raise QueryError(f"the model has no variable {name!r}; {self._names.hint(name)}")
        return self._variables[matches[0]]

    def questions(self, query: Query) -> dict[str, dict[str, Any]]:
        """The factors to ask for. ``P(x)`` asks once for each category, and the key then says which."""
        if query.powers:
            exponents: Counter[Variable] = Counter()
            for name, exponent in query.powers:
                exponents[self.variable(name)] += exponent
            return {"": {variable.name: Moment(exponent) for variable, exponent in exponents.items()}}
        if len(query.event) == 1 and query.event[0].relation == "is":
            variable = self.variable(query.event[0].left)
            if variable.categories:
                return {f"{variable.name} = {v}": {variable.name: OneOf([v])} for v in variable.categories}
        return {"": self.factors(query.event)}

    def factors(self, conditions: Sequence[Condition]) -> dict[str, Any]:
        """One factor for each variable, which holds where all of its conditions do."""
        return {name: self._on_grid(name, factor) for name, factor in self._literally(conditions).items()}

    def evidence(self, conditions: Sequence[Condition]) -> dict[str, Any]:
        """As `factors`, but a single value is an observation, which a continuous variable needs."""
        evidence = self._literally(conditions)
        for name, factor in evidence.items():
            single = isinstance(factor, OneOf) and len(values := list(factor.values)) == 1
            evidence[name] = values[0] if single else self._on_grid(name, factor)
        return evidence

    def _on_grid(self, name: str, factor: Between | OneOf) -> Between | OneOf:
        """A model takes whole numbers and days as continuous, so each stands for all that round to it."""
        grid = self._ranges.get(name, Grid())
        if not grid.step:
            return factor
        if isinstance(factor, Between):
            ends = grid.rounding_to(factor.low, factor.high)
        else:
            points = [point for point in factor.values if grid.rounding_to(point, point)]
            if any(b - a > grid.step for a, b in pairwise(points)):
                raise QueryError(f"list neighbouring values of {name!r}, or fit it with --categorical")
            ends = grid.rounding_to(points[0], points[-1]) if points else None
        if ends is None:
            raise QueryError(f"no value of {name!r} satisfies what is said of it")
        return Between(*ends)

    def _literally(self, conditions: Sequence[Condition]) -> dict[str, Any]:
        grouped: dict[Variable, list[Condition]] = {}
        pending = deque(conditions)
        while pending:
            condition = self._variable_first(pending.popleft())
            variable = self.variable(condition.left)
            if condition.relation == "in[]" and not variable.categories and len(condition.right) == 2:
                ends = zip((">=", "<="), condition.right, strict=True)
                pending.extend(Condition(condition.left, relation, (end,)) for relation, end in ends)
            else:
                grouped.setdefault(variable, []).append(condition)
                self._check_range(variable, condition.right)
        return {v.name: (_categories if v.categories else _numbers)(v, group) for v, group in grouped.items()}

    def _check_range(self, variable: Variable, words: Sequence[str]) -> None:
        """A value in other units than the table's, such as 30 for 30%, would pass unnoticed."""
        grid = self._ranges.get(variable.name)
        for word in words:
            if grid and not grid.least <= _scalar(variable, word) <= grid.most:
                seen = range_text(variable.kind, grid)
                warnings.warn(
                    f"{word} is outside the training range of {variable.name!r}, {seen}", stacklevel=1
                )

    def _variable_first(self, condition: Condition) -> Condition:
        if condition.relation in _MIRRORED and not self._names.find(condition.left):
            (right,) = condition.right
            if self._names.find(right) or (number(condition.left) is not None and number(right) is None):
                return Condition(right, _MIRRORED[condition.relation], (condition.left,))
        return condition


def _scalar(variable: Variable, text: str) -> float:
    if variable.kind == "date":
        try:
            if number(text) is None and math.isfinite(seconds := date_seconds(text)):
                return seconds
        except (ValueError, OverflowError):
            pass
        raise QueryError(f"{variable.name!r} is a date, such as 2024-01-31, not {text!r}")
    value = number(text)
    if value is None or not math.isfinite(value):
        raise QueryError(f"{variable.name!r} is a number, not {text!r}")
    return value


def _code(variable: Variable, text: str) -> int:
    code = find_value(text, variable.categories)
    if code is None:
        raise QueryError(
            f"{text!r} is not a value of {variable.name!r}, which has {listed(variable.categories)}"
        )
    return code


def _allowed(variable: Variable, condition: Condition) -> set[int]:
    """The positions of the categories that satisfy one condition."""
    categories, relation = variable.categories, condition.relation
    if relation in _COMPARISONS:
        if not all(isinstance(category, Real) for category in categories):
            raise QueryError(f"the values of {variable.name!r} have no order; use = or in {{a, b}}")
        limit = _scalar(variable, condition.right[0])
        return {code for code, category in enumerate(categories) if _COMPARISONS[relation](category, limit)}
    if relation in ("is", "is not"):
        for pair in _YES_NO:
            yes, no = (find_value(word, categories) for word in pair)
            if len(categories) == 2 and yes is not None and no is not None:
                return {yes if relation == "is" else no}
        raise QueryError(f"say which value {variable.name!r} has: {listed(categories)}")
    codes = {_code(variable, text) for text in condition.right}
    return set(range(len(categories))) - codes if relation in ("!=", "not in") else codes


def _categories(variable: Variable, conditions: list[Condition]) -> OneOf:
    codes = set.intersection(*(_allowed(variable, condition) for condition in conditions))
    if not codes:
        raise QueryError(f"no value of {variable.name!r} satisfies what is said of it")
    return OneOf([variable.categories[code] for code in sorted(codes)])


def _numbers(variable: Variable, conditions: list[Condition]) -> Between | OneOf:
    low, high = -math.inf, math.inf
    lists = []
    for condition in conditions:
        relation, values = condition.relation, [_scalar(variable, text) for text in condition.right]
        # The next number along makes an end strict, which matters for counts.
        if relation in (">", ">="):
            low = max(low, values[0] if relation == ">=" else math.nextafter(values[0], math.inf))
        elif relation in ("<", "<="):
            high = min(high, values[0] if relation == "<=" else math.nextafter(values[0], -math.inf))
        elif relation in ("=", "in", "in[]"):
            lists.append(set(values))
        else:
            name = variable.name
            raise QueryError(
                f"{name!r} is not categorical: give it a value or a range, such as 1 < {name} < 2"
            )
    points = [point for point in sorted(set.intersection(*lists)) if low <= point <= high] if lists else None
    if low > high or points == []:
        raise QueryError(f"no value of {variable.name!r} satisfies what is said of it")
    return Between(low, high) if points is None else OneOf(points)
