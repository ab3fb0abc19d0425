"""Products, dense sums and categorical leaves. The last two work on the blocks from ``first`` to ``last``.

The dense steps take a multiple of `LANES` rows. `credalpc.deep.operations` has the same steps in plain torch.
"""

import math

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Bools, Ints
from credalpc.deep.kernels.singles import LOWEST, Singles, aligned, exp, log, single
from credalpc.engine.jit import jit
from credalpc.tiles.matrices import dots, multiply
from credalpc.tiles.tile import ONE, ZERO, total_of


@jit
def add_pieces(source: Singles, taken: Ints, target: Singles, given: Ints, fresh: Bools) -> None:
    """``target[given] += source[taken]``, where a piece that is still ``fresh`` counts as zero."""
    for edge in range(len(taken)):
        piece, out = source[taken[edge]], target[given[edge]]
        if fresh[given[edge]]:
            for t in range(len(out)):
                out[t] = piece[t]
        else:
            for t in range(len(out)):
                out[t] += piece[t]
        fresh[given[edge]] = False


@jit
def _totals(weights: Singles, terms: Singles, top: Singles, scaled: Singles, totals: Singles) -> None:
    """Of one block: each row's largest term, the terms relative to that, and their weighted sums."""
    (units, count), rows = weights.shape, len(top)
    top[:] = -math.inf
    for k in range(count):
        for t in range(rows):
            top[t] = terms[k, t] if terms[k, t] > top[t] else top[t]
    for k in range(count):
        for t in range(rows):
            scaled[k, t] = exp(terms[k, t] - (top[t] if top[t] > LOWEST else LOWEST))
    multiply(weights.ravel(), ZERO, count, ONE, units, count, scaled, ZERO, totals, ZERO)


@jit
def dense_values(first: int, last: int, weights: Singles, terms: Singles, logs: Singles) -> None:
    """``logs = log(weights @ exp(terms))``."""
    (_, units, count), rows = weights.shape, terms.shape[2]
    top, scaled, totals = np.empty(rows, single), aligned(count, rows), aligned(units, rows)
    for block in range(first, last):
        _totals(weights[block], terms[block], top, scaled, totals)
        out = logs[block]
        for k in range(units):
            for t in range(rows):
                out[k, t] = log(totals[k, t]) + top[t]


@jit
def dense_gradients(
    first: int,
    last: int,
    weights: Singles,
    terms: Singles,
    flows: Singles,
    of_weights: Singles,
    of_terms: Singles,
) -> None:
    """The gradients of `dense_values`. To work its totals out again is quicker than to fetch them from memory."""
    (_, units, count), rows = weights.shape, terms.shape[2]
    top, scaled, ratios = np.empty(rows, single), aligned(count, rows), aligned(units, rows)
    pairs = np.empty(units * count + 16, single)
    for block in range(first, last):
        _totals(weights[block], terms[block], top, scaled, ratios)
        own, flow, out = weights[block].ravel(), flows[block], of_terms[block]
        for k in range(units):
            for t in range(rows):
                ratios[k, t] = flow[k, t] / ratios[k, t]
        dots(ratios, ZERO, units, scaled, ZERO, count, pairs)
        gradient = of_weights[block].ravel()
        for index in range(units * count):
            gradient[index] = pairs[index]
        multiply(own, ZERO, ONE, count, count, units, ratios, ZERO, out, ZERO)
        for k in range(count):
            for t in range(rows):
                out[k, t] *= scaled[k, t]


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
def normalisers(first: int, last: int, logits: Singles, shifts: Singles) -> None:
    """``shifts`` come as each unit's largest logit, and leave as what `lookup_values` subtracts."""
    _, units, count = logits.shape
    shares = np.empty(count, single)
    for block in range(first, last):
        for k in range(units):
            given, shift = logits[block, k], shifts[block, k]
            for code in range(count):
                shares[code] = exp(given[code] - shift)
            shifts[block, k] = shift + log(total_of(shares, ZERO, count))


@jit
def lookup_values(
    first: int, last: int, codes: Ints, logits: Singles, shifts: Singles, logs: Singles
) -> None:
    """``log_softmax(logits)`` at the codes. There are logits for each block, or one table for all."""
    tables, units, count = logits.shape
    table = np.zeros(count + 2, single)
    table[count + 1] = -math.inf
    for block in range(first, last):
        own = codes[block]
        common, others = _commonest(own, count)
        for k in range(units):
            given, out, shift = logits[block % tables, k], logs[block, k], shifts[block % tables, k]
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
    """The gradient of `lookup_values`, for these tables."""
    tables, units, count = logits.shape
    tallies, chosen = np.empty((units, count + 2), single), np.empty(codes.shape[1], single)
    for table in range(first, last):
        tallies[:] = 0
        for block in range(table, len(codes), tables):
            own = codes[block]
            common, others = _commonest(own, count)
            for k in range(units):
                flow, tally = flows[block, k], tallies[k]
                for t in range(len(flow)):
                    chosen[t] = flow[t] if own[t] == common else single(0)
                tally[common] += total_of(chosen, ZERO, len(flow))
                for row in others:
                    tally[np.uint32(own[row])] += flow[row]
        for k in range(units):
            given, tally, out, shift = logits[table, k], tallies[k], of_logits[table, k], shifts[table, k]
            total = total_of(tally, ZERO, count)
            for code in range(count):
                out[code] = tally[code] - total * exp(given[code] - shift)
