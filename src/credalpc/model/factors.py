"""Functions of one variable: what a query asks about, and evidence softer than an observed value."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import timedelta
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from credalpc.arrays import Floats
from credalpc.data.rows import decode_column, encode_value
from credalpc.data.variables import Variable
from credalpc.errors import DataError

_HIGHEST_MOMENT = 32


@dataclass(frozen=True)
class Moment:
    """The variable to the power ``k``."""

    k: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.k, Integral) or not 0 <= self.k <= _HIGHEST_MOMENT:
            raise DataError(f"Moment needs a whole number from 0 to {_HIGHEST_MOMENT}, not {self.k!r}")


@dataclass(frozen=True)
class Between:
    """The event ``low <= variable <= high``. An end may be None, and ``closed`` says which ends belong."""

    low: Any = None
    high: Any = None
    closed: Literal["both", "left", "right", "neither"] = "both"

    def __post_init__(self) -> None:
        if self.closed not in ("both", "left", "right", "neither"):
            raise DataError(f"closed must be 'both', 'left', 'right' or 'neither', not {self.closed!r}")


@dataclass(frozen=True)
class OneOf:
    """The event that the variable has one of these values."""

    values: Iterable[Any]

    def __post_init__(self) -> None:
        object.__setattr__(
            self,
            "values",
            (self.values,)
            if isinstance(self.values, str) or not np.iterable(self.values)
            else tuple(self.values),
        )


@dataclass(frozen=True, eq=False)
class Soft:
    """Evidence that gives each category a non-negative weight, as a list or a dict by category.

    Under ``soft=``, a list replaces the column's cells, and a square matrix has one such list for each value
    that a cell can hold.
    """

    weights: Any


@dataclass(frozen=True)
class Window:
    """Under ``soft=``: the true value lies in an interval of this total width, centred on the cell."""

    width: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", _length(self.width, "a Window's width"))

    def around(self, cells: Floats) -> "Term":
        """The term for these cells; a missing one allows every value."""
        missing = np.isnan(cells)
        half = np.maximum(self.width / 2, np.spacing(abs(cells)))
        low, high = cells - half, cells + half
        return Term(low=np.where(missing, -math.inf, low), high=np.where(missing, math.inf, high))


@dataclass(frozen=True)
class GaussianError:
    """Under ``soft=``: the cell is the true value plus Gaussian noise of this standard deviation."""

    std: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "std", _length(self.std, "a GaussianError's std"))

    def around(self, cells: Floats) -> "Term":
        """The term for these cells; a missing one allows every value."""
        return Term(centre=cells, spread=self.std)


def _length(value: Any, what: str) -> float:
    """A positive number, or a duration in seconds."""
    duration = value / np.timedelta64(1, "s") if isinstance(value, np.timedelta64) else value
    length = value.total_seconds() if isinstance(value, timedelta) else duration
    if not isinstance(length, Real) or not 0 < float(length) < math.inf:
        raise DataError(f"{what} must be a positive number or duration, not {value!r}")
    return float(length)


@dataclass(frozen=True, eq=False)
class Term:
    """Any factor, in the one form that leaves see. Call it on an array of encoded values.

    On a category it is ``weights``, of shape ``(k,)`` or, with a row of its own for each row of data,
    ``(n, k)``. On a number it is the product of ``x ** power``, the indicators of ``[low, high]`` and of
    ``points``, the Gaussian density of ``centre`` around x, and ``function(x)``. ``low``, ``high`` and
    ``centre`` may be ``(n, 1)`` arrays, and a ``centre`` of NaN counts as 1.
    """

    weights: Floats | None = None
    power: int = 0
    low: Any = -math.inf
    high: Any = math.inf
    points: frozenset[float] | None = None
    centre: Any = None
    spread: float = 1.0
    function: Callable[[Floats], Floats] | None = None

    def __call__(self, x: Floats) -> Floats:
        if self.weights is not None:
            return np.asarray(np.where(x >= 0, self.weights[..., np.maximum(x, 0).astype(np.int64)], 0.0))
        inside = (x >= self.low) & (x <= self.high)
        if self.points is not None:
            inside &= np.isin(x, list(self.points))
        return np.asarray(np.where(inside, self.integrand(x) * np.exp(self.log_noise(x)), 0.0))

    def integrand(self, x: Floats) -> Floats:
        """The power and the function alone."""
        return np.asarray(x**self.power * (1.0 if self.function is None else self.function(x)))

    def log_noise(self, x: Any, variance: Any = 0.0) -> Any:
        """The log-density of ``centre`` around x, where x itself has this much variance."""
        if self.centre is None:
            return 0.0
        total = self.spread**2 + variance
        with np.errstate(over="ignore"):
            log = -0.5 * ((self.centre - x) ** 2 / total + np.log(2 * math.pi * total))
        return np.where(np.isnan(self.centre), 0.0, log)

    def __mul__(self, other: "Term") -> "Term":
        if self.weights is not None and other.weights is not None:
            return Term(weights=self.weights * other.weights)
        assert self.centre is None or other.centre is None
        assert self.function is None or other.function is None
        points = [term.points for term in (self, other) if term.points is not None]
        return replace(
            other if self.centre is None else self,
            power=self.power + other.power,
            low=np.maximum(self.low, other.low),
            high=np.minimum(self.high, other.high),
            points=frozenset.intersection(*points) if points else None,
            function=self.function or other.function,
        )

    @property
    def is_event(self) -> bool:
        """Whether, on a number, there is neither a power nor a function."""
        return self.power == 0 and self.function is None

    def extent(self) -> tuple[float, float]:
        """Numbers below and above every value."""
        if self.weights is not None:
            return float(self.weights.min()), float(self.weights.max())
        if self.function is not None:
            return -math.inf, math.inf
        low, high = float(np.min(self.low)), float(np.max(self.high))
        with np.errstate(over="ignore"):
            values = np.array([low, high, min(max(0.0, low), high)]) ** self.power
        if math.isfinite(low) or math.isfinite(high) or self.points is not None:
            values = np.append(values, 0.0)
        return float(values.min()), float(values.max())


def _vectorized(function: Callable[[Any], Any], name: str) -> Callable[[Any], Floats]:
    each = np.vectorize(function, otypes=[np.float64])

    def checked(x: Any) -> Floats:
        values = np.asarray(each(x))
        if not np.isfinite(values).all():
            where = np.asarray(x)[~np.isfinite(values)].flat[0]
            raise DataError(f"the function of {name!r} is not finite at {where}")
        return values

    return checked


def _end(variable: Variable, value: Any, infinity: float, closed: bool) -> float:
    if value is None or (isinstance(value, Real) and math.isinf(value)):
        return infinity if value is None else float(value)
    number = encode_value(replace(variable, kind="number") if variable.categories else variable, value)
    if math.isnan(number):
        raise DataError(f"an end of Between for {variable.name!r} is missing; use None for no end")
    return number if closed else math.nextafter(number, -infinity)


def _numeric_term(variable: Variable, factor: Moment | Between) -> Term:
    if isinstance(factor, Moment):
        return Term(power=int(factor.k))
    low = _end(variable, factor.low, -math.inf, factor.closed in ("both", "left"))
    high = _end(variable, factor.high, math.inf, factor.closed in ("both", "right"))
    if math.nextafter(low, -math.inf) > math.nextafter(high, math.inf):
        raise DataError(f"Between for {variable.name!r} has its low end, {factor.low!r}, above its high end")
    return Term(low=low, high=high)


def _codes(variable: Variable, values: Iterable[Any]) -> list[float]:
    codes = [encode_value(variable, value) for value in values]
    if np.isnan(codes).any():
        raise DataError(f"a missing value cannot be asked about, as it is for {variable.name!r}")
    return codes


def category_weights(variable: Variable, values: Any, matrix: bool = False) -> Floats:
    """A finite number per category, from a list or a dict; with ``matrix``, perhaps a square of them."""
    count = len(variable.categories)
    if variable.kind != "category":
        raise DataError(f"{variable.name!r} has no categories to weigh; use Moment, Between or a function")
    if isinstance(values, dict):
        by_code = dict(zip(_codes(variable, values), values.values(), strict=True))
        values = [by_code.get(code, 0.0) for code in range(count)]
    try:
        weights = np.array(values, dtype=np.float64)
    except (TypeError, ValueError):
        weights = np.empty(0)
    if weights.shape not in [(count,), (count, count)][: 1 + matrix] or not np.isfinite(weights).all():
        raise DataError(
            f"{variable.name!r} needs a finite number for each of its {count} categories: {values!r}"
        )
    return weights


def soft_weights(variable: Variable, soft: Soft, matrix: bool = False) -> Floats:
    weights = category_weights(variable, soft.weights, matrix)
    if (weights < 0).any():
        raise DataError(f"the weights of Soft evidence on {variable.name!r} cannot be negative")
    return weights


def is_factor(value: Any) -> bool:
    """Whether a value in a query stands for a function, not for one value of the variable."""
    kinds = (Moment, Between, OneOf, Soft, Window, GaussianError, list, tuple, dict, np.ndarray)
    return isinstance(value, kinds) or callable(value)


def as_term(variable: Variable, factor: Any) -> Term:
    """Resolve a factor. A plain value is the event that the variable equals it."""
    if isinstance(factor, (Window, GaussianError)):
        raise DataError(
            f"{factor!r} lies around an observed value: pass soft={{{variable.name!r}: {factor!r}}}"
        )
    factor = factor if is_factor(factor) else OneOf([factor])
    codes = np.arange(len(variable.categories), dtype=np.float64)
    if isinstance(factor, OneOf):
        term = Term(points=frozenset(_codes(variable, factor.values)))
        return Term(weights=term(codes)) if len(codes) else term
    if isinstance(factor, (Moment, Between)):
        if not all(isinstance(category, (Real, np.bool_)) for category in variable.categories):
            raise DataError(f"{factor!r} needs numbers, but {variable.name!r} has {variable.categories[:5]}")
        term = _numeric_term(variable, factor)
        return Term(weights=term(np.array(variable.categories, dtype=np.float64))) if len(codes) else term
    if isinstance(factor, Soft):
        return Term(weights=soft_weights(variable, factor))
    if not callable(factor):
        return Term(weights=category_weights(variable, factor))
    function = _vectorized(factor, variable.name)
    if len(codes):
        return Term(weights=function(np.fromiter(variable.categories, dtype=object)))
    return Term(function=lambda x: function(decode_column(x, variable)))
