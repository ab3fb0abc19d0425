"""Expectations of a term under normal distributions, accurate far into the tails."""

import math
from typing import Any

import numpy as np

from credalpc.arrays import Floats
from credalpc.errors import IntractableError
from credalpc.model.factors import Term
from credalpc.model.leaves.integrating import adaptive_integral, gauss_rule

LOG_ROOT_TAU = 0.5 * math.log(2 * math.pi)
# The density is neglected where its logarithm is this far below its peak within the interval.
_DEPTH, _DEEPEST = 72.0, 700.0
_NODES, _PIECES = 96, 128
# Over an interval this short, relative to how fast the density changes, two tail areas would cancel.
SHORT = 1e-3


def log_mass(low: Any, high: Any, length: Any) -> Floats:
    """The logarithm of the standard normal probability of ``[low, high]``, whose length is given apart."""
    from scipy.special import log_ndtr

    with np.errstate(all="ignore"):
        # Mirror the interval into the lower tail, where the logarithm of the cdf keeps its precision.
        near, far = np.minimum(high, -low), np.minimum(low, -high)
        top = log_ndtr(near)
        tails = top + np.log(-np.expm1(log_ndtr(far) - top))
        middle = (low + high) / 2
        series = np.log(length) - middle**2 / 2 - LOG_ROOT_TAU + np.log1p(length**2 * (middle**2 - 1) / 24)
        logs = np.where(length * np.maximum(abs(middle), 1) < SHORT, series, tails)
    return np.asarray(np.where((length > 0) & (top > -math.inf), logs, -math.inf))


def after_noise(mean: Any, std: Any, term: Term) -> tuple[Any, Any]:
    """The mean and deviation of the true value, once the term's noisy reading is seen."""
    if term.centre is None:
        return mean, std
    gain = np.where(np.isnan(term.centre), 0.0, std**2 / (std**2 + term.spread**2))
    kept = np.where(np.isnan(term.centre), 1.0, term.spread**2 / (std**2 + term.spread**2))
    return mean + gain * np.nan_to_num(term.centre - mean), std * np.sqrt(kept)


def _moment(mean: Any, std: Any, power: int) -> Any:
    moment = np.ones(np.broadcast(mean, std).shape)
    before = 0 * moment
    for k in range(power):
        before, moment = moment, mean * moment + k * std**2 * before
    return moment


def _truncated_mean(mean: Any, std: Any, low: Any, high: Any, term: Term, depth: float = _DEPTH) -> Any:
    """The mean of the term's integrand within the standardised interval ``[low, high]``."""
    peak = np.clip(0.0, low, high)
    reach = 2 * depth / (np.sqrt(peak**2 + 2 * depth) + abs(peak))
    start = np.maximum(low - peak, -reach)
    length = np.minimum(high - peak, reach) - start

    def density(position: float) -> tuple[Any, Any]:
        offset = start + position * length
        return mean + std * (peak + offset), np.exp(-offset * (peak + offset / 2))

    def weighted(position: float) -> Any:
        x, weight = density(position)
        return term.integrand(np.clip(x, term.low, term.high)) * weight

    rule = list(zip(*gauss_rule(_NODES if depth == _DEPTH else 4 * _NODES), strict=True))
    total = sum(weight * density(node)[1] for node, weight in rule)
    if term.function is None:
        return sum(weight * weighted(node) for node, weight in rule) / total
    # A user's function may jump, so the rule has to adapt, and may grow, so it may have to go further out.
    breaks = np.linspace(0, 1, _PIECES + 1)[1:-1]
    integral = adaptive_integral(weighted, breaks)
    left_out = abs(weighted(0)) * (low - peak < -reach) + abs(weighted(1)) * (high - peak > reach)
    if np.any(left_out > np.maximum(1e-13 * sum(abs(weighted(point)) for point in breaks), 1e-300)):
        if depth < _DEEPEST:
            return _truncated_mean(mean, std, low, high, term, min(2 * depth, _DEEPEST))
        raise IntractableError("the function grows too fast in a Gaussian's tails to be integrated")
    return integral / total


def normal_expectation(mean: Any, std: Any, term: Term) -> tuple[Floats, Floats]:
    """``E[term]`` as a value and the logarithm of its scale, both broadcast over the arguments."""
    log_scale = term.log_noise(mean, std**2) + np.zeros(np.broadcast(mean, std).shape)
    if term.points is not None:
        return np.zeros(log_scale.shape), log_scale
    mean, std = after_noise(mean, std, term)
    low, high = (term.low - mean) / std, (term.high - mean) / std
    whole = np.all(np.isneginf(term.low) & np.isposinf(term.high))
    if not whole:
        with np.errstate(invalid="ignore"):
            log_scale = log_scale + log_mass(low, high, (term.high - term.low) / std)
    if term.is_event or (whole and term.function is None):
        return _moment(mean, std, term.power) + np.zeros(log_scale.shape), log_scale
    with np.errstate(invalid="ignore"):
        value = _truncated_mean(mean, std, low, np.maximum(low, high), term)
    return np.where(log_scale > -math.inf, value, 0.0), log_scale


def normal_sample(mean: Floats, std: Floats, term: Term | None, rng: np.random.Generator) -> Floats:
    """A draw for each mean, given the evidence in the term."""
    if term is None:
        return np.asarray(mean + std * rng.standard_normal(mean.shape))
    from scipy.stats import truncnorm

    mean, std = after_noise(mean, std, term)
    low, high = (term.low - mean) / std, (term.high - mean) / std
    return np.asarray(
        np.clip(truncnorm.ppf(rng.random(mean.shape), low, high, mean, std), term.low, term.high)
    )
