"""The values of a tile of rows, from the leaves to the root."""

import math
from typing import Any

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.jit import jit
from credalpc.tiles.matrices import Reals, from_row, multiply
from credalpc.tiles.tile import (
    COUNT,
    DENSE,
    FEW,
    KEPT,
    KIND,
    LINK,
    LN2,
    LOGS,
    LOOKUP,
    MIX,
    NEVER,
    ONE,
    OUTER,
    PRODUCT,
    STACK,
    VALUE,
    WEIGHT,
    WIDTH,
    ZERO,
    Codes,
    align,
    helper,
    power_of_two,
    put_features,
)


@helper
def _peaks(values: Reals, first: int, width: int, spare: Reals) -> None:
    for t in range(values.shape[1]):
        spare[0, t] = values[first, t]
    for k in range(first + 1, first + width):
        for t in range(values.shape[1]):
            spare[0, t] = values[k, t] if values[k, t] > spare[0, t] else spare[0, t]


@helper
def _rescale(values: Reals, first: int, width: int, scales: Floats, op: int, spare: Reals, tiny: Any) -> None:
    """Bring each row's largest value near 1. What falls below ``tiny`` would soon be subnormal, and slow."""
    _peaks(values, first, width, spare)
    for t in range(values.shape[1]):
        peak = np.float64(spare[0, t])
        exponent = np.float64((np.float64(peak).view(np.int64) >> 52) - 1023)
        alive = spare[0, t] >= np.finfo(values.dtype).tiny
        scales[op, t] = scales[op, t] + exponent if alive else NEVER
        spare[0, t] = power_of_two(-exponent) if alive else 0.0
    for k in range(first, first + width):
        for t in range(values.shape[1]):
            value = values[k, t] * spare[0, t]
            values[k, t] = value if value > tiny else np.float32(0)


@jit
def leaf_logs(
    ops: Ints,
    first: int,
    last: int,
    links: Ints,
    segments: Ints,
    weights: Reals,
    codes: Codes,
    features: Reals,
    values: Reals,
    scales: Floats,
    spare: Reals,
    tiny: Any,
) -> None:
    """Leave the scaled logarithm of each LOGS in its values. With KEPT set, they hold a part of it already."""
    lanes, least = values.shape[1], math.log(tiny)
    for op in range(first, last):
        if ops[op, KIND] != LOGS:
            continue
        width, out, started = ops[op, WIDTH], ops[op, VALUE], ops[op, KEPT]
        for index in range(ops[op, LINK], ops[op, LINK] + ops[op, COUNT]):
            count = put_features(segments[index], links, codes, features, spare)
            multiply(weights, segments[index, WEIGHT], count, ONE, width, count, spare, ZERO, spare, count)
            for k in range(width):
                for t in range(lanes):
                    values[out + k, t] = (
                        spare[count + k, t] + values[out + k, t] if started else spare[count + k, t]
                    )
            started = 1
        _peaks(values, out, width, spare)
        for t in range(lanes):
            scales[op, t] = np.floor(spare[0, t] / LN2)
            spare[1, t] = min(max(spare[0, t] - scales[op, t] * LN2, 0.0), 1.0)
        for k in range(out, out + width):
            for t in range(lanes):
                value = values[k, t] - spare[0, t] + spare[1, t]
                values[k, t] = value if value > least else -math.inf


@helper
def _look_up(op: Ints, weights: Reals, codes: Codes, values: Reals) -> None:
    variable, size, out, width = op[LINK], op[COUNT], op[VALUE], op[WIDTH]
    compared = size if size <= FEW else 1
    for c in range(compared):
        for k in range(width):
            weight, code = weights[op[WEIGHT] + c * width + k], np.int32(c)
            for t in range(values.shape[1]):
                values[out + k, t] = (
                    weight if codes[variable, t] == code else values[out + k, t] if c else np.float32(1)
                )
    for t in range(values.shape[1] * (compared < size)):
        if codes[variable, t] >= compared:
            start = op[WEIGHT] + codes[variable, t] * width
            for k in range(width):
                values[np.uint64(out + k), t] = weights[np.uint64(start + k)]


@helper
def _multiply(
    ops: Ints, op: int, links: Ints, values: Reals, scales: Floats, spare: Reals, tiny: Any
) -> None:
    width, out, count = ops[op, WIDTH], ops[op, VALUE], ops[op, COUNT]
    child = links[ops[op, LINK]]
    left = ops[child, VALUE]
    for t in range(values.shape[1]):
        scales[op, t] = scales[child, t]
    for j in range(1, count):
        child = links[ops[op, LINK] + j]
        right, size = ops[child, VALUE], ops[child, WIDTH]
        for t in range(values.shape[1]):
            scales[op, t] += scales[child, t]
        if ops[op, KIND] == OUTER:
            for k in range(width):
                a, b = left + k // size, right + k % size
                for t in range(values.shape[1]):
                    values[out + k, t] = values[a, t] * values[b, t]
        else:
            own, first, other = (
                from_row(values, out),
                from_row(values, left),
                from_row(values, right),
            )
            # Two loops, since the first vectorises only where its three stretches are apart.
            for i in range(width * values.shape[1] * (j == 1)):
                own[i] = first[i] * other[i]
            for i in range(width * values.shape[1] * (j > 1)):
                own[i] *= other[i]
        if j % 2 == 0 or j == count - 1:
            _rescale(values, out, width, scales, op, spare, tiny)


@helper
def _gather(
    ops: Ints, op: int, links: Ints, weights: Reals, values: Reals, scales: Floats, spare: Reals, tiny: Any
) -> None:
    """A STACK or a MIX: the children at one scale, which a child of no weight must not set."""
    width, out, count, mixing = ops[op, WIDTH], ops[op, VALUE], ops[op, COUNT], ops[op, KIND] == MIX
    for t in range(values.shape[1]):
        scales[op, t] = NEVER
    for j in range(count):
        child, used = links[ops[op, LINK] + j], not mixing
        for k in range(width * mixing):
            used |= weights[ops[op, WEIGHT] + k * count + j] > 0
        for t in range(values.shape[1] * used):
            scales[op, t] = max(scales[op, t], scales[child, t])
    for k in range(out, out + width):
        for t in range(values.shape[1]):
            values[k, t] = 0
    row = out
    for j in range(count):
        child = links[ops[op, LINK] + j]
        align(scales, child, op, spare, tiny)
        for k in range(ops[child, WIDTH]):
            weight, source = (
                weights[ops[op, WEIGHT] + k * count + j] if mixing else np.float32(1),
                ops[child, VALUE] + k,
            )
            for t in range(values.shape[1]):
                values[row + k, t] += weight * spare[0, t] * values[source, t]
        row += 0 if mixing else ops[child, WIDTH]
    _rescale(values, out, width, scales, op, spare, tiny)


@jit
def upward(
    ops: Ints,
    first: int,
    last: int,
    links: Ints,
    weights: Reals,
    codes: Codes,
    values: Reals,
    scales: Floats,
    spare: Reals,
    tiny: Any,
) -> None:
    """The values of some operations. Those of each LOGS must be there already."""
    for op in range(first, last):
        kind, width, out = ops[op, KIND], ops[op, WIDTH], ops[op, VALUE]
        if kind == LOOKUP:
            _look_up(ops[op], weights, codes, values)
        elif kind in (PRODUCT, OUTER):
            _multiply(ops, op, links, values, scales, spare, tiny)
        elif kind in (STACK, MIX):
            _gather(ops, op, links, weights, values, scales, spare, tiny)
        elif kind == DENSE:
            child = links[ops[op, LINK]]
            source, size = ops[child, VALUE], ops[child, WIDTH]
            multiply(weights, ops[op, WEIGHT], size, ONE, width, size, values, source, values, out)
            for t in range(values.shape[1]):
                scales[op, t] = scales[child, t]


def root_logs(ops: Ints, values: Reals, scales: Floats) -> Floats:
    """The log-likelihood of each row of a tile, after `upward`."""
    with np.errstate(divide="ignore"):
        logs = np.log(values[ops[-1, VALUE]], dtype=np.float64) + LN2 * scales[-1]
    return np.where(logs > NEVER / 2, logs, -np.inf)
