"""The compiled likelihood of a soft reading of a Gaussian variable: through a window, or with noise."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from credalpc.arrays import Floats
from credalpc.engine.frame import Frame, Step
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.leaves import add_log, cells, constants, leaf_shares
from credalpc.engine.simd import Vector, fma, maximum, minimum, splat, where
from credalpc.engine.structs import Reals
from credalpc.engine.wide import exp, log, plain
from credalpc.model.factors import GaussianError, Window
from credalpc.model.leaves.normal import LOG_ROOT_TAU, SHORT

# The normal tail beyond t is exp(-t**2 / 2) / (t + _PIVOT) times a polynomial in (t - _PIVOT) / (t + _PIVOT).
_PIVOT, _TERMS = 5.0, 24


@cache
def tail_polynomial() -> Floats:
    from scipy.special import erfcx

    def scaled_tail(u: Floats) -> Floats:
        t = _PIVOT * (1 + u) / (1 - u)
        return np.asarray(erfcx(t / math.sqrt(2)) / 2 * (t + _PIVOT))

    chebyshev: Any = np.polynomial.chebyshev
    return np.asarray(chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled_tail, _TERMS - 1))[::-1])


def reading_size(variables: int) -> int:
    return _TERMS + 2 * variables


def reading_settings(soft: Mapping[int, object], variables: int) -> Floats:
    """The step's memory: the polynomial, then half the window and the noise of each variable."""
    sizes = np.zeros((variables, 2))
    for variable, reading in soft.items():
        if isinstance(reading, Window):
            sizes[variable, 0] = reading.width / 2
        elif isinstance(reading, GaussianError):
            sizes[variable, 1] = reading.std
    return np.append(tail_polynomial(), sizes)


@inline
def _scaled_tail(t: Vector, polynomial: Reals) -> Vector:
    inverse, total = 1.0 / (t + _PIVOT), splat(0.0)
    u = (t - _PIVOT) * inverse
    for index in range(_TERMS):
        total = fma(total, u, polynomial[index])
    return total * inverse


@inline
def log_window(z: Vector, half: float, polynomial: Reals) -> Vector:
    """The logarithm of the standard normal probability within ``half`` of a positive z."""
    near = z - half
    far = plain(exp(-2 * half * z)) * _scaled_tail(z + half, polynomial)
    tail, fall = _scaled_tail(abs(near), polynomial), -0.5 * near * near
    mass = where(near > 0, tail - far, 1.0 - plain(exp(fall)) * (tail + far))
    short = 2 * half * maximum(z, 1.0) < SHORT
    mass = where(short, 2 * half * (1.0 + half * half / 6 * (z * z - 1.0)), mass)
    return log((mass, splat(0.0))) + where(short, -0.5 * z * z - LOG_ROOT_TAU, where(near > 0, fall, 0.0))


@Kernel
def log_reading(frame: Frame, step: Step) -> None:
    """A leaf step on a Gaussian's constants."""
    memory = frame.memory + step.memory
    for k in range(step.width):
        total = splat(0.0)
        for leaf in range(step.count):
            x, own = cells(frame, step, leaf), constants(step, leaf, k)
            inverse, sizes = own[1] * math.sqrt(2.0), memory + _TERMS + 2 * step.operands[4 * leaf]
            z = minimum(abs(x - own[0]) * inverse, 1e300)
            if step.unit >= 0:
                z = maximum(fma(leaf_shares(frame, step, leaf, k)[1], step.end, z), 0.0)
            if sizes[0] > 0:
                value = log_window(z, min(sizes[0] * inverse, 1e300), memory)
            else:
                widening = math.hypot(1.0, sizes[1] * inverse)
                z = z * (1 / widening)
                value = own[2] - math.log(widening) - 0.5 * z * z
            total += where(x == x, value, 0.0)
        add_log(frame, step, k, total)
