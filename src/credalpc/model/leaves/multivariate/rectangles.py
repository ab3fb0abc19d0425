"""The probability of a rectangle under a bivariate normal, accurate far into the tails."""

import math
from typing import Any

import numpy as np

from credalpc.arrays import Floats
from credalpc.model.factors import Term
from credalpc.model.leaves.normal import LOG_ROOT_TAU, log_mass

# The integrand is neglected where its logarithm is this far below its peak.
_DEPTH = 45.0
_HALVINGS = 60
_CLIFFS = (1e-2, 1e-4, 1e-6)
_GOLDEN = (math.sqrt(5) - 1) / 2


def log_rectangle(mean: Floats, covariance: Floats, terms: dict[int, Term]) -> Floats:
    """The log-probability of intervals on two variables: one integral of the other's conditional mass.

    That integrand is log-concave, so a search finds its one peak and the range around it that matters.
    """
    from scipy.integrate import quad_vec

    (i, first), (j, second) = terms.items()
    std = np.sqrt(covariance[..., i, i])
    slope = covariance[..., i, j] / std
    rest = np.sqrt(covariance[..., j, j] - slope**2)

    def log_integrand(z: Any) -> Floats:
        low, high = ((end - mean[..., j] - slope * z) / rest for end in (second.low, second.high))
        return np.asarray(log_mass(low, high, (second.high - second.low) / rest) - z * z / 2 - LOG_ROOT_TAU)

    low, high = np.broadcast_arrays(*((end - mean[..., i]) / std for end in (first.low, first.high)))
    if first.points is not None or second.points is not None:
        return np.full(low.shape, -math.inf)
    # The normal density alone falls below this one value of the integrand beyond the limit.
    known = log_integrand(np.clip(0.0, low, high))
    limit = np.sqrt(2 * (_DEPTH - np.where(known > -math.inf, known, 0.0)))
    low = np.maximum(low, -limit)
    high = np.maximum(np.minimum(high, limit), low)
    left, right = low, high
    for _ in range(_HALVINGS):
        a, b = right - _GOLDEN * (right - left), left + _GOLDEN * (right - left)
        rising = log_integrand(a) < log_integrand(b)
        left, right = np.where(rising, a, left), np.where(rising, right, b)
    top, ends = log_integrand(left), np.stack([low, high])
    inside = np.stack([left, left])
    for _ in range(_HALVINGS // 2):
        middle = (inside + ends) / 2
        matters = log_integrand(middle) > top - _DEPTH
        inside, ends = np.where(matters, middle, inside), np.where(matters, ends, middle)
    length, scale = ends[1] - ends[0], np.where(top > -math.inf, top, 0.0)
    # Nearly collinear variables make a cliff at an end of the range, which the first nodes would step over.
    cliffs = [width for width in _CLIFFS if np.any(width * length * abs(slope) > rest)]
    total = quad_vec(
        lambda position: np.exp(log_integrand(ends[0] + position * length) - scale),
        0,
        1,
        epsabs=1e-13,
        epsrel=0,
        norm="max",
        limit=500,
        points=[*cliffs, *(1 - width for width in cliffs)],
    )[0]
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(total * length) + scale)
