"""The normal distribution over several variables. Its imprecise form lets the mean move within a ball."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable
from credalpc.engine.frame import LEVEL, LOWER, ROWS, UPPER
from credalpc.engine.program import Slots, Value
from credalpc.engine.simd import LANES
from credalpc.errors import CircuitError, IntractableError
from credalpc.model.factors import Term
from credalpc.model.leaves.base import Leaf, LeafBounds, Site, Terms
from credalpc.model.leaves.fitting import RESOLUTION, Scales
from credalpc.model.leaves.multivariate import mahalanobis
from credalpc.model.leaves.multivariate.conditioning import (
    LOG_TAU,
    Reading,
    is_power,
    product_expectation,
    times,
)
from credalpc.model.leaves.multivariate.gaps import fill_gaps, fill_means
from credalpc.model.leaves.multivariate.mahalanobis import FARTHEST, LEAST_PIVOT
from credalpc.model.leaves.multivariate.rectangles import log_rectangle
from credalpc.model.leaves.normal import normal_sample
from credalpc.model.nodes import numbers

# The most matrix entries that array code works on at once, and the most moments behind one product of powers.
_ENTRIES, _MOST_MOMENTS = 1 << 21, 20_000


class _Given(NamedTuple):
    """Some rows, each under some units, in standard units."""

    part: slice
    mean: Floats
    std: Floats
    reading: Reading
    values: Floats  # 0 where nothing was read
    terms: dict[int, Term]  # what is left of them besides their noisy readings

    @property
    def covariance(self) -> Floats:
        return self.reading.covariance * self.std[..., np.newaxis] * self.std[..., np.newaxis, :]

    def expectation(self, shift: Floats) -> tuple[Floats, Floats]:
        """The value and the log-scale, once the mean has moved."""
        reading, values = self.reading, self.values - shift
        log_density = reading.log_density(values) - (np.log(self.std) * reading.seen).sum(axis=-1)
        if not self.terms:
            return np.ones(log_density.shape), log_density
        mean = self.mean + self.std * (shift + reading.mean(values))
        value, log_scale = _integral(mean, self.covariance, self.terms)
        return value, log_scale + log_density


def _integral(mean: Floats, covariance: Floats, terms: dict[int, Term]) -> tuple[Floats, Floats]:
    """The expectation of terms under normal distributions, as a value and a log-scale."""
    if sum(not is_power(term) for term in terms.values()) == 2:
        return np.ones(mean.shape[:-1]), log_rectangle(mean, covariance, terms)
    return product_expectation(mean, covariance, terms)


def _readings(rows: Floats, terms: Terms) -> tuple[Floats, Floats]:
    """The rows with the terms' noisy readings filled in, and the variance of the noise in each column."""
    cells, noise = rows.copy(), np.zeros(rows.shape[1])
    for column, term in terms.items():
        if term.centre is not None:
            cells[:, column : column + 1], noise[column] = term.centre, term.spread**2
    return cells, noise


def _rows_of(term: Term, part: slice) -> Term:
    """A term without its noisy reading, for some of the rows."""
    low, high = (end[part] if np.ndim(end) else end for end in (term.low, term.high))
    return replace(term, low=low, high=high, centre=None)


class MultivariateGaussian(Leaf):
    """A normal distribution with a full covariance. Missing cells are marginalised exactly.

    With ``leaves=True`` the mean ranges over the points within a Mahalanobis distance of epsilon.

    Parameters
    ----------
    variables : d names
    mean : (d,) or (width, d) array
    covariance : (d, d) or (width, d, d) array
        Symmetric and positive definite. A single matrix is shared by all units.
    count, name
        As for `Sum`.
    """

    def __init__(
        self,
        variables: Sequence[str | Variable],
        mean: ArrayLike,
        covariance: ArrayLike,
        count: ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(variables, 1, count, name)
        size = len(self.variables)
        means = np.atleast_2d(numbers(mean, f"the mean of {self!r}"))
        matrices = numbers(covariance, f"the covariance of {self!r}")
        shapes = [(size, size), (1, size, size), (len(means), size, size)]
        if means.shape != (len(means), size) or not means.size or matrices.shape not in shapes:
            raise CircuitError(
                f"{self!r} needs {size} means for each unit, and one {size} by {size} covariance or one for each "
                f"unit, not shapes {np.shape(mean)} and {matrices.shape}"
            )
        self.width, self.parameters = len(means), np.concatenate([means.ravel(), matrices.ravel()])

    @property
    def mean(self) -> Floats:
        """A row per unit."""
        return self.parameters[: self.width * len(self.variables)].reshape(self.width, -1)

    @property
    def covariance(self) -> Floats:
        """A matrix per unit, or one for all."""
        return self.parameters[self.mean.size :].reshape(-1, len(self.variables), len(self.variables))

    @cached_property
    def _standard(self) -> tuple[Floats, Floats, Floats]:
        """The deviations, the correlations and their Cholesky factors: nothing later depends on a unit."""
        std = np.sqrt(np.einsum("kii->ki", self.covariance))
        correlation = self.covariance / std[:, :, np.newaxis] / std[:, np.newaxis, :]
        return std, correlation, np.linalg.cholesky(correlation)

    @cached_property
    def _whitening(self) -> Floats:
        return np.asarray(np.linalg.inv(self._standard[2]))

    def check(self) -> None:
        size = len(self.variables)
        self._require(not any(v.categories for v in self.variables), "variables that are numbers")
        fits = self.parameters.size - self.width * size in (size * size, self.width * size * size)
        self._require(fits and np.isfinite(self.parameters).all(), "a finite mean and covariance")
        self._require((np.einsum("kii->ki", self.covariance) > 1e-300).all(), "positive variances")
        try:
            with np.errstate(over="ignore"):
                _, correlation, factor = self._standard
            symmetric = (abs(correlation - correlation.transpose(0, 2, 1)) < 1e-9).all()
            valid = symmetric and (np.einsum("kii->ki", factor) ** 2 > LEAST_PIVOT).all()
        except np.linalg.LinAlgError:
            valid = False
        self._require(valid, "a covariance that is symmetric and positive definite")

    def constants(self) -> Floats:
        std, correlation, factor = self._standard
        below = np.tril_indices(len(self.variables))
        determinant = 2 * np.log(np.einsum("kii->ki", factor)).sum(axis=1, keepdims=True)
        parts = [1 / std, -np.log(std) - LOG_TAU / 2, determinant]
        parts += [matrices[:, below[0], below[1]] for matrices in (self._whitening, correlation)]
        return np.hstack([self.mean, np.repeat(np.hstack(parts), self.width // len(std), axis=0)])

    def _in_units(self, scales: Scales) -> tuple[Floats, Floats]:
        """Each unit's mean and covariance in the columns' standard units."""
        covariance = self.covariance / scales.scale / scales.scale[:, np.newaxis]
        return (self.mean - scales.centre) / scales.scale, covariance.repeat(
            self.width // len(covariance), axis=0
        )

    def moments(self, scales: Scales) -> Floats:
        mean, covariance = self._in_units(scales)
        squares = covariance + mean[:, :, np.newaxis] * mean[:, np.newaxis]
        return np.column_stack([np.ones(self.width), mean, squares.reshape(self.width, -1)])

    def statistics(self, rows: Floats, flows: Floats, scales: Scales) -> Floats:
        """Sums of 1, z and its outer square, each missing cell entering by its distribution given the others."""
        (mean, covariance), cells = self._in_units(scales), (rows - scales.centre) / scales.scale
        sums, squares = np.empty(mean.shape), np.zeros(covariance.shape)
        for k, weights in enumerate(np.ascontiguousarray(flows.T, dtype=np.float64)):
            own = np.ascontiguousarray(cells - mean[k])
            if np.isnan(own).any():
                fill_gaps(own, np.linalg.inv(covariance[k]), weights, np.zeros(len(own)), squares[k])
            own += mean[k]
            sums[k] = weights @ own
            squares[k] += (own.T * weights) @ own
        return np.column_stack([flows.sum(axis=0), sums, squares.reshape(self.width, -1)])

    def refitted(
        self, moments: Floats, counts: Floats, share: Floats, scales: Scales
    ) -> "MultivariateGaussian":
        size = len(self.variables)
        mean = moments[:, :size]
        covariance = moments[:, size:].reshape(-1, size, size) - mean[:, :, np.newaxis] * mean[:, np.newaxis]
        # The prior is the old covariance, cut down to the columns' own spread.
        initial = self._in_units(scales)[1]
        excess = np.sqrt(np.maximum(np.einsum("kii->ki", initial), 1.0))
        prior = initial / excess[:, :, np.newaxis] / excess[:, np.newaxis]
        covariance += share[:, np.newaxis, np.newaxis] * (prior - covariance)
        if len(self.covariance) < self.width:
            covariance = np.average(covariance, axis=0, weights=counts + 1e-300)[np.newaxis]
        # No direction gets narrower than the floors allow, unless the leaf started so.
        floors = np.sqrt(np.outer(scales.floor, scales.floor))
        least = min(1.0, np.linalg.eigvalsh(initial / floors).min())
        values, vectors = np.linalg.eigh(covariance / floors)
        values = np.maximum(values, np.maximum(least, RESOLUTION * values[:, -1:]))
        covariance = (vectors * values[:, np.newaxis]) @ vectors.transpose(0, 2, 1) * floors
        covariance = (
            (covariance + covariance.transpose(0, 2, 1)) / 2 * scales.scale * scales.scale[:, np.newaxis]
        )
        return MultivariateGaussian(self.variables, scales.centre + scales.scale * mean, covariance)

    def emit(self, site: Site) -> Value:
        builder, size, constants = site.builder, len(self.variables), self.constants()
        memory, data = builder.memory(2 * self.width * LANES), site.variables
        builder.need_scratch(mahalanobis.scratch_vectors(size))
        builder.step(
            mahalanobis.measure,
            0,
            data=data,
            count=size,
            option=self.width,
            reals=constants,
            stride=constants.shape[1],
            memory=memory,
            cost=constants.size,
        )

        def emit_end(end: int) -> Slots:
            stage = ROWS if site.unit < 0 else LEVEL
            return builder.step(
                mahalanobis.density,
                self.width,
                data=data,
                stage=stage,
                count=size,
                memory=memory,
                unit=site.unit,
                end=end,
            )

        lower = emit_end(LOWER)
        return builder.value(lower, lower if site.unit < 0 else emit_end(UPPER))

    def _names(self, terms: Terms) -> str:
        return ", ".join(repr(self.variables[column].name) for column in terms)

    def _asked(self, terms: Terms, sampling: bool = False) -> dict[int, Term]:
        """The terms that are more than noisy readings, if they can be integrated together."""
        limited = {column: term for column, term in terms.items() if not is_power(term)}
        rectangle = len(limited) == 2 and all(term.is_event for term in terms.values()) and not sampling
        if len(limited) > 1 and not rectangle:
            raise IntractableError(
                f"{self!r} can take intervals on two of its variables, or one beside moments or in a sample, but "
                f"not on {self._names(limited)}. Use GaussianError, or a structure such as Forest() or LearnSPN()"
            )
        if math.prod(term.power + 1 for term in terms.values()) > _MOST_MOMENTS:
            raise IntractableError(f"{self!r} cannot take so many powers at once: {self._names(terms)}")
        return {column: term for column, term in terms.items() if term.power or column in limited}

    def _given(self, units: Ints, rows: Floats, terms: Terms, sampling: bool = False) -> Iterator[_Given]:
        """The rows in pieces of bounded size. ``units`` is ``(rows, 1)``, or ``(1, width)`` for all."""
        (cells, noise), terms = _readings(rows, terms), self._asked(terms, sampling)
        step = max(1, _ENTRIES // (units.shape[1] * rows.shape[1] ** 2))
        for part in (slice(start, start + step) for start in range(0, len(rows), step)):
            own, seen = units[part] if len(units) > 1 else units, ~np.isnan(cells[part, np.newaxis])
            std, correlation, _ = (array[own % len(array)] for array in self._standard)
            values = np.where(seen, (cells[part, np.newaxis] - self.mean[own]) / std, 0.0).clip(
                -FARTHEST, FARTHEST
            )
            # Rows that miss the same cells share their factorisations.
            reading = Reading(correlation, seen[:1] if (seen == seen[:1]).all() else seen, noise / std**2)
            yield _Given(
                part, self.mean[own], std, reading, values, {c: _rows_of(t, part) for c, t in terms.items()}
            )

    def _shift(self, given: _Given, radius: Floats, end: int) -> Floats:
        """The move of the mean, in standard units, that takes the expectation to one end."""
        if not radius.any():
            return np.zeros(given.values.shape)
        if not given.terms:
            return given.reading.worst_shift(given.values, radius, end)
        (column, term), *others = given.terms.items()
        if others or (given.reading.noise * given.reading.seen).any():
            raise IntractableError(
                f"with leaves=True, {self!r} can bound a function of one variable given exact values of others, "
                f"but not of {self._names(given.terms)} together or beside GaussianError"
            )
        origin, unit = given.mean[..., column], given.std[..., column]
        return given.reading.worst_shift_for(given.values, radius, end, column, term, origin, unit)

    def _precise(self, asked: dict[int, Term], rows: Floats, terms: Terms) -> LeafBounds:
        """`expectation` without imprecision, compiled. The terms that are not asked are noisy readings."""
        cells, noise = _readings(
            rows, {column: term for column, term in terms.items() if column not in asked}
        )
        columns, (std, correlation, _) = np.array(list(asked), dtype=np.int64), self._standard
        order = np.append(np.delete(np.arange(len(noise)), columns), columns)
        i, j = (order[places] for places in np.tril_indices(len(order)))
        triangle = correlation[:, i, j]
        triangle[:, i == j] = 1 + (noise / std**2)[:, order]
        shared = np.hstack([1 / std[:, order], -np.log(std[:, order]) - LOG_TAU / 2, triangle])
        constants = np.hstack([self.mean[:, order], np.repeat(shared, self.width // len(std), axis=0)])
        logs, mean, covariance = mahalanobis.condition(constants, order, len(asked), cells)
        if not asked:
            return LeafBounds(1.0, 1.0, logs)
        unit = std[:, columns]
        mean, covariance = self.mean[:, columns] + unit * mean, covariance * unit[:, None] * unit[:, :, None]
        value, log_scale = _integral(mean, covariance, dict(enumerate(asked.values())))
        return LeafBounds(value, value, logs + log_scale)

    def expectation(self, rows: Floats, terms: Terms, epsilon: Floats) -> LeafBounds:
        asked = self._asked(terms)
        # One term can take its own noisy reading into account, but several cannot.
        if not epsilon.any() and (len(asked) == 1 or all(term.centre is None for term in asked.values())):
            return self._precise(asked, rows, terms)
        ends = np.empty((2, 2, len(rows), self.width))
        for given in self._given(np.arange(self.width)[np.newaxis], rows, terms):
            radius = epsilon[given.part]
            ends[:, :, given.part] = given.expectation(self._shift(given, radius, LOWER))
            if radius.any():
                ends[1, :, given.part] = given.expectation(self._shift(given, radius, UPPER))
        return LeafBounds(ends[0, 0], ends[1, 0], ends[0, 1], ends[1, 1])

    def attaining(self, row: Floats, terms: Terms, epsilon: Floats, ends: Ints) -> "MultivariateGaussian":
        (given,) = self._given(np.arange(self.width)[np.newaxis], row, terms)
        shift = sum(self._shift(given, epsilon, end) * (ends == end)[:, np.newaxis] for end in (LOWER, UPPER))
        return MultivariateGaussian(
            self.variables, (given.mean + given.std * shift)[0], self.covariance, name=self.name
        )

    def _completed(self, units: Ints, rows: Floats, rng: np.random.Generator | None) -> tuple[Floats, Floats]:
        """Each row with its missing cells drawn, or else at their means, and the log-density of the result."""
        result, logs = np.empty(rows.shape), np.empty(len(rows))
        std, correlation, factors = self._standard
        for unit in np.unique(units).tolist():
            own, k = np.flatnonzero(units == unit), unit % len(std)
            z = ((rows[own] - self.mean[unit]) / std[k]).clip(-FARTHEST, FARTHEST)
            # A draw from the prior, corrected by how far its own cells fall from the observed ones.
            drawn = np.zeros(z.shape) if rng is None else rng.standard_normal(z.shape) @ factors[k].T
            z = np.subtract(z, drawn, order="C")
            fill_means(z, correlation[k])
            z += drawn
            peak = -(np.log(std[k] * factors[k].diagonal()) + LOG_TAU / 2).sum()
            result[own], white = self.mean[unit] + std[k] * z, z @ self._whitening[k].T
            logs[own] = peak - np.einsum("nd,nd->n", white, white) / 2
        return np.where(np.isnan(rows), result, rows), logs

    def sample(self, units: Ints, rows: Floats, terms: Terms, rng: np.random.Generator) -> Floats:
        if not terms:
            return self._completed(units, rows, rng)[0]
        result, factors = np.empty(rows.shape), self._standard[2]
        for given in self._given(units[:, np.newaxis], rows, terms, sampling=True):
            reading, (first, second) = given.reading, rng.standard_normal((2, *given.values.shape))
            drawn = times(factors[units[given.part, np.newaxis] % len(factors)], first)
            drawn += reading.mean(given.values - drawn - np.sqrt(reading.noise) * second)
            drawn = given.mean + given.std * drawn
            for column, term in given.terms.items():
                mean, spread = (
                    given.mean + given.std * reading.mean(given.values),
                    given.covariance[..., column],
                )
                inside = normal_sample(mean[..., column], np.sqrt(spread[..., column]), term, rng)
                drawn += spread * ((inside - drawn[..., column]) / spread[..., column])[..., np.newaxis]
                drawn[..., column] = inside
            result[given.part] = drawn[:, 0]
        return np.where(np.isnan(rows), result, rows)

    def mode(self, units: Ints, rows: Floats) -> tuple[Floats, Floats]:
        return self._completed(units, rows, None)

    def guesses(self, rows: Floats, flows: Floats) -> list[Floats]:
        owners, units = np.nonzero(flows > 1e-18 * flows.max(axis=1, keepdims=True))
        means = self._completed(units, rows[owners], None)[0] * flows[owners, units, np.newaxis]
        totals = [np.bincount(owners, column, len(rows)) for column in means.T]
        return list(np.array(totals, dtype=np.float64)[:, :, np.newaxis])
