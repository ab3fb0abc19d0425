"""The normal distribution. Its imprecise form lets the mean move by epsilon standard deviations."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable
from credalpc.engine.frame import LOWER, UPPER, Frame, Step
from credalpc.engine.kernel import Kernel
from credalpc.engine.leaves import add_log, cells, constants, leaf_shares
from credalpc.engine.simd import fma, maximum, splat, where
from credalpc.model.factors import Term
from credalpc.model.leaves.base import Leaf, LeafBounds, Terms
from credalpc.model.leaves.fitting import RESOLUTION, Exponential, Scales
from credalpc.model.leaves.normal import normal_expectation, normal_sample
from credalpc.model.leaves.zooming import best_of, extreme_point

_HALF = math.sqrt(0.5)


@Kernel
def _log_density(frame: Frame, step: Step) -> None:
    for k in range(step.width):
        total = splat(0.0)
        for leaf in range(step.count):
            x, own = cells(frame, step, leaf), constants(step, leaf, k)
            z = (x - own[0]) * own[1]
            if step.unit >= 0:
                z = maximum(fma(leaf_shares(frame, step, leaf, k)[1], step.end * _HALF, abs(z)), 0.0)
            total = where(x == x, total + fma(-z, z, own[2]), total)
        add_log(frame, step, k, total)


class _Fitting(Exponential):
    """The features are 1, z and its square, in the column's standard units."""

    size = 3

    @staticmethod
    def features(cells: Floats, scales: Scales) -> list[Floats]:
        z = np.clip((cells - scales.centre) / scales.scale, -1e12, 1e12)
        return [z, z * z]

    def _standard(self, table: Floats) -> tuple[Floats, Floats]:
        return (table[:, 0] - self.scales.centre) / self.scales.scale, (table[:, 1] / self.scales.scale) ** 2

    def coefficients(self, table: Floats) -> list[Floats]:
        mean, variance = self._standard(table)
        peak = -np.log(table[:, 1]) - 0.5 * math.log(2 * math.pi)
        return [peak - 0.5 * mean * mean / variance, mean / variance, -0.5 / variance]

    def moments(self, table: Floats) -> list[Floats]:
        mean, variance = self._standard(table)
        return [mean, mean * mean + variance]

    def fitted(self, moments: Floats, share: Floats) -> Floats:
        mean, scales, initial = moments[:, 0], self.scales, self._standard(self.initial)[1]
        variance = (1 - share) * (moments[:, 1] - mean * mean) + share * np.minimum(initial, 1.0)
        # A unit that starts below the floor may stay there, or a step could lose likelihood.
        variance = np.maximum(
            variance, np.maximum(np.minimum(scales.floor, initial), RESOLUTION * mean * mean)
        )
        return np.column_stack([scales.centre + scales.scale * mean, scales.scale * np.sqrt(variance)])


class Gaussian(Leaf):
    """A normal distribution. Arrays of means or deviations give a unit for each."""

    kernel = _log_density
    exponential = _Fitting

    def __init__(
        self,
        variable: str | Variable,
        mean: ArrayLike = 0.0,
        std: ArrayLike = 1.0,
        count: ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__([variable], 1, count, name)
        self._set_columns(mean=mean, std=std)

    @property
    def mean(self) -> Floats:
        """The mean of each unit."""
        return self.table[:, 0]

    @property
    def std(self) -> Floats:
        """The standard deviation of each unit."""
        return self.table[:, 1]

    def check(self) -> None:
        self._require_table(2)
        self._require(
            np.isfinite(self.table).all(axis=1) & (self.std > 1e-300), "a finite mean and a positive std"
        )

    def constants(self) -> Floats:
        return np.column_stack([self.mean, _HALF / self.std, -np.log(self.std) - 0.5 * math.log(2 * math.pi)])

    def _extreme_mean(self, term: Term, epsilon: Floats, end: int) -> Floats:
        """The mean, within epsilon deviations, at which the term's expectation is lowest or highest."""
        first, last = self.mean - epsilon * self.std, self.mean + epsilon * self.std
        bounded = np.isfinite(term.low) | np.isfinite(term.high)
        parts = (term.power > 0) + bool(np.any(bounded)) + (term.centre is not None)

        def expectation(means: Floats) -> tuple[Floats, Floats]:
            return normal_expectation(means, self.std, term)

        if term.function is not None or parts > 1:
            return extreme_point(expectation, first, last, end)
        # A power, an interval or a noisy reading alone has one turning point.
        with np.errstate(invalid="ignore"):
            turn = np.nan_to_num((term.low + term.high) / 2 if term.centre is None else term.centre)
        return best_of(expectation, np.stack([first, last, np.clip(turn, first, last)]), end)

    def expectation(self, rows: Floats, terms: Terms, epsilon: Floats) -> LeafBounds:
        if not epsilon.any():
            value, log_scale = normal_expectation(self.mean, self.std, terms[0])
            return LeafBounds(value, value, log_scale)
        (lower, lower_scale), (upper, upper_scale) = (
            normal_expectation(self._extreme_mean(terms[0], epsilon, end), self.std, terms[0])
            for end in (LOWER, UPPER)
        )
        return LeafBounds(lower, upper, lower_scale, upper_scale)

    def attaining(self, row: Floats, terms: Terms, epsilon: Floats, ends: Ints) -> "Gaussian":
        means: Any = self.mean
        # An observed cell pulls on the mean just as a noisy reading of it does.
        term = terms[0] if terms else Term(centre=row, spread=float(self.std.min()))
        for end in (LOWER, UPPER):
            means = np.where(ends == end, self._extreme_mean(term, epsilon, end)[0], means)
        return Gaussian(self.variables[0], means, self.std)

    def sample(self, units: Ints, rows: Floats, terms: Terms, rng: np.random.Generator) -> Floats:
        return normal_sample(self.table[units, :1], self.table[units, 1:], terms.get(0), rng)

    def mode(self, units: Ints, rows: Floats) -> tuple[Floats, Floats]:
        return self.table[units, :1], self.constants()[units, 2]

    def guesses(self, rows: Floats, flows: Floats) -> list[Floats]:
        return [flows @ self.table[:, :1]]
