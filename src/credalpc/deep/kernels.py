"""The hottest steps of training on a processor, in single precision, on data that stay in the cache.

Each works on the blocks or panels from ``first`` to ``last``. The dense ones take a multiple of `LANES` rows.
`credalpc.deep.operations` has the same steps in plain torch, for everything else.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Ints
from credalpc.engine.jit import jit
from credalpc.tiles.matrices import LANES, dots, multiply

Singles = NDArray[np.float32]
single = np.float32

_LEAST_LOG = single(0.7 * math.log(np.finfo(single).tiny))
_LOWEST = np.finfo(single).min
# The logarithm of 2 in two parts, the first of which multiplies exactly.
_LN2_HIGH, _LN2_LOW = single(0.693359375), single(math.log(2) - 0.693359375)
_ROOT_HALF_BITS = single(math.sqrt(0.5)).view(np.int32)
# The rows of a panel that `add_product` holds at once.
_DEPTH = 256
# Not literals, each of which would compile its callee anew.
_ZERO: Any = np.int64(0)
_ONE: Any = np.int64(1)

# Neither flag lets the compiler assume that NaN or infinity is absent.
_fused: Callable[[Any], Any] = numba.njit(error_model="numpy", fastmath={"contract"})
_reordered: Callable[[Any], Any] = numba.njit(error_model="numpy", fastmath={"reassoc"})


@_fused
def _exp(x: Any) -> Any:
    """``exp(x)`` for x up to 0, stopped above subnormal numbers. Unlike the library's, it vectorises."""
    x = _LEAST_LOG if x < _LEAST_LOG else x
    whole = np.rint(x * single(1 / math.log(2)))
    r = x - whole * _LN2_HIGH - whole * _LN2_LOW
    series = single(1 / 6) + r * (single(1 / 24) + r * (single(1 / 120) + r * single(1 / 720)))
    series = single(1) + r * (single(1) + r * (single(1 / 2) + r * series))
    return series * np.int32((np.int32(whole) + 127) << 23).view(single)


@_fused
def _log(x: Any) -> Any:
    """``log(x)`` for a positive normal number or NaN."""
    bits = single(x).view(np.int32)
    whole = np.int32(np.int32(bits - _ROOT_HALF_BITS) >> 23)
    rest = np.int32(bits - (whole << 23)).view(single)
    s = (rest - single(1)) / (rest + single(1))
    t = s * s
    series = single(2) + t * (single(2 / 3) + t * (single(2 / 5) + t * single(2 / 7)))
    return s * series + single(whole) * single(math.log(2)) + (x - x)


@_reordered
def _total(values: Singles) -> Any:
    total = single(0)
    for index in range(len(values)):
        total += values[index]
    return total


@jit
def dense_values(
    first: int, last: int, weights: Singles, terms: Singles, values: Singles, logs: Singles
) -> None:
    """``logs = log(weights @ exp(terms))``. ``values`` keeps the terms relative to each row's largest."""
    (_, units, count), rows = weights.shape, terms.shape[2]
    top = np.empty(rows, single)
    for block in range(first, last):
        given, scaled, out = terms[block], values[block], logs[block]
        top[:] = -math.inf
        for k in range(count):
            for t in range(rows):
                top[t] = given[k, t] if given[k, t] > top[t] else top[t]
        for k in range(count):
            for t in range(rows):
                scaled[k, t] = _exp(given[k, t] - (top[t] if top[t] > _LOWEST else _LOWEST))
        multiply(weights[block].ravel(), _ZERO, count, _ONE, units, count, scaled, _ZERO, out, _ZERO)
        for k in range(units):
            for t in range(rows):
                out[k, t] = _log(out[k, t]) + top[t]


@jit
def dense_gradients(
    first: int,
    last: int,
    weights: Singles,
    values: Singles,
    flows: Singles,
    of_weights: Singles,
    of_terms: Singles,
) -> None:
    """The gradients of `dense_values`. Its totals are worked out again, which halves what a pass keeps."""
    (_, units, count), rows = weights.shape, values.shape[2]
    ratios, pairs = np.empty((units, rows), single), np.empty(units * count + 16, single)
    for block in range(first, last):
        own, scaled, flow, out = weights[block].ravel(), values[block], flows[block], of_terms[block]
        multiply(own, _ZERO, count, _ONE, units, count, scaled, _ZERO, ratios, _ZERO)
        for k in range(units):
            for t in range(rows):
                ratios[k, t] = flow[k, t] / ratios[k, t]
        dots(ratios, _ZERO, units, scaled, _ZERO, count, pairs)
        gradient = of_weights[block].ravel()
        for index in range(units * count):
            gradient[index] = pairs[index]
        multiply(own, _ZERO, _ONE, count, count, units, ratios, _ZERO, out, _ZERO)
        for k in range(count):
            for t in range(rows):
                out[k, t] *= scaled[k, t]


@jit
def add_product(first: int, last: int, a: Singles, b: Singles, out: Singles, transposed: bool) -> None:
    """``out += a @ b``, or ``a @ b.T``, in panels of `LANES` columns."""
    (rows, count), flat = a.shape, a.ravel()
    panel, part = _aligned(_DEPTH, LANES), _aligned(rows, LANES)
    for left in range(first * LANES, last * LANES, LANES):
        width = min(LANES, out.shape[1] - left)
        for top in range(0, count, _DEPTH):
            depth = min(_DEPTH, count - top)
            if transposed:
                for t in range(width):
                    column = b[left + t, top:]
                    for k in range(depth):
                        panel[k, t] = column[k]
            else:
                for k in range(depth):
                    given, packed = b[top + k, left:], panel[k]
                    for t in range(width):
                        packed[t] = given[t]
            multiply(flat, top, count, _ONE, rows, depth, panel, _ZERO, part, _ZERO)
            for i in range(rows):
                totals, found = out[i, left:], part[i]
                for t in range(width):
                    totals[t] += found[t]


@jit
def _aligned(rows: int, lanes: int) -> Singles:
    """Zeros that start on a cache line."""
    memory = np.zeros(rows * lanes + 16, single)
    start = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[start : start + rows * lanes].reshape(rows, lanes)


@jit
def _commonest(codes: Ints, count: int) -> tuple[int, NDArray[np.uint32]]:
    """The commonest code, and the rows with another. Most pixels are blank, and those are done in bulk."""
    tallies, others = np.zeros(count + 2, np.int64), np.empty(len(codes), np.uint32)
    common = found = 0
    for code in codes:
        tallies[code] += 1
        common = code if tallies[code] > tallies[common] else common
    for t in range(len(codes)):
        others[found] = t
        found += codes[t] != common
    return common, others[:found]


@jit
def lookup_values(
    first: int, last: int, logits: Singles, codes: Ints, shifts: Singles, logs: Singles
) -> None:
    """``log_softmax(logits)`` at the codes. ``shifts`` come as the largest logits and leave as normalisers."""
    _, units, count = logits.shape
    table = np.zeros(count + 2, single)
    table[count + 1] = -math.inf
    for block in range(first, last):
        own = codes[block]
        common, others = _commonest(own, count)
        for k in range(units):
            given, out, shift = logits[block, k], logs[block, k], shifts[block, k]
            for code in range(count):
                table[code] = _exp(given[code] - shift)
            shifts[block, k] = shift = shift + _log(_total(table[:count]))
            for code in range(count):
                table[code] = given[code] - shift
            usual = table[common]
            for t in range(len(out)):
                out[t] = usual
            for row in others:
                out[row] = table[np.uint32(own[row])]


@jit
def lookup_gradients(
    first: int, last: int, logits: Singles, codes: Ints, shifts: Singles, flows: Singles, of_logits: Singles
) -> None:
    """The gradient of `lookup_values`."""
    _, units, count = logits.shape
    tallies, chosen = np.empty(count + 2, single), np.empty(codes.shape[1], single)
    for block in range(first, last):
        own = codes[block]
        common, others = _commonest(own, count)
        for k in range(units):
            given, flow, out, shift = logits[block, k], flows[block, k], of_logits[block, k], shifts[block, k]
            for t in range(len(flow)):
                chosen[t] = flow[t] if own[t] == common else single(0)
            tallies[:] = 0
            tallies[common] = _total(chosen)
            for row in others:
                tallies[np.uint32(own[row])] += flow[row]
            total = _total(tallies[:count])
            for code in range(count):
                out[code] = tallies[code] - total * _exp(given[code] - shift)
