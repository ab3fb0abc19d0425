"""Floating-point numbers with an exponent that cannot overflow: pairs ``(mantissa, exponent)``.

The value is ``mantissa * 2 ** exponent``. The mantissa is signed and near 1 in size, and zero has the
exponent minus infinity. Unlike logarithms, such numbers add without ``exp`` or ``log``, carry a sign, and
keep all 53 bits at any magnitude.
"""

import math
from typing import Any

import numpy as np

from credalpc.arrays import Floats
from credalpc.engine.kernel import inline
from credalpc.engine.simd import (
    Mask,
    Vector,
    exponent_of,
    fma,
    maximum,
    minimum,
    nearest,
    power_of_two,
    splat,
    where,
)

Wide = tuple[Vector, Vector]

_BLUR = 2.0**-48
# Beyond this exponent, some 20,000 deviations from every Gaussian, a number may be off by a millionth.
BLURRED = 2.0**28
# Below this log-density, some 400,000 deviations out, a precise conditional may lose its fifth digit.
TOO_FAR = -1e11
_LN2 = math.log(2)
# ln 2 in two parts, the first so short that its product with a whole number is exact.
_LN2_HIGH = math.floor(_LN2 * 2**24) / 2**24
_LN2_LOW = (_LN2 - _LN2_HIGH) + 2.3190468138462996e-17
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(12, -1, -1))
_ATANH_SERIES = tuple(2 / k for k in range(21, 0, -2))


@inline
def normalized(mantissa: Vector, exponent: Vector) -> Wide:
    """The same number with a mantissa near 1."""
    shift = exponent_of(mantissa)
    return mantissa * power_of_two(-shift), where(mantissa == 0, -math.inf, exponent + shift)


@inline
def aligned(number: Wide, exponent: Vector) -> Vector:
    """``number / 2 ** exponent``. Sizes saturate at ``2 ** ±1000``, so a sign is never lost."""
    return number[0] * power_of_two(minimum(maximum(number[1] - exponent, -1000.0), 1000.0))


@inline
def plain(number: Wide) -> Vector:
    """An ordinary float, which may underflow to zero."""
    return number[0] * power_of_two(minimum(maximum(number[1], -1023.0), 1023.0))


@inline
def product(a: Wide, b: Wide) -> Wide:
    return normalized(a[0] * b[0], a[1] + b[1])


@inline
def blend(a: Wide, share_a: Vector, b: Wide, share_b: Vector) -> Wide:
    """``share_a * a + share_b * b``."""
    top = maximum(where(share_a == 0, -math.inf, a[1]), where(share_b == 0, -math.inf, b[1]))
    return normalized(fma(share_a, aligned(a, top), share_b * aligned(b, top)), top)


@inline
def beyond(a: Wide, b: Wide, sign: int) -> Mask:
    """Where ``a < b`` if the sign is 1, and where ``a > b`` if it is -1."""
    return (aligned(a, b[1]) - b[0]) * sign < 0


@inline
def close(a: Wide, b: Wide) -> Mask:
    """Where two numbers differ by rounding at most."""
    return abs(aligned(a, b[1]) - b[0]) <= 1e-14 * abs(b[0])


@inline
def blur(exponent: Vector) -> Vector:
    """How far off, relatively, a number of this size may be: it comes from a logarithm that was rounded."""
    return where(exponent > -math.inf, maximum(abs(exponent) - 2.0**16, 0.0) * _BLUR, 0.0)


@inline
def is_blurred(number: Wide) -> Mask:
    return (abs(number[1]) > BLURRED) & (number[0] != 0)


@inline
def select(mask: Mask, yes: Wide, no: Wide) -> Wide:
    return where(mask, yes[0], no[0]), where(mask, yes[1], no[1])


@inline
def exp(power: Vector) -> Wide:
    exponent = nearest(power * (1 / _LN2))
    rest = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, power))
    # The remainder is only noise once the power passes 1e15, and NaN at minus infinity.
    rest = minimum(maximum(rest, -0.35), 0.35)
    total = splat(0.0)
    for coefficient in _EXP_SERIES:
        total = fma(total, rest, coefficient)
    return where(power == -math.inf, 0.0, total), exponent


@inline
def log(number: Wide) -> Vector:
    """The logarithm of the absolute value."""
    shift = exponent_of(number[0] * math.sqrt(2.0))
    centred = abs(number[0]) * power_of_two(-shift)
    ratio = (centred - 1.0) / (centred + 1.0)
    square, total = ratio * ratio, splat(0.0)
    for coefficient in _ATANH_SERIES:
        total = fma(total, square, coefficient)
    return where(number[0] == 0, -math.inf, fma(number[1] + shift, _LN2, ratio * total))


def widen(values: Any, log_scale: Any = 0.0) -> tuple[Floats, Floats]:
    """The mantissas and exponents of ``values * exp(log_scale)``, outside a kernel."""
    zero = (values == 0) | (log_scale == -math.inf)
    binary = np.where(zero, 0.0, log_scale) / _LN2
    whole = np.rint(binary)
    mantissa, exponent = np.frexp(values * np.exp2(binary - whole))
    return np.where(zero, 0.0, 2 * mantissa), np.where(zero, -math.inf, whole + exponent - 1)
