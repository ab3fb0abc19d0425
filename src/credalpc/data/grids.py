"""The values that a column of numbers took in training, which a continuous density does not know."""

import math
from typing import NamedTuple, Self

import numpy as np

from credalpc.arrays import Floats
from credalpc.data.variables import Variable

_DAY = 86_400.0
# So many rows rule out most columns that are not whole.
_GLANCE = 64


def _units(variables: tuple[Variable, ...]) -> Floats:
    """The step that each column has if it is whole, and 0 for a category."""
    return np.array([{"number": 1.0, "date": _DAY, "category": 0.0}[variable.kind] for variable in variables])


class Grid(NamedTuple):
    """The step between a column's values, 0 for none, and the least and the most of them."""

    step: float = 0.0
    least: float = -math.inf
    most: float = math.inf

    @property
    def floor(self) -> float:
        """Whole numbers that never fell below 0 are counts."""
        return 0.0 if self.step == 1 and self.least >= 0 else -math.inf

    def rounding_to(self, low: float, high: float) -> tuple[float, float] | None:
        """The interval that `Grids.snap` rounds to the values from ``low`` to ``high``, if there are any.

        The grid must have a step.
        """
        first, last = np.rint([max(low, self.floor) / self.step, high / self.step]) * self.step
        first, last = first + self.step * (first < low), last - self.step * (last > high)
        if first > last:
            return None
        return -math.inf if first == self.floor else float(first - self.step / 2), float(last + self.step / 2)


class Grids(NamedTuple):
    """A `Grid` for each encoded column, as arrays. A category's says nothing."""

    step: Floats
    least: Floats
    most: Floats

    @classmethod
    def of(cls, values: Floats, variables: tuple[Variable, ...]) -> Self:
        """Find the ranges, the whole numbers and the whole days."""
        least, most = np.fmin.reduce(values), np.fmax.reduce(values)
        # An image keeps even a pixel that was never observed.
        step = _units(variables) * (least <= most)
        known = step > 0
        for column in np.flatnonzero(known).tolist():
            if any((cells % step[column] > 0).any() for cells in np.split(values[:, column], [_GLANCE])):
                step[column] = 0.0
        return cls(step, np.where(known, least, -np.inf), np.where(known, most, np.inf))

    @classmethod
    def restore(cls, arrays: Floats, variables: tuple[Variable, ...]) -> Self:
        """From the three arrays stacked, as a file holds them."""
        if arrays.shape == (3, len(variables)) and arrays.dtype == np.float64:
            step, least, most = arrays
            units = _units(variables)
            known = np.isfinite(arrays).all(axis=0) & (least <= most) & ((step == 0) | (step == units))
            known &= units > 0
            if (known | np.equal(arrays.T, Grid()).all(axis=1)).all():
                return cls(step, least, most)
        raise ValueError("the steps and ranges of the columns are malformed")

    def each(self) -> list[Grid]:
        return [Grid(*own) for own in np.array(self).T.tolist()]

    def snap(self, values: Floats) -> Floats:
        """The nearest values that the columns can take."""
        unit, constant = np.maximum(self.step, 1), self.least == self.most
        # Adding zero turns -0.0 into 0.0.
        rounded = np.where(self.step > 0, np.rint(values / unit) * unit + 0.0, values)
        low = np.where(constant, self.least, [grid.floor for grid in self.each()])
        return np.asarray(np.clip(rounded, low, np.where(constant, self.most, np.inf)))
