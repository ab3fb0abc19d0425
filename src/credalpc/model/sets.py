"""Local sets: where the weights of one imprecise node may lie."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from credalpc.arrays import Floats
from credalpc.engine.frame import FOREIGN, GREEDY, VERTICES
from credalpc.errors import CircuitError
from credalpc.model.polytope import vertices_of

# How far from 1 a vector of weights may sum.
TOLERANCE = 1e-6
ROUNDING = 1e-14


class LocalSet:
    """A closed convex set of weight vectors. A subclass needs only `minimize`.

    With ``leaves=True``, an attribute ``epsilon`` says by how many standard deviations a Gaussian's mean
    may move.
    """

    # Whether the set is built around a node's weights, and so always holds them.
    centred: ClassVar[bool] = False

    def minimize(self, values: Floats, weights: Floats) -> Floats:
        """For each row, the member of the set whose dot product with the values is least.

        Parameters
        ----------
        values : (n, k) array
            Of any sign and scale.
        weights : (n, k) array
            The precise weights of the node that each row belongs to.

        Returns
        -------
        (n, k) array
            Rows of non-negative weights that sum to 1.
        """
        raise CircuitError(f"{type(self).__name__} must define minimize(values, weights)")

    def size(self) -> int | None:
        """The number of weights, if the set fixes it."""
        return None

    def check(self, size: int) -> None:
        """Raise a ValueError if the set is empty or malformed for this many weights."""
        if self.size() not in (None, size):
            raise CircuitError(
                f"{type(self).__name__} is stated for {self.size()} weights, but there are {size}"
            )

    def minimizers(self, values: Floats, weights: Floats) -> Floats:
        """`minimize`, with its answer checked."""
        vectors = np.asarray(self.minimize(values, np.broadcast_to(weights, values.shape)), dtype=np.float64)
        if vectors.shape != values.shape or not are_weights(vectors, slack=1e-12).all():
            raise CircuitError(
                f"{type(self).__name__}.minimize must return an array of shape {values.shape} whose rows are "
                "non-negative and sum to 1"
            )
        return to_unit_sum(np.maximum(vectors, 0.0))

    def member(self, size: int | None, weights: Floats | None = None) -> Floats:
        """A vector well inside the set."""
        size = size or self.size()
        if weights is None and (self.centred or size is None):
            raise CircuitError(
                f"{type(self).__name__} lies around weights: give those, and it as imprecision="
            )
        assert size is not None
        self.check(size)
        directions = np.vstack([np.eye(size), -np.eye(size)])
        around = np.full(size, 1 / size) if weights is None else weights
        return np.asarray(self.minimizers(directions, around).mean(axis=0))

    def vertices(self, weights: Floats) -> Floats | None:
        """The extreme points for a node with these weights, or None if they are too many to list."""
        return vertices_of(lambda values: self.minimizers(values, weights), len(weights))

    def encode(self, weights: Floats) -> tuple[int, Floats]:
        """The kind and the data by which kernels know the set of a node with these weights."""
        return FOREIGN, np.empty(0)


def are_weights(rows: Floats, slack: float = 0.0) -> Any:
    """Which rows are non-negative and sum to 1."""
    with np.errstate(invalid="ignore", over="ignore"):
        return (rows >= -slack).all(axis=-1) & (abs(rows.sum(axis=-1) - 1) <= TOLERANCE)


def to_unit_sum(rows: Floats) -> Floats:
    """Rounded weights made to sum to 1. Those that already do keep every bit."""
    totals = rows.sum(axis=-1, keepdims=True)
    return np.where(abs(totals - 1) > ROUNDING, rows / totals, rows)


def check_level(value: Any, what: str = "epsilon", most: float = 1.0) -> float:
    """A level of imprecision as a float."""
    if not isinstance(value, Real) or not 0 <= float(value) <= most:
        limit = "of at least 0" if most > 1 else "from 0 to 1"
        raise CircuitError(f"{what} must be a number {limit}, not {value!r}")
    return float(value)


def _corners(values: Floats) -> Floats:
    return np.asarray(np.arange(values.shape[1]) == values.argmin(axis=1)[:, np.newaxis], dtype=np.float64)


def _poured(values: Floats, spare: float, rooms: Floats) -> Floats:
    """Pour the spare mass into the rooms of the smallest values first."""
    order = values.argsort(axis=1, kind="stable")
    rooms = np.take_along_axis(np.broadcast_to(rooms, values.shape), order, axis=1)
    poured = np.empty(values.shape)
    np.put_along_axis(poured, order, np.clip(spare - (rooms.cumsum(axis=1) - rooms), 0, rooms), axis=1)
    return poured


@dataclass(frozen=True, eq=False)
class Contamination(LocalSet):
    """``(1 - epsilon) * weights + epsilon * anything``.

    ``epsilon`` is one number; or one for each of `Circuit.sums`, in order; or a dict from the names of nodes
    to numbers, which leaves other nodes precise.
    """

    epsilon: Any
    centred = True

    def __post_init__(self) -> None:
        epsilon = self.epsilon
        if isinstance(epsilon, Mapping):
            epsilon = {name: check_level(value, f"epsilon for {name!r}") for name, value in epsilon.items()}
        else:
            epsilon = [check_level(value) for value in epsilon] if np.ndim(epsilon) else check_level(epsilon)
        object.__setattr__(self, "epsilon", epsilon)

    def minimize(self, values: Floats, weights: Floats) -> Floats:
        return np.asarray((1 - self.epsilon) * weights + self.epsilon * _corners(values))


@dataclass(frozen=True, eq=False)
class ImpreciseDirichlet(LocalSet):
    """Contamination by ``s / (s + N)`` at a node that saw N training rows."""

    s: float = 1.0
    centred = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "s", check_level(self.s, "s", most=1e300))

    def minimize(self, values: Floats, weights: Floats) -> Floats:
        raise CircuitError("ImpreciseDirichlet depends on a node's count N: it is Contamination(s / (s + N))")


@dataclass(frozen=True, eq=False)
class TotalVariation(LocalSet):
    """All weights that are reached by moving a mass of at most ``delta``."""

    delta: float
    centred = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", check_level(self.delta, "delta"))

    @property
    def epsilon(self) -> float:
        """``delta``, under the name that other sets give their size."""
        return self.delta

    def minimize(self, values: Floats, weights: Floats) -> Floats:
        return _poured(values, 1.0, weights + self.delta * _corners(values))

    def encode(self, weights: Floats) -> tuple[int, Floats]:
        return GREEDY, np.concatenate([[weights.sum(), self.delta], np.zeros(len(weights)), weights])


@dataclass(frozen=True, eq=False)
class _Listed(LocalSet):
    """A set given by arrays."""

    def __post_init__(self) -> None:
        for field in fields(self):
            given = getattr(self, field.name)
            try:
                object.__setattr__(self, field.name, np.array(given, dtype=np.float64))
            except (TypeError, ValueError) as error:
                what = f"{type(self).__name__}: {field.name}"
                raise CircuitError(f"{what} must be an array of numbers, not {given!r}") from error
            getattr(self, field.name).flags.writeable = False


@dataclass(frozen=True, eq=False)
class Intervals(_Listed):
    """Each weight between its own ``lower`` and ``upper`` end."""

    lower: Any
    upper: Any

    def size(self) -> int:
        return int(self.lower.size)

    def check(self, size: int) -> None:
        super().check(size)
        lower, upper = self.lower, self.upper
        if (
            lower.ndim != 1
            or lower.shape != upper.shape
            or not np.all((lower >= 0) & (lower <= upper) & (upper <= 1))
        ):
            raise CircuitError(
                f"Intervals needs 0 <= lower <= upper <= 1 for each weight, not {lower}, {upper}"
            )
        if lower.sum() > 1 + 1e-9 or upper.sum() < 1 - 1e-9:
            raise CircuitError(f"Intervals is empty: no weights between {lower} and {upper} sum to 1")

    def minimize(self, values: Floats, weights: Floats) -> Floats:
        return np.asarray(self.lower + _poured(values, 1 - self.lower.sum(), self.upper - self.lower))

    def encode(self, weights: Floats) -> tuple[int, Floats]:
        return GREEDY, np.concatenate([[1 - self.lower.sum(), 0.0], self.lower, self.upper - self.lower])


def encode_vertices(points: ArrayLike) -> tuple[int, Floats]:
    rows = np.atleast_2d(np.asarray(points, dtype=np.float64))
    return VERTICES, np.concatenate([[len(rows)], rows.ravel()])


@dataclass(frozen=True, eq=False)
class Vertices(_Listed):
    """The convex hull of some weight vectors, one per row of ``points``."""

    points: Any

    def size(self) -> int:
        return int(np.atleast_2d(self.points).shape[-1])

    def check(self, size: int) -> None:
        if self.points.ndim != 2 or self.points.size == 0 or not are_weights(self.points).all():
            raise CircuitError(
                f"Vertices needs rows of non-negative weights that sum to 1, not {self.points}"
            )
        super().check(size)

    def minimize(self, values: Floats, weights: Floats) -> Floats:
        return np.asarray(self.points[(values @ self.points.T).argmin(axis=1)])

    def vertices(self, weights: Floats) -> Floats:
        return to_unit_sum(self.points)

    def encode(self, weights: Floats) -> tuple[int, Floats]:
        return encode_vertices(self.vertices(weights))


@dataclass(frozen=True, eq=False)
class Constraints(_Listed):
    """The weights that satisfy ``A @ weights <= b``."""

    A: Any
    b: Any

    def size(self) -> int:
        return int(np.atleast_2d(self.A).shape[-1])

    def check(self, size: int) -> None:
        if (
            self.A.ndim != 2
            or self.b.shape != self.A.shape[:1]
            or not np.isfinite([*self.A.flat, *self.b]).all()
        ):
            raise CircuitError(
                "Constraints needs a finite matrix A, and a finite b with one entry per row of A"
            )
        super().check(size)
        self._solve(np.zeros((1, size)))

    def _solve(self, values: Floats) -> Floats:
        from scipy.optimize import linprog

        tolerances = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
        vectors = np.empty(values.shape)
        for row, vector in zip(values, vectors, strict=True):
            costs, limits = row.copy(), np.tile([0.0, np.inf], (len(row), 1))
            while True:
                costs /= abs(costs).max() or 1.0
                result = linprog(
                    costs, self.A, self.b, np.ones((1, len(costs))), [1.0], limits, options=tolerances
                )
                if not result.success:
                    raise CircuitError(
                        "Constraints is empty: no weights that sum to 1 satisfy A @ weights <= b"
                    )
                vector[:] = np.where(result.x > 1e-14, result.x, 0.0)
                # If the large costs were all avoided, the solver could not see the rest: solve again without them.
                large = abs(costs) > 1e-3
                if vector[large].any() or not row[~large & (limits[:, 1] > 0)].any():
                    break
                limits[large, 1] = 0.0
                costs = np.where(limits[:, 1] > 0, row, 0.0)
        return vectors

    @cached_property
    def _hull(self) -> Vertices | None:
        points = vertices_of(self._solve, self.size())
        return None if points is None else Vertices(points)

    def minimize(self, values: Floats, weights: Floats) -> Floats:
        return self._solve(values) if self._hull is None else self._hull.minimize(values, weights)

    def vertices(self, weights: Floats) -> Floats | None:
        return None if self._hull is None else self._hull.vertices(weights)

    def encode(self, weights: Floats) -> tuple[int, Floats]:
        return super().encode(weights) if self._hull is None else self._hull.encode(weights)


_BUILT_IN: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Contamination, ImpreciseDirichlet, TotalVariation, Intervals, Vertices, Constraints)
}


def is_built_in(local_set: LocalSet) -> bool:
    """Whether the set is one of ours, not a subclass that may minimise otherwise."""
    return _BUILT_IN.get(type(local_set).__name__) is type(local_set)


def set_to_json(local_set: Any) -> dict[str, Any]:
    """A built-in set as plain values."""
    values = {field.name: getattr(local_set, field.name) for field in fields(local_set)}
    plain = {
        name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in values.items()
    }
    return {"type": type(local_set).__name__, **plain}


def set_from_json(values: Any) -> LocalSet:
    """The inverse of `set_to_json`."""
    try:
        arguments = dict(values)
        local_set: LocalSet = _BUILT_IN[arguments.pop("type")](**arguments)
    except (KeyError, TypeError, ValueError) as error:
        raise CircuitError(f"not a local set: {values!r}") from error
    return local_set
