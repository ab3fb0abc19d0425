"""The Poisson distribution. Its imprecise form is contaminated by any distribution of counts."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable
from credalpc.engine.frame import Frame, Step
from credalpc.engine.kernel import Kernel
from credalpc.engine.leaves import add_log, cells, constants, contaminated_log, is_code
from credalpc.engine.simd import LANES, fma, load, splat, store, where
from credalpc.errors import IntractableError
from credalpc.model.factors import Term
from credalpc.model.leaves.base import Leaf, LeafBounds, Terms, draw
from credalpc.model.leaves.fitting import Exponential, Scales

_MOST_COUNTS = 1_000_000


@Kernel
def _log_mass(frame: Frame, step: Step) -> None:
    for k in range(step.width):
        total = splat(0.0)
        for leaf in range(step.count):
            x, own = cells(frame, step, leaf), constants(step, leaf, k)
            known = is_code(x, 1e300)
            store(frame.scratch, where(known, x + 1.0, 1.0))
            for lane in range(LANES):
                frame.scratch[lane] = math.lgamma(frame.scratch[lane])
            value = fma(x, own[1], -own[0]) - load(frame.scratch)
            if step.unit >= 0:
                value = contaminated_log(frame, step, leaf, k, value)
            total += where(known, value, where(x == x, -math.inf, 0.0))
        add_log(frame, step, k, total)


class _Fitting(Exponential):
    """The features are 1, the count, and the logarithm of one over its factorial."""

    size = 3

    @staticmethod
    def features(cells: Floats, scales: Scales) -> list[Floats]:
        from scipy.special import gammaln

        counts = np.maximum(np.rint(cells), 0)
        return [counts, np.where(counts == cells, -gammaln(counts + 1), -math.inf)]

    def coefficients(self, table: Floats) -> list[Floats]:
        return [-table[:, 0], np.log(table[:, 0]), np.ones(len(table))]

    def moments(self, table: Floats) -> list[Floats]:
        return [table[:, 0]]

    def fitted(self, moments: Floats, share: Floats) -> Floats:
        rates = (1 - share) * moments[:, 0] + share * np.minimum(self.initial[:, 0], moments[:, 0] + 1)
        return np.asarray(np.maximum(rates, 1e-300)[:, np.newaxis])


class Poisson(Leaf):
    """A Poisson distribution over 0, 1, 2, ... An array of rates gives a unit for each."""

    kernel = _log_mass
    exponential = _Fitting

    def __init__(
        self,
        variable: str | Variable,
        rate: ArrayLike,
        count: ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__([variable], 1, count, name)
        self._set_columns(rate=rate)

    def check(self) -> None:
        self._require_table(1)
        self._require((self.parameters > 0) & (self.parameters < 1e15), "a positive, finite rate")

    def constants(self) -> Floats:
        return np.column_stack([self.parameters, np.log(self.parameters)])

    def _log_masses(self, counts: Floats, units: Ints | slice) -> Floats:
        from scipy.special import gammaln

        rates = self.table[units]
        return np.asarray(counts * np.log(rates) - rates - gammaln(counts + 1))

    def _counts(self, term: Term) -> Floats:
        """Every count that matters: well past the rates and past wherever the term starts or peaks."""
        marks = [self.parameters, term.low, *(term.points or ()), 0 if term.centre is None else term.centre]
        furthest = max(float(np.nan_to_num(mark, neginf=0).max()) for mark in marks) + term.power
        count = furthest + 12 * math.sqrt(furthest) + 60
        if count > _MOST_COUNTS:
            raise IntractableError(f"{self!r} cannot sum over counts beyond {_MOST_COUNTS:,}")
        return np.arange(math.ceil(count), dtype=np.float64)

    def _weighted(self, term: Term, units: Ints | slice) -> tuple[Floats, ...]:
        """The counts, the term at each for each row as a value and a log-scale, and each unit's log-masses."""
        counts = self._counts(term)
        parts = np.broadcast_arrays(np.atleast_2d(replace(term, centre=None)(counts)), term.log_noise(counts))
        return counts, *parts, self._log_masses(counts, units)

    def expectation(self, rows: Floats, terms: Terms, epsilon: Floats) -> LeafBounds:
        from scipy.special import logsumexp

        term = terms[0]
        _, values, noise, logs = self._weighted(term, slice(None))
        parts = [
            logsumexp(logs + more, b=row, axis=1, return_sign=True)
            for row, more in zip(values, noise, strict=True)
        ]
        values = values * np.exp(noise)
        log_scale, sign = (np.array(part) for part in zip(*parts, strict=True))
        if not epsilon.any():
            return LeafBounds(sign, sign, log_scale)
        if not term.is_event:
            raise IntractableError(f"{self!r} is imprecise over all counts, so it bounds only events")
        # Counts beyond those listed lie outside any term that has an end, a point or a peak.
        beyond = np.isinf(term.high) & (term.points is None) & (term.centre is None or np.isnan(term.centre))
        least = np.minimum(values.min(axis=1, keepdims=True), beyond)
        with np.errstate(divide="ignore"):
            kept = np.log1p(-epsilon) + log_scale
            lower, upper = (
                np.logaddexp(kept, np.log(epsilon * end))
                for end in (least, values.max(axis=1, keepdims=True))
            )
        return LeafBounds(1.0, 1.0, lower, upper)

    def sample(self, units: Ints, rows: Floats, terms: Terms, rng: np.random.Generator) -> Floats:
        if not terms:
            return rng.poisson(self.table[units]).astype(np.float64)
        counts, values, noise, logs = self._weighted(terms[0], units)
        with np.errstate(divide="ignore"):
            logs = logs + noise + np.log(values)
        return counts[draw(np.exp(logs - logs.max(axis=1, keepdims=True)), rng), np.newaxis]

    def mode(self, units: Ints, rows: Floats) -> tuple[Floats, Floats]:
        best = np.floor(self.table[units])
        return best, self._log_masses(best, units)[:, 0]
