"""The passes of EM over a tile of rows: values upward, then flows and statistics downward.

An operation's values are a ``(units, rows)`` matrix of plain floats, with one power of two for each row, so
that a block of sums is a matrix product. A unit's flow is the posterior probability that a row passes
through it, times the row's weight. A flow buffer is cleared once read, ready for its next user.
"""

import math
from typing import Any, Final

import numba
import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints
from credalpc.engine.jit import jit

# Float32 or float64, the same throughout one circuit.
Reals = NDArray[Any]
Codes = NDArray[np.int32]

# A product of leaves in logarithms, one categorical leaf, and the blocks. A sum of several children is a
# STACK of their units and then a DENSE.
LOGS, LOOKUP, PRODUCT, OUTER, STACK, DENSE, MIX = range(7)
# The columns of a table of operations. LINK is the first of COUNT links, which are operations, or the
# segments of a LOGS. A LOOKUP has its variable there, and its categories as COUNT.
KIND, WIDTH, VALUE, FLOW, LINK, COUNT, WEIGHT, GIVEN = range(8)
# A segment is leaves of one family: their coefficients, then for each leaf a link to its SIZE features. It
# has the columns WEIGHT, LINK and COUNT too. If CODED, the link is a variable and the features are one-hot.
SIZE, CODED = 0, 1

#: The logarithm of zero, as a number that may be multiplied by zero.
NEVER: Final = -1e30
LN2: Final = math.log(2)
#: Up to this many categories, comparing with each is faster than looking one up in every row.
_FEW = 4

_helper: Any = numba.njit(nogil=True, error_model="numpy", forceinline=True)
# Only these may reorder additions, which lets them vectorise.
_adder: Any = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc"})


@_helper
def _power(exponent: float) -> float:
    """Two to a whole power, saturating above and giving 0 below."""
    return float(np.int64(np.int64(min(max(exponent, -1023.0), 1023.0) + 1023.0) << 52).view(np.float64))


@_adder
def _total(table: Reals, row: int) -> float:
    total = table[row, 0]
    for t in range(1, table.shape[1]):
        total += table[row, t]
    return float(total)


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
            values[k, t] = value if value > tiny else tiny - tiny


@jit
def load_codes(table: Floats, rows: Ints, columns: Ints, codes: Codes) -> None:
    """The categories of some rows, a column at a time; -1 for a missing cell and in the spare lanes."""
    for t in range(codes.shape[1]):
        for column in columns:
            cell = table[rows[t], column] if t < len(rows) else math.nan
            codes[column, t] = int(cell) if cell == cell else -1


@jit
def _features(segment: Ints, links: Ints, codes: Codes, features: Reals, spare: Reals) -> Reals:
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
    return spare[: count * size]


@_helper
def _matrix(flat: Reals, start: int, rows: int, columns: int) -> Reals:
    return flat[start : start + rows * columns].reshape(rows, columns)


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
            inputs = _features(segments[index], links, codes, features, spare)
            count = len(inputs)
            np.dot(
                _matrix(weights, segments[index, WEIGHT], width, count), inputs, spare[count : count + width]
            )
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
    variable, size, out = op[LINK], op[COUNT], op[VALUE]
    for k in range(op[WIDTH]):
        start = op[WEIGHT] + k * size
        if size > _FEW:
            for t in range(values.shape[1]):
                code = codes[variable, t]
                values[out + k, t] = weights[np.uint64(start + code)] if code >= 0 else 1
            continue
        for t in range(values.shape[1]):
            values[out + k, t] = 1
        for c in range(size):
            weight, code = weights[start + c], np.int32(c)
            for t in range(values.shape[1]):
                values[out + k, t] = weight if codes[variable, t] == code else values[out + k, t]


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
        for k in range(width):
            a, b = (left + k // size, right + k % size) if ops[op, KIND] == OUTER else (left + k, right + k)
            for t in range(values.shape[1]):
                spare[0, t] = values[a, t] * values[b, t]
            for t in range(values.shape[1]):
                values[out + k, t] = spare[0, t]
        left = out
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
                weights[ops[op, WEIGHT] + k * count + j] if mixing else tiny / tiny,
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
            matrix = _matrix(weights, ops[op, WEIGHT], width, size)
            np.dot(matrix, values[source : source + size], values[out : out + width])
            for t in range(values.shape[1]):
                scales[op, t] = scales[child, t]


@_helper
def _tally(op: Ints, codes: Codes, flows: Reals, statistics: Reals, spare: Reals) -> None:
    variable, size, own, width = op[LINK], op[COUNT], op[FLOW], op[WIDTH]
    # Adding to one count row after row is slow, so the first category, usually the commonest, is summed too.
    summed = size if size <= _FEW else 1
    for c in range(summed):
        code = np.int32(c)
        for k in range(width):
            for t in range(flows.shape[1]):
                spare[0, t] = flows[own + k, t] * (codes[variable, t] == code)
            statistics[op[WEIGHT] + k * size + c] += _total(spare, 0)
    for t in range(flows.shape[1] * (summed < size)):
        if codes[variable, t] >= summed:
            start = op[WEIGHT] + codes[variable, t]
            for k in range(width):
                statistics[np.uint64(start + k * size)] += flows[np.uint64(own + k), t]


@_helper
def _hand_down(ops: Ints, op: int, links: Ints, flows: Reals) -> None:
    """A PRODUCT, an OUTER or a STACK gives each unit's flow to the units behind it."""
    kind, own = ops[op, KIND], ops[op, FLOW]
    for j in range(ops[op, COUNT]):
        child = links[ops[op, LINK] + j]
        size, target = ops[child, WIDTH], ops[child, FLOW]
        for k in range(size if kind == STACK else ops[op, WIDTH]):
            unit = k if kind != OUTER else k % size if j else k // (ops[op, WIDTH] // size)
            for t in range(flows.shape[1]):
                flows[target + unit, t] += flows[own + k, t]
        own += size if kind == STACK else 0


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
        kind, width, out, own, start = (
            ops[op, KIND],
            ops[op, WIDTH],
            ops[op, VALUE],
            ops[op, FLOW],
            ops[op, WEIGHT],
        )
        for k in range(width * (kind >= DENSE)):
            for t in range(lanes):
                flow, value = flows[own + k, t], values[out + k, t]
                flows[own + k, t] = flow / value if (flow > tiny) & (value > 0) else tiny - tiny
        if kind == LOGS:
            for index in range(ops[op, LINK], ops[op, LINK] + ops[op, COUNT]):
                inputs, start = (
                    _features(segments[index], links, codes, features, spare),
                    segments[index, WEIGHT],
                )
                np.dot(flows[own : own + width], inputs.T, _matrix(pairs, 0, width, len(inputs)))
                for i in range(width * len(inputs)):
                    statistics[np.uint64(start + i)] += pairs[i]
        elif kind == LOOKUP:
            _tally(ops[op], codes, flows, statistics, spare)
        elif kind == DENSE:
            child = links[ops[op, LINK]]
            source, size, target = ops[child, VALUE], ops[child, WIDTH], ops[child, FLOW]
            ratios = flows[own : own + width]
            np.dot(ratios, values[source : source + size].T, _matrix(pairs, 0, width, size))
            for i in range(width * size):
                statistics[np.uint64(start + i)] += pairs[i] * weights[np.uint64(start + i)]
            np.dot(_matrix(weights, start, width, size).T, ratios, spare[:size])
            for k in range(size):
                for t in range(lanes):
                    flows[target + k, t] += spare[k, t] * values[source + k, t]
        elif kind == MIX:
            for j in range(ops[op, COUNT]):
                child = links[ops[op, LINK] + j]
                _align(scales, child, op, spare, tiny)
                for k in range(width):
                    place, source, target = (
                        start + k * ops[op, COUNT] + j,
                        ops[child, VALUE] + k,
                        ops[child, FLOW] + k,
                    )
                    weight = weights[place]
                    for t in range(lanes):
                        spare[1, t] = weight * spare[0, t] * values[source, t] * flows[own + k, t]
                        flows[target, t] += spare[1, t]
                    statistics[place] += _total(spare, 1)
        else:
            _hand_down(ops, op, links, flows)
        for k in range(own, own + width * (1 - ops[op, GIVEN])):
            for t in range(lanes):
                flows[k, t] = 0


@_adder
def _flat_total(flat: Reals, start: int, size: int) -> float:
    total = flat[start]
    for i in range(1, size):
        total += flat[np.uint64(start + i)]
    return float(total)


@jit
def reweigh(
    tables: Ints, statistics: Reals, prior: Reals, strength: Any, kept: Any, weights: Reals, tiny: Any
) -> None:
    """Rows of weights from their statistics, of which only the share ``kept`` then remains.

    Each table is a start, a number of rows and their length. A row that nothing reached gets its prior.
    """
    for table in range(len(tables)):
        size = tables[table, 2]
        for row in range(tables[table, 1]):
            start = tables[table, 0] + row * size
            total = statistics.dtype.type(_flat_total(statistics, start, size))
            belief = strength if total + strength > tiny else tiny / tiny
            inverse = (tiny / tiny) / (total + belief)
            for i in range(size):
                at = np.uint64(start + i)
                count = statistics[at]
                weights[at] = (count + belief * prior[at]) * inverse
                statistics[at] = count * kept if count > tiny else tiny - tiny
