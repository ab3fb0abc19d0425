"""A density that is flat within each of some bins, and zero outside them."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable
from credalpc.engine.frame import Frame, Step
from credalpc.engine.kernel import Kernel
from credalpc.engine.leaves import add_log, cells, constant_count, constants
from credalpc.engine.simd import splat, where
from credalpc.errors import CircuitError
from credalpc.model.factors import Term
from credalpc.model.leaves.base import Leaf, LeafBounds, Terms, draw
from credalpc.model.leaves.integrating import unit_integral
from credalpc.model.leaves.normal import normal_expectation, normal_sample
from credalpc.model.nodes import numbers

# Files often give densities to four decimals.
_MASS_TOLERANCE = 1e-2


@Kernel
def _log_density(frame: Frame, step: Step) -> None:
    for k in range(step.width):
        total = splat(0.0)
        for leaf in range(step.count):
            x, own, bins = cells(frame, step, leaf), constants(step, leaf, k), constant_count(step, leaf) // 2
            value = splat(-math.inf)
            for index in range(bins):
                value = where(x >= own[index], own[bins + 1 + index], value)
            total += where(x == x, where(x < own[bins], value, -math.inf), 0.0)
        add_log(frame, step, k, total)


def bin_integrals(starts: Floats, stops: Floats, term: Term) -> tuple[Floats, Floats]:
    """The integral of a term over each of some bins, along a last axis, as values and their log-scales.

    The term's own arrays must broadcast against the bins.
    """
    low = np.maximum(starts, term.low)
    high = np.maximum(low, np.minimum(stops, term.high))
    if term.points is not None:
        return np.zeros(low.shape), np.zeros(low.shape)
    if term.is_event:
        values = high - low
    else:

        def integrand(position: Any) -> Floats:
            return np.asarray(term.integrand(np.minimum(low + position * (high - low), stops)) * (high - low))

        values = unit_integral(integrand, high.ndim, term.power // 2 + 1 if term.function is None else None)
    if term.centre is None:
        return values, np.zeros(values.shape)
    inside = Term(power=term.power, low=low, high=high, function=term.function)
    noisy, log_scale = normal_expectation(np.nan_to_num(term.centre), term.spread, inside)
    return np.where(np.isnan(term.centre), values, noisy), np.where(np.isnan(term.centre), 0.0, log_scale)


class Histogram(Leaf):
    """The density ``densities[i]`` from ``breaks[i]`` up to, and without, ``breaks[i + 1]``. Always precise."""

    kernel = _log_density
    imprecise_with = "never"

    def __init__(
        self, variable: str | Variable, breaks: ArrayLike, densities: ArrayLike, name: str | None = None
    ) -> None:
        super().__init__([variable], name=name)
        edges, heights = (
            numbers(breaks, f"the breaks of {self!r}"),
            numbers(densities, f"the densities of {self!r}"),
        )
        if edges.ndim != 1 or heights.shape != (len(edges) - 1,):
            raise CircuitError(f"{self!r} needs one break more than it has densities")
        self.parameters = np.concatenate([edges, heights])

    @property
    def breaks(self) -> Floats:
        """The edges of the bins, with a row per unit."""
        return self.table[:, : self.table.shape[1] // 2 + 1]

    @property
    def densities(self) -> Floats:
        """The density within each bin, with a row per unit."""
        return self.table[:, self.table.shape[1] // 2 + 1 :]

    @property
    def _mass(self) -> Floats:
        """What rounded densities integrate to, and are divided by."""
        return np.asarray((np.diff(self.breaks) * self.densities).sum(axis=1))

    def check(self) -> None:
        self._require_table(max(3, self.parameters.size // self.width // 2 * 2 + 1))
        self._require(np.isfinite(self.table).all(axis=1), "finite breaks and densities")
        with np.errstate(over="ignore", invalid="ignore"):
            lengths, mass = np.diff(self.breaks), self._mass
        self._require(
            ((lengths > 0) & (self.densities >= 0)).all(axis=1), "rising breaks and no negative density"
        )
        self._require(abs(mass - 1) <= _MASS_TOLERANCE, "densities that integrate to 1")

    def constants(self) -> Floats:
        with np.errstate(divide="ignore"):
            return np.hstack([self.breaks, np.log(self.densities / self._mass[:, np.newaxis])])

    def _masses(self, term: Term, units: Ints | slice, paired: bool) -> tuple[Floats, Floats]:
        """The term's expectation within each bin, and the log-scale of those.

        The bins come first, then the term's rows, then the units, unless each row is ``paired`` with a unit.
        """
        axis = 2 if paired else 1
        breaks, densities = (np.expand_dims(part[units].T, axis) for part in (self.breaks, self.densities))
        values, log_scale = bin_integrals(breaks[:-1], breaks[1:], term)
        log_scale = np.where(densities * values == 0, -math.inf, log_scale)
        top = np.nan_to_num(log_scale.max(axis=0), neginf=0.0)
        return densities * values * np.exp(log_scale - top), top

    def expectation(self, rows: Floats, terms: Terms, epsilon: Floats) -> LeafBounds:
        masses, log_scale = self._masses(terms[0], slice(None), paired=False)
        value = masses.sum(axis=0) / self._mass
        return LeafBounds(value, value, log_scale)

    def sample(self, units: Ints, rows: Floats, terms: Terms, rng: np.random.Generator) -> Floats:
        term = terms.get(0, Term())
        bins = draw(self._masses(term, units, paired=True)[0][:, :, 0].T, rng)
        low = np.maximum(self.breaks[units, bins, np.newaxis], term.low)
        high = np.minimum(self.breaks[units, bins + 1, np.newaxis], term.high)
        flat = np.asarray(rng.uniform(low, high))
        if term.centre is None:
            return flat
        centres = np.nan_to_num(term.centre) + np.zeros(low.shape)
        noisy = normal_sample(centres, np.full(low.shape, term.spread), Term(low=low, high=high), rng)
        return np.where(np.isnan(term.centre), flat, noisy)

    def mode(self, units: Ints, rows: Floats) -> tuple[Floats, Floats]:
        bins = self.densities.argmax(axis=1)[units]
        middles = (self.breaks[units, bins] + self.breaks[units, bins + 1]) / 2
        return middles[:, np.newaxis], np.log(self.densities[units, bins])
