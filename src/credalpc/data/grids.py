"""The values that a column of numbers can take, which a continuous density does not know."""

from typing import NamedTuple, Self

import numpy as np

from credalpc.arrays import Floats
from credalpc.data.variables import Variable

_DAY = 86_400.0


class Grids(NamedTuple):
    """For each encoded column, the step between its values (0 for none) and the range that they keep to."""

    step: Floats
    low: Floats
    high: Floats

    @classmethod
    def of(cls, values: Floats, variables: tuple[Variable, ...]) -> Self:
        """Find the constants, the whole numbers and whole days, and the counts, which are never negative."""
        step, low, high = np.tile([[0.0], [-np.inf], [np.inf]], len(variables))
        for column, variable in enumerate(variables):
            # An image keeps even a pixel that was never observed.
            if variable.categories or not len(seen := values[~np.isnan(values[:, column]), column]):
                continue
            unit = _DAY if variable.kind == "date" else 1.0
            if not (seen % unit).any():
                step[column] = unit
                low[column] = 0.0 if variable.kind == "number" and seen.min() >= 0 else -np.inf
            if seen.min() == seen.max():
                low[column] = high[column] = seen[0]
        return cls(step, low, high)

    @classmethod
    def restore(cls, arrays: Floats, variables: tuple[Variable, ...]) -> Self:
        """From the three arrays stacked, as a file holds them."""
        if arrays.shape == (3, len(variables)) and arrays.dtype == np.float64:
            step, low, high = arrays
            numbers = np.array([not variable.categories for variable in variables])
            constant, open_ended = (
                np.isfinite(low) & (low == high),
                np.isin(low, (0, -np.inf)) & (high == np.inf),
            )
            untouched = (step == 0) & (low == -np.inf) & open_ended
            if np.where(numbers, np.isin(step, (0, 1, _DAY)) & (constant | open_ended), untouched).all():
                return cls(step, low, high)
        raise ValueError("the steps and ranges of the columns are malformed")

    def snap(self, values: Floats) -> Floats:
        """The nearest values that the columns can take."""
        unit = np.maximum(self.step, 1)
        # Adding zero turns -0.0 into 0.0.
        rounded = np.where(self.step > 0, np.rint(values / unit) * unit + 0.0, values)
        return np.asarray(np.clip(rounded, self.low, self.high))
