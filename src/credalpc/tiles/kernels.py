"""The passes over a tile of rows: values upward, then flows and statistics downward.

An operation's values are a ``(units, rows)`` matrix of plain floats, with one power of two for each row, so
that a block of sums is a matrix product. A unit's flow is the posterior probability that a row passes
through it, times the row's weight. A flow buffer is cleared once read, ready for its next user.
"""

import math
from typing import Any, Final, cast

import numba
import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints
from credalpc.engine.jit import Function, jit
from credalpc.tiles.matrices import Reals, dots, from_row, multiply

Codes = NDArray[np.int32]

# A product of leaves in logarithms, one categorical leaf, and the blocks. A sum of several children is a
# STACK of their units and then a DENSE.
LOGS, LOOKUP, PRODUCT, OUTER, STACK, DENSE, MIX = range(7)
# The columns of a table of operations. LINK is the first of COUNT links, which are operations, or the
# segments of a LOGS. A LOOKUP has its variable there, and its categories as COUNT, and a row of
# weights for each category.
KIND, WIDTH, VALUE, FLOW, LINK, COUNT, WEIGHT, GIVEN = range(8)
# A segment is leaves of one family: their coefficients, then for each leaf a link to its SIZE features. It
# has the columns WEIGHT, LINK and COUNT too. If CODED, the link is a variable and the features are one-hot.
SIZE, CODED = 0, 1

#: The logarithm of zero, as a number that may be multiplied by zero.
NEVER: Final = -1e30
LN2: Final = math.log(2)
#: Up to this many categories, comparing with each is faster than looking one up in every row. Of more, only
#: the first is compared with, since it is usually the commonest.
FEW = 4
# Not literals, each of which would compile its callee anew.
_ZERO: Any = np.int64(0)
_ONE: Any = np.int64(1)


def _helper(function: Function) -> Function:
    """Helpers allocate nothing, so they need no reference counting."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def _adder(function: Function) -> Function:
    """Only these may reorder additions, which lets them vectorise."""
    return cast(Function, numba.njit(error_model="numpy", fastmath={"reassoc"})(function))


@_helper
def _power(exponent: float) -> float:
    """Two to a whole power, saturating above and giving 0 below."""
    return float(np.int64(np.int64(min(max(exponent, -1023.0), 1023.0) + 1023.0) << 52).view(np.float64))


@_adder
def _total(table: Reals, row: int) -> Any:
    total = table[row, 0] * np.float32(0)
    for t in range(table.shape[1]):
        total += table[row, t]
    return total


@_helper
def _peaks(values: Reals, first: int, width: int, spare: Reals) -> None:
    for t in range(values.shape[1]):
        spare[0, t] = values[first, t]
    for k in range(first + 1, first + width):
        for t in range(values.shape[1]):
            spare[0, t] = values[k, t] if values[k, t] > spare[0, t] else spare[0, t]


@_helper
def _rescale(values: Reals, first: int, width: int, scales: Floats, op: int, spare: Reals, tiny: Any) -> None:
    """Bring each row's largest value near 1. What falls below ``tiny`` would soon be subnormal, and slow."""
    _peaks(values, first, width, spare)
    for t in range(values.shape[1]):
        peak = np.float64(spare[0, t])
        exponent = np.float64((np.float64(peak).view(np.int64) >> 52) - 1023)
        alive = spare[0, t] >= np.finfo(values.dtype).tiny
        scales[op, t] = scales[op, t] + exponent if alive else NEVER
        spare[0, t] = _power(-exponent) if alive else 0.0
    for k in range(first, first + width):
        for t in range(values.shape[1]):
            value = values[k, t] * spare[0, t]
            values[k, t] = value if value > tiny else np.float32(0)


@jit
def load_codes(table: Floats, rows: Ints, columns: Ints, codes: Codes) -> None:
    """The categories of some rows, a column at a time; -1 for a missing cell and in the spare lanes."""
    for t in range(codes.shape[1]):
        for column in columns:
            cell = table[rows[t], column] if t < len(rows) else math.nan
            codes[column, t] = int(cell) if cell == cell else -1


@_helper
def _features(segment: Ints, links: Ints, codes: Codes, features: Reals, spare: Reals) -> int:
    """Put a segment's features in the first spare rows, and return their number."""
    size, count = segment[SIZE], segment[COUNT]
    for leaf in range(count):
        link = links[segment[LINK] + leaf]
        for f in range(size):
            row, code = leaf * size + f, np.int32(f)
            if segment[CODED]:
                for t in range(spare.shape[1]):
                    spare[row, t] = codes[link, t] == code
            else:
                for t in range(spare.shape[1]):
                    spare[row, t] = features[link + f, t]
    return int(count * size)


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
    """Leave the scaled logarithm of each LOGS in its values. With GIVEN set, they hold a part of it already."""
    lanes, least = values.shape[1], math.log(tiny)
    for op in range(first, last):
        if ops[op, KIND] != LOGS:
            continue
        width, out, started = ops[op, WIDTH], ops[op, VALUE], ops[op, GIVEN]
        for index in range(ops[op, LINK], ops[op, LINK] + ops[op, COUNT]):
            count = _features(segments[index], links, codes, features, spare)
            multiply(weights, segments[index, WEIGHT], count, _ONE, width, count, spare, _ZERO, spare, count)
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


@_helper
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


@_helper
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


@_helper
def _align(scales: Floats, child: int, op: int, spare: Reals, tiny: Any) -> None:
    """What brings a child's values to its parent's scale."""
    for t in range(spare.shape[1]):
        spare[0, t] = min(_power(scales[child, t] - scales[op, t]), 1 / tiny)


@_helper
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
        _align(scales, child, op, spare, tiny)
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
            multiply(weights, ops[op, WEIGHT], size, _ONE, width, size, values, source, values, out)
            for t in range(values.shape[1]):
                scales[op, t] = scales[child, t]


@_helper
def _tally(op: Ints, codes: Codes, flows: Reals, statistics: Reals, spare: Reals, pairs: Reals) -> None:
    variable, size, own, width = op[LINK], op[COUNT], op[FLOW], op[WIDTH]
    summed = size if size <= FEW else 1
    for c in range(summed):
        for t in range(flows.shape[1]):
            spare[c, t] = codes[variable, t] == np.int32(c)
    dots(spare, _ZERO, summed, flows, own, width, pairs)
    for i in range(summed * width):
        statistics[np.uint64(op[WEIGHT] + i)] += pairs[i]
    for t in range(flows.shape[1] * (summed < size)):
        if codes[variable, t] >= summed:
            start = op[WEIGHT] + codes[variable, t] * width
            for k in range(width):
                statistics[np.uint64(start + k)] += flows[np.uint64(own + k), t]


@_helper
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


@_helper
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
    multiply(weights, start, _ONE, size, size, width, flows, own, spare, _ZERO)
    shares, terms, sink = from_row(spare, _ZERO), from_row(values, source), from_row(flows, target)
    for i in range(size * flows.shape[1]):
        sink[i] += shares[i] * terms[i]


@_helper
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
        _align(scales, child, op, spare, tiny)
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
            statistics[place] += _total(spare, _ONE)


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
                    _features(segments[index], links, codes, features, spare),
                    segments[index, WEIGHT],
                )
                dots(flows, own, width, spare, _ZERO, count, pairs)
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
        for i in range(width * lanes * (1 - ops[op, GIVEN])):
            arrived[i] = 0


@_adder
def _flat_total(flat: Reals, start: int, size: int) -> Any:
    total = flat[start] * np.float32(0)
    for i in range(size):
        total += flat[np.uint64(start + i)]
    return total


@jit
def reweigh(
    tables: Ints, statistics: Reals, prior: Reals, strength: Any, kept: Any, weights: Reals, tiny: Any
) -> None:
    """Weights from their statistics, of which only the share ``kept`` then remains.

    Each table is a start, its units, their terms, and whether it has a row for each term instead of each unit.
    A unit that nothing reached gets its prior.
    """
    one, zero = np.float32(1), np.float32(0)
    for table in range(len(tables)):
        first, width, size = tables[table, 0], tables[table, 1], tables[table, 2]
        if not tables[table, 3]:
            for start in range(first, first + width * size, size):
                total = _flat_total(statistics, start, size)
                belief = strength if total + strength > tiny else one
                inverse = one / (total + belief)
                for i in range(size):
                    at = np.uint64(start + i)
                    count = statistics[at]
                    weights[at] = (count + belief * prior[at]) * inverse
                    statistics[at] = count * kept if count > tiny else zero
            continue
        totals = np.zeros(width, statistics.dtype)
        for start in range(first, first + width * size, width):
            for k in range(width):
                totals[k] += statistics[np.uint64(start + k)]
        for start in range(first, first + width * size, width):
            for k in range(width):
                at, belief = np.uint64(start + k), strength if totals[k] + strength > tiny else one
                count = statistics[at]
                weights[at] = (count + belief * prior[at]) / (totals[k] + belief)
                statistics[at] = count * kept if count > tiny else zero
