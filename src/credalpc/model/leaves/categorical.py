"""Leaves over a finite list of values. A query treats them as sums over the categories."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable
from credalpc.engine.frame import SLOT, Frame, Step, write
from credalpc.engine.kernel import Kernel
from credalpc.engine.leaves import add_log, cells, constant_count, constants, contaminated_log, is_code
from credalpc.engine.simd import LANES, gather, load, splat, store, where
from credalpc.engine.wide import normalized
from credalpc.errors import CircuitError
from credalpc.model.leaves.base import Leaf, Terms, as_variable, draw
from credalpc.model.nodes import stated_set, weight_rows
from credalpc.model.sets import LocalSet, are_weights

# Up to this many categories, comparing with each is faster than looking one up in every lane.
_FEW = 8


@Kernel
def _log_mass(frame: Frame, step: Step) -> None:
    for k in range(step.width):
        total = splat(0.0)
        for leaf in range(step.count):
            x, logs, count = cells(frame, step, leaf), constants(step, leaf, k), constant_count(step, leaf)
            value = splat(-math.inf)
            if count <= _FEW:
                for code in range(count):
                    value = where(x == code, logs[code], value)
            else:
                known = is_code(x, count)
                value = where(known, gather(logs, where(known, x, 0.0)), value)
            if step.unit >= 0:
                value = where(is_code(x, count), contaminated_log(frame, step, leaf, k, value), -math.inf)
            total += where(x == x, value, 0.0)
        add_log(frame, step, k, total)


@Kernel
def look_up(frame: Frame, step: Step) -> None:
    """One wide, precise leaf on the variable ``option``, from its `lookup_table`.

    A row of that table is a few cache lines, where looking up unit by unit would touch one for each.
    """
    x, out = load(frame.tile + step.option * LANES), frame.slots + step.out * SLOT
    store(frame.scratch, where(is_code(x, step.count), x, where(x == x, step.count, step.count + 1)))
    for lane in range(LANES):
        row = step.reals + int(frame.scratch[lane]) * step.width
        for k in range(step.width):
            out[k * SLOT + lane] = row[k]
    for k in range(step.width):
        write(frame, step.out + k, normalized(load(out + k * SLOT), splat(0.0)))


def lookup_table(masses: Floats) -> Floats:
    """From a row per unit to a row per category, then one for an unknown category and one for a missing cell."""
    table = np.zeros((masses.shape[1] + 2, len(masses)))
    table[:-2], table[-1] = masses.T, 1.0
    return table


def _with_categories(variable: str | Variable, categories: Iterable[Any]) -> Variable:
    if not isinstance(categories, Iterable):
        raise CircuitError(f"the categories of {variable!r} must be a list of values, not {categories!r}")
    values = tuple(value.item() if isinstance(value, np.generic) else value for value in categories)
    return Variable(as_variable(variable).name, "category", values)


class Categorical(Leaf):
    """A probability for each category of a variable.

    Parameters
    ----------
    variable : str
    probabilities : (k,) or (width, k) array, or LocalSet
    categories : k distinct values, optional
        By default ``0`` to ``k - 1``.
    count, name, imprecision
        As for `Sum`.
    """

    kernel = _log_mass

    def __init__(
        self,
        variable: str | Variable,
        probabilities: ArrayLike | LocalSet,
        categories: Sequence[Any] | None = None,
        count: ArrayLike | None = None,
        name: str | None = None,
        imprecision: LocalSet | None = None,
    ) -> None:
        super().__init__(
            [variable if categories is None else _with_categories(variable, categories)], 1, count, name
        )
        rows = weight_rows(probabilities, len(self.variables[0].categories) or None, self)
        if not self.variables[0].categories:
            self.variables = (_with_categories(variable, range(rows.shape[1])),)
        self.width, self.parameters = len(rows), rows.ravel()
        self.imprecision = stated_set(probabilities, imprecision, self)

    def check(self) -> None:
        self._require_table(len(self.variables[0].categories), ("category",))
        self._require(are_weights(self.table), "probabilities that are non-negative and sum to 1")

    def constants(self) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(self.table)

    def sample(self, units: Ints, rows: Floats, terms: Terms, rng: np.random.Generator) -> Floats:
        weights = self.table[units] * np.asarray(terms[0].weights) if terms else self.table[units]
        return draw(weights, rng)[:, np.newaxis].astype(np.float64)

    def mode(self, units: Ints, rows: Floats) -> tuple[Floats, Floats]:
        best = self.table.argmax(axis=1)[units]
        return best[:, np.newaxis].astype(np.float64), np.log(self.table[units, best])

    def guesses(self, rows: Floats, flows: Floats) -> list[Floats]:
        return [flows @ self.table]


class Indicator(Categorical):
    """The variable has this value for certain, even where other leaves are imprecise.

    A list of values gives a unit for each. Without ``categories``, the variable has those that its other
    leaves state, or else the values of all its indicators.
    """

    imprecise_with = "never"

    def __init__(
        self,
        variable: str | Variable,
        value: Any,
        categories: Sequence[Any] | None = None,
        name: str | None = None,
    ) -> None:
        self.values = list(value) if isinstance(value, (list, range, np.ndarray)) else [value]
        variable = variable if categories is None else _with_categories(variable, categories)
        Leaf.__init__(self, [variable], len(self.values), name=name)

    def one_hot(self, variable: Variable) -> Floats:
        """The parameters, once the variable's categories are settled."""
        if self.parameters.size:
            return self.parameters
        rows = np.zeros((self.width, len(variable.categories)))
        for row, value in zip(rows, self.values, strict=True):
            if value not in variable.categories:
                raise CircuitError(
                    f"{self!r}: {value!r} is not among the categories {variable.categories[:10]}"
                )
            row[variable.categories.index(value)] = 1.0
        return rows.ravel()

    @staticmethod
    def implied(name: str, indicators: list["Indicator"]) -> Variable:
        """A variable that only these indicators speak of."""
        values = _with_categories(name, (value for leaf in indicators for value in leaf.values)).categories
        distinct = list(dict.fromkeys(values))
        return _with_categories(name, sorted(distinct) if len(set(map(type, distinct))) == 1 else distinct)

    def check(self) -> None:
        super().check()
        self._require(np.count_nonzero(self.table, axis=1) == 1, "one certain category")
