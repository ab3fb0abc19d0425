"""Standardised multivariate normals given observed cells and terms: expectations, and the worst mean.

Arrays have two leading axes, for rows and for units, then one or two for the variables.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from credalpc.arrays import Bools, Floats
from credalpc.model.factors import Term
from credalpc.model.leaves.normal import normal_expectation
from credalpc.model.leaves.zooming import extreme_point

LOG_TAU = math.log(2 * math.pi)
_BISECTIONS = 64


def times(matrices: Floats, vectors: Floats) -> Floats:
    return np.asarray((matrices @ vectors[..., np.newaxis])[..., 0])


@dataclass(frozen=True, eq=False)
class Reading:
    """Which variables of a normal with zero mean and unit variances were read, and with how much noise."""

    correlation: Floats
    seen: Bools
    noise: Floats  # a variance, 0 for an exact reading

    @cached_property
    def _factor(self) -> Floats:
        """The Cholesky factor of the readings' covariance, with the identity for those not taken."""
        both = self.seen[..., np.newaxis] & self.seen[..., np.newaxis, :]
        diagonal = np.where(self.seen, self.noise, 1.0)[..., np.newaxis] * np.eye(self.seen.shape[-1])
        return np.asarray(np.linalg.cholesky(self.correlation * both + diagonal))

    @cached_property
    def whitening(self) -> Floats:
        """Maps readings to independent standard normals, and ignores the other variables."""
        return np.asarray(np.linalg.inv(self._factor) * self.seen[..., np.newaxis, :])

    @cached_property
    def loadings(self) -> Floats:
        """Maps whitened readings to the mean of all variables."""
        return self.correlation @ self.whitening.swapaxes(-1, -2)

    @cached_property
    def covariance(self) -> Floats:
        """What is left after the readings."""
        gain = self.loadings @ self.whitening
        # For a variable that was read, the usual difference would be all rounding error.
        read = gain * self.noise[..., np.newaxis, :]
        rest = np.where(
            self.seen[..., np.newaxis], read.swapaxes(-1, -2), self.correlation - gain @ self.correlation
        )
        return np.where(self.seen[..., np.newaxis, :], read, rest)

    def log_density(self, values: Floats) -> Floats:
        square = (times(self.whitening, values) ** 2).sum(axis=-1)
        pivots = np.log(np.einsum("...ii->...i", self._factor)).sum(axis=-1)
        return np.asarray(-(square + LOG_TAU * self.seen.sum(axis=-1)) / 2 - pivots)

    def mean(self, values: Floats) -> Floats:
        return times(self.loadings, times(self.whitening, values))

    def worst_shift(self, values: Floats, radius: Floats, end: int) -> Floats:
        """The move of the mean, within a Mahalanobis radius, that makes the readings least or most likely.

        This is a trust-region problem: in the right basis each coordinate follows from one multiplier.
        """
        root = np.linalg.cholesky(self.correlation)
        left, singular, right = np.linalg.svd(self.whitening @ root)
        pull = singular * times(left.swapaxes(-1, -2), times(self.whitening, values))
        offset = singular[..., :1] ** 2 - singular**2 if end > 0 else singular**2
        radius = np.maximum(radius, 1e-150)[..., np.newaxis]
        low, high = np.zeros(radius.shape), np.linalg.norm(pull, axis=-1, keepdims=True) / radius + 1e-150
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            inside = np.linalg.norm(pull / (offset + middle), axis=-1, keepdims=True) <= radius
            low, high = np.where(inside, low, middle), np.where(inside, middle, high)
        step = -end * pull / (offset + high)
        if end > 0:
            # Whatever is left of the radius goes along the steepest direction.
            spare = np.maximum(radius[..., 0] ** 2 - (step[..., 1:] ** 2).sum(axis=-1), 0.0)
            step[..., 0] = np.copysign(np.sqrt(spare), step[..., 0])
        return times(root @ right.swapaxes(-1, -2), step)

    def worst_shift_for(
        self, values: Floats, radius: Floats, end: int, column: int, term: Term, origin: Floats, unit: Floats
    ) -> Floats:
        """Likewise for exact readings times a term on ``origin + unit * variable``.

        Moving towards the readings changes only their density, and moving along what they leave open only the
        term's expectation, so the worst move lies in one plane, where a grid that zooms in finds it.
        """
        white, std = times(self.whitening, values), np.sqrt(self.covariance[..., column, column])
        distance, centre = np.linalg.norm(white, axis=-1), origin + unit * self.mean(values)[..., column]

        def moved(angles: Floats) -> tuple[Floats, Floats, Floats, Floats]:
            """The expectation and its log-scale, then the moves along the variable and towards the readings."""
            along, across = radius * np.sin(angles), radius * np.cos(angles) * self.seen.any(axis=-1)
            value, log_scale = normal_expectation(centre + unit * std * along, unit * std, term)
            closer = np.where(value * end > 0, -across, np.minimum(across, distance))
            return value, log_scale - (distance - closer) ** 2 / 2, along, closer

        right = np.full(radius.shape, math.pi / 2)
        angle = extreme_point(lambda angles: moved(angles)[:2], -right, right, end)
        along, closer = (part[..., np.newaxis] for part in moved(angle)[2:])
        toward = np.where(distance[..., np.newaxis] > 0, white, self.seen)
        toward = toward / np.maximum(np.linalg.norm(toward, axis=-1, keepdims=True), 1e-300)
        return np.asarray(
            closer * times(self.loadings, toward) + along * self.covariance[..., column] / std[..., None]
        )


def is_power(term: Term) -> bool:
    """Whether a term is no more than a power of its variable."""
    unbounded = np.all(np.isneginf(term.low) & np.isposinf(term.high))
    return bool(unbounded) and term.points is None and term.function is None


def product_expectation(mean: Floats, covariance: Floats, terms: Mapping[int, Term]) -> tuple[Floats, Floats]:
    """The expectation of terms without noise, all but one of them powers, as a value and a log-scale.

    Given that one variable, the expected product of the powers is a polynomial in it (Isserlis's theorem).
    """
    pivot = min(terms, key=lambda column: is_power(terms[column]))
    term, centre, std = terms[pivot], mean[..., pivot], np.sqrt(covariance[..., pivot, pivot])
    if len(terms) == 1:
        return normal_expectation(centre, std, term)
    columns, slopes = list(terms), covariance[..., pivot] / std[..., np.newaxis]
    rest = covariance - slopes[..., np.newaxis] * slopes[..., np.newaxis, :]
    degree = sum(own.power for own in terms.values())

    def lowered(powers: tuple[int, ...], place: int) -> tuple[int, ...]:
        return (*powers[:place], powers[place] - 1, *powers[place + 1 :])

    @cache
    def polynomial(powers: tuple[int, ...]) -> Any:
        if not any(powers):
            return np.eye(degree + 1)[0, :, None, None] * np.ones(centre.shape)
        place = next(place for place, power in enumerate(powers) if power)
        i, fewer = columns[place], lowered(powers, place)
        total = mean[..., i] * polynomial(fewer) + slopes[..., i] * np.roll(polynomial(fewer), 1, axis=0)
        for other in np.flatnonzero(fewer).tolist():
            total += fewer[other] * rest[..., i, columns[other]] * polynomial(lowered(fewer, other))
        return total

    function = term.function
    standard = replace(
        term,
        low=(term.low - centre) / std,
        high=(term.high - centre) / std,
        function=function and (lambda z: function(centre + std * z)),
    )
    zero = np.zeros(centre.shape)
    moments = [normal_expectation(zero, 1.0, replace(standard, power=power)) for power in range(degree + 1)]
    coefficients = polynomial(tuple(own.power for own in terms.values()))
    return (coefficients * [value for value, _ in moments]).sum(axis=0), moments[0][1]
