"""Arithmetic in single precision that the compiler can vectorise."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from credalpc.engine.jit import jit

Singles = NDArray[np.float32]
single = np.float32

_LEAST_LOG = single(0.7 * math.log(np.finfo(single).tiny))
LOWEST = np.finfo(single).min
# The logarithm of 2 in two parts, the first of which multiplies exactly.
_LN2_HIGH, _LN2_LOW = single(0.693359375), single(math.log(2) - 0.693359375)
_ROOT_HALF_BITS = single(math.sqrt(0.5)).view(np.int32)

# This flag does not let the compiler assume that NaN or infinity is absent.
_fused: Callable[[Any], Any] = numba.njit(error_model="numpy", fastmath={"contract"})


@_fused
def exp(x: Any) -> Any:
    """``exp(x)`` for x up to 0, stopped above subnormal numbers. Unlike the library's, it vectorises."""
    x = _LEAST_LOG if x < _LEAST_LOG else x
    whole = np.rint(x * single(1 / math.log(2)))
    r = x - whole * _LN2_HIGH - whole * _LN2_LOW
    series = single(1 / 6) + r * (single(1 / 24) + r * (single(1 / 120) + r * single(1 / 720)))
    series = single(1) + r * (single(1) + r * (single(1 / 2) + r * series))
    return series * np.int32((np.int32(whole) + 127) << 23).view(single)


@_fused
def log(x: Any) -> Any:
    """``log(x)`` for a positive normal number or NaN."""
    bits = single(x).view(np.int32)
    whole = np.int32(np.int32(bits - _ROOT_HALF_BITS) >> 23)
    rest = np.int32(bits - (whole << 23)).view(single)
    s = (rest - single(1)) / (rest + single(1))
    t = s * s
    series = single(2) + t * (single(2 / 3) + t * (single(2 / 5) + t * single(2 / 7)))
    return s * series + single(whole) * single(math.log(2)) + (x - x)


@_fused
def tanh(x: Any) -> Any:
    e = exp(single(-2) * abs(x))
    return math.copysign((single(1) - e) / (single(1) + e), x)


@jit
def aligned(rows: int, lanes: int) -> Singles:
    """Zeros that start on a cache line."""
    memory = np.zeros(rows * lanes + 16, single)
    start = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[start : start + rows * lanes].reshape(rows, lanes)
