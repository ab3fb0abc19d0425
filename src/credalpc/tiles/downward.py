"""The flows and statistics of a tile of rows, from the root to the leaves.

A unit's flow is the posterior probability that a row passes through it, times the row's weight. A flow buffer
is cleared once read, ready for its next user.
"""

from typing import Any

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.jit import jit
from credalpc.tiles.matrices import Reals, dots, from_row, multiply
from credalpc.tiles.tile import (
    COUNT,
    DENSE,
    FEW,
    FLOW,
    KEPT,
    KIND,
    LINK,
    LOGS,
    LOOKUP,
    MIX,
    ONE,
    OUTER,
    STACK,
    VALUE,
    WEIGHT,
    WIDTH,
    ZERO,
    Codes,
    align,
    helper,
    put_features,
    total_of,
)


@helper
def _tally(op: Ints, codes: Codes, flows: Reals, statistics: Reals, spare: Reals, pairs: Reals) -> None:
    variable, size, own, width = op[LINK], op[COUNT], op[FLOW], op[WIDTH]
    summed = size if size <= FEW else 1
    for c in range(summed):
        for t in range(flows.shape[1]):
            spare[c, t] = codes[variable, t] == np.int32(c)
    dots(spare, ZERO, summed, flows, own, width, pairs)
    for i in range(summed * width):
        statistics[np.uint64(op[WEIGHT] + i)] += pairs[i]
    for t in range(flows.shape[1] * (summed < size)):
        if codes[variable, t] >= summed:
            start = op[WEIGHT] + codes[variable, t] * width
            for k in range(width):
                statistics[np.uint64(start + k)] += flows[np.uint64(own + k), t]


@helper
def _hand_down(ops: Ints, op: int, links: Ints, flows: Reals) -> None:
    """A PRODUCT, an OUTER or a STACK gives each unit's flow to the units behind it."""
    kind, own = ops[op, KIND], ops[op, FLOW]
    for j in range(ops[op, COUNT]):
        child = links[ops[op, LINK] + j]
        size, target = ops[child, WIDTH], ops[child, FLOW]
        source, sink = from_row(flows, own), from_row(flows, target)
        for i in range(size * flows.shape[1] * (kind != OUTER)):
            sink[i] += source[i]
        for k in range(ops[op, WIDTH] * (kind == OUTER)):
            unit = k % size if j else k // (ops[op, WIDTH] // size)
            for t in range(flows.shape[1]):
                flows[target + unit, t] += flows[own + k, t]
        own += size if kind == STACK else 0


@helper
def _split_dense(
    op: Ints,
    child: Ints,
    weights: Reals,
    values: Reals,
    flows: Reals,
    statistics: Reals,
    spare: Reals,
    pairs: Reals,
) -> None:
    """Share out the flows of a DENSE, once they have been divided by its values."""
    width, own, start = op[WIDTH], op[FLOW], op[WEIGHT]
    source, size, target = child[VALUE], child[WIDTH], child[FLOW]
    dots(flows, own, width, values, source, size, pairs)
    for i in range(width * size):
        statistics[np.uint64(start + i)] += pairs[i] * weights[np.uint64(start + i)]
    multiply(weights, start, ONE, size, size, width, flows, own, spare, ZERO)
    shares, terms, sink = from_row(spare, ZERO), from_row(values, source), from_row(flows, target)
    for i in range(size * flows.shape[1]):
        sink[i] += shares[i] * terms[i]


@helper
def _split_mix(
    ops: Ints,
    op: int,
    links: Ints,
    weights: Reals,
    values: Reals,
    scales: Floats,
    flows: Reals,
    statistics: Reals,
    spare: Reals,
    tiny: Any,
) -> None:
    """Likewise for a MIX."""
    own, count = ops[op, FLOW], ops[op, COUNT]
    for j in range(count):
        child = links[ops[op, LINK] + j]
        align(scales, child, op, spare, tiny)
        for k in range(ops[op, WIDTH]):
            place, source, target = (
                ops[op, WEIGHT] + k * count + j,
                ops[child, VALUE] + k,
                ops[child, FLOW] + k,
            )
            weight = weights[place]
            for t in range(flows.shape[1]):
                spare[1, t] = weight * spare[0, t] * values[source, t] * flows[own + k, t]
                flows[target, t] += spare[1, t]
            statistics[place] += total_of(from_row(spare, ONE), ZERO, flows.shape[1])


@jit
def downward(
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
    flows: Reals,
    statistics: Reals,
    spare: Reals,
    pairs: Reals,
    tiny: Any,
) -> None:
    """Pass the flows down through some operations, and add to the statistics of their parameters."""
    lanes = values.shape[1]
    for op in range(last - 1, first - 1, -1):
        kind, width, out, own = ops[op, KIND], ops[op, WIDTH], ops[op, VALUE], ops[op, FLOW]
        arrived, totals = from_row(flows, own), from_row(values, out)
        for i in range(width * lanes * (kind >= DENSE)):
            flow, value = arrived[i], totals[i]
            arrived[i] = flow / value if (flow > tiny) & (value > 0) else np.float32(0)
        if kind == LOGS:
            for index in range(ops[op, LINK], ops[op, LINK] + ops[op, COUNT]):
                count, start = (
                    put_features(segments[index], links, codes, features, spare),
                    segments[index, WEIGHT],
                )
                dots(flows, own, width, spare, ZERO, count, pairs)
                for i in range(width * count):
                    statistics[np.uint64(start + i)] += pairs[i]
        elif kind == LOOKUP:
            _tally(ops[op], codes, flows, statistics, spare, pairs)
        elif kind == DENSE:
            _split_dense(ops[op], ops[links[ops[op, LINK]]], weights, values, flows, statistics, spare, pairs)
        elif kind == MIX:
            _split_mix(ops, op, links, weights, values, scales, flows, statistics, spare, tiny)
        else:
            _hand_down(ops, op, links, flows)
        for i in range(width * lanes * (1 - ops[op, KEPT])):
            arrived[i] = 0
