"""The compiled part of a kernel density: row by row, with the kernels in the vector lanes."""

import math
from typing import Any, Final

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from credalpc.engine import wide
from credalpc.engine.frame import Frame, Step, write
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES, any_lane, load, maximum, splat, store
from credalpc.engine.structs import Integers, Reals, Record, SmallIntegers, call
from credalpc.model.leaves.locating import as_integers, casting, codes_of

#: The kernels whose distances, as 16-bit integers, are added up together in registers.
BLOCK: Final = 128
# Kernels this far below a unit's largest, in nats, are lost in rounding even if there are 100,000.
_NEGLIGIBLE: Final = 48.0
# The kernels that stay in the first cache while a tile of rows is scored against them.
_PIECE: Final = 4 * BLOCK
# The scratch space has a piece's scores and distances; for each row its largest score so far, its sum relative
# to that, and its number of observed cells; and then two integers for each of its cells.
_DISTANCES: Final = _PIECE
_TOPS, _SUMS, _SEEN, _CELLS = (_PIECE + _PIECE // 4 + index * LANES for index in range(4))


class Kernels(Record):
    """A leaf's arrays, over the m features that matter and the kernels padded to whole blocks."""

    score: int  # the address of `score`
    features: int
    units: int
    size: int
    columns: Integers
    firsts: Integers  # where each feature's bins start in ``places``
    places: SmallIntegers  # a number's position, or a category's code
    penalties: Integers  # the distance between two categories, or 0 for a number; -1 if some kernel lacks it
    centres: int  # the address of the kernels' places, 16-bit (blocks, m, BLOCK); -1 where there is none
    log_norms: Reals  # (m, size)
    log_weights: Reals  # less all the kernel's ``log_norms``
    starts: Integers  # of each unit, at a whole vector
    rate: float
    log_share: float
    log_rest: float


class Batch(Record):
    """Rows to score. Strides count items."""

    rows: int
    codes: SmallIntegers
    row_stride: int
    column_stride: int
    totals: Reals  # (units, rows), or with a longer stride
    unit_stride: int
    scores: Reals  # not written if their stride is 0
    score_stride: int
    scratch: Reals


def scratch_size(features: int) -> int:
    """The floats that `score` needs."""
    return _CELLS + 2 * features * LANES


_as_kernels, _as_batch = casting(Kernels.numba_type), casting(Batch.numba_type)
_SHORT = ir.IntType(16)


def _sum_distances(context: Any, centres: Any, cells: Any, count: Any, penalties: Any, out: Any) -> Any:
    """Write a block's distances. Each observed cell is a feature and a place."""
    kind, word = ir.VectorType(_SHORT, BLOCK), ir.IntType(64)
    zero = ir.Constant(kind, None)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block, total = (
            builder.inttoptr(arguments[0], kind.as_pointer()),
            cgutils.alloca_once_value(builder, zero),
        )

        def spread(value: Any) -> Any:
            first = builder.insert_element(zero, builder.trunc(value, _SHORT), word(0))
            return builder.shuffle_vector(
                first, zero, ir.Constant(ir.VectorType(ir.IntType(32), BLOCK), None)
            )

        def add(gap: Any) -> None:
            builder.store(builder.add(builder.load(total), gap), total)

        with cgutils.for_range(builder, arguments[2]) as loop:
            cell = builder.gep(arguments[1], [builder.mul(loop.index, word(2))])
            feature, place = (builder.load(builder.gep(cell, [word(k)])) for k in range(2))
            own, penalty = (
                builder.load(builder.gep(array, [feature]), align=2) for array in (block, arguments[3])
            )
            gap = builder.sub(own, spread(place))
            gap = builder.select(builder.icmp_signed(">", gap, zero), gap, builder.neg(gap))
            with builder.if_else(builder.icmp_signed("==", penalty, word(0))) as (plain, otherwise):
                with plain:
                    add(gap)
                with otherwise:
                    mismatch = builder.select(builder.icmp_signed("==", gap, zero), zero, spread(penalty))
                    gap = builder.select(builder.icmp_signed("<", penalty, word(0)), gap, mismatch)
                    add(builder.select(builder.icmp_signed("<", own, zero), zero, gap))
        builder.store(builder.load(total), builder.bitcast(arguments[4], kind.as_pointer()), align=2)
        return context.get_dummy_value()

    return types.void(types.int64, cells, types.int64, penalties, out), lower


def _less_shorts(context: Any, vector: Any, rate: Any, pointer: Any) -> Any:
    """A vector less ``rate``, another, times the 16-bit integers at a pointer."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shorts = builder.load(
            builder.bitcast(arguments[2], ir.VectorType(_SHORT, LANES).as_pointer()), align=2
        )
        return builder.fsub(
            arguments[0], builder.fmul(arguments[1], builder.sitofp(shorts, arguments[0].type))
        )

    return vector(vector, rate, pointer), lower


def _folding(combine: Any) -> Any:
    """A function that combines a vector's halves until one number is left."""

    def typed(context: Any, vector: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = arguments[0]
            while half := value.type.count // 2:
                picks = (
                    ir.Constant(ir.VectorType(ir.IntType(32), half), [*range(k, k + half)]) for k in (0, half)
                )
                value = combine(builder, *(builder.shuffle_vector(value, value, lanes) for lanes in picks))
            return builder.extract_element(value, ir.IntType(32)(0))

        return types.float64(vector), lower

    return intrinsic(typed)


sum_distances: Any = intrinsic(_sum_distances)
less_shorts: Any = intrinsic(_less_shorts)
_total = _folding(ir.IRBuilder.fadd)
_largest = _folding(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@inline
def _list_cells(kernels: Kernels, codes: SmallIntegers, stride: int, cells: Integers) -> int:
    """List the observed cells from the front and the missing ones' features from the back; count the former."""
    seen = 0
    for j in range(kernels.features):
        code = codes[kernels.columns[j] * stride]
        if code < 0:
            cells[2 * (kernels.features - 1 - j + seen)] = j
            continue
        cell, seen = cells + 2 * seen, seen + 1
        cell[0], cell[1] = j, kernels.places[kernels.firsts[j] + code]
    return seen


@inline
def _add_scores(kernels: Kernels, scratch: Reals, lane: int, start: int, stop: int, scores: Reals) -> None:
    """Score one row against some kernels of one unit and one piece, and add them to its sum."""
    cells, seen = (
        as_integers(scratch + _CELLS) + 2 * kernels.features * lane,
        as_integers(scratch + _SEEN)[lane],
    )
    distances, largest = scratch + _DISTANCES + start % _PIECE // 4, splat(scratch[_TOPS + lane])
    log_weights, log_norms, rate = kernels.log_weights + start, kernels.log_norms + start, splat(kernels.rate)
    for k in range(0, stop - start, LANES):
        own = less_shorts(load(log_weights + k), rate, distances + k // 4)
        for missing in range(seen, kernels.features):
            own += load(log_norms + cells[2 * missing] * kernels.size + k)
        store(scores + k, own)
        largest = maximum(own, largest)
    top, terms = _largest(largest), splat(0.0)
    if top > scratch[_TOPS + lane]:
        scratch[_SUMS + lane] *= math.exp(max(scratch[_TOPS + lane] - top, -2 * _NEGLIGIBLE))
    for k in range(0, stop - start, LANES):
        below = load(scores + k) - top
        if any_lane(below > -_NEGLIGIBLE):
            # The floor keeps subnormal numbers, which are slow, out of the sum.
            terms += wide.plain(wide.exp(maximum(below, -2 * _NEGLIGIBLE)))
    scratch[_TOPS + lane], scratch[_SUMS + lane] = top, scratch[_SUMS + lane] + _total(terms)


@inline
def _score_piece(kernels: Kernels, batch: Batch, row: int, first: int, unit: int) -> None:
    """Score a row against the piece that starts at a kernel of this unit, and finish the units that end in it."""
    scratch, lane, last = batch.scratch, row % LANES, min(first + _PIECE, kernels.size)
    cells, seen = (
        as_integers(scratch + _CELLS) + 2 * kernels.features * lane,
        as_integers(scratch + _SEEN)[lane],
    )
    for k in range(first, last, BLOCK):
        distances = scratch + _DISTANCES + (k - first) // 4
        sum_distances(kernels.centres + 2 * k * kernels.features, cells, seen, kernels.penalties, distances)
    while first < last:
        stop = min(kernels.starts[unit + 1], last)
        scores = batch.scores + row * batch.score_stride + first if batch.score_stride else scratch
        _add_scores(kernels, scratch, lane, first, stop, scores)
        if stop == kernels.starts[unit + 1]:
            batch.totals[unit * batch.unit_stride + row] = scratch[_TOPS + lane] + math.log(
                scratch[_SUMS + lane]
            )
            scratch[_TOPS + lane], scratch[_SUMS + lane] = -math.inf, 0.0
        first, unit = stop, unit + 1


@Kernel
def score(kernels: Kernels, batch: Batch) -> None:
    """Write the log-ratio to the marginals of each weighted kernel, and of each unit's sum of them."""
    scratch = batch.scratch
    for start in range(0, batch.rows, LANES):
        stop, unit = min(start + LANES, batch.rows), 0
        store(scratch + _TOPS, splat(-math.inf))
        store(scratch + _SUMS, splat(0.0))
        for lane in range(stop - start):
            codes = batch.codes + (start + lane) * batch.row_stride
            cells = as_integers(scratch + _CELLS) + 2 * kernels.features * lane
            as_integers(scratch + _SEEN)[lane] = _list_cells(kernels, codes, batch.column_stride, cells)
        for first in range(0, kernels.size, _PIECE):
            while kernels.starts[unit + 1] <= first:
                unit += 1
            for row in range(start, stop):
                _score_piece(kernels, batch, row, first, unit)


@Kernel
def density(frame: Frame, step: Step) -> None:
    """Write each unit's density, from the tile that `locating.locate` left at ``stride`` in the memory.

    The step's own memory holds a `Batch` in its first vector, then the totals and the scratch.
    """
    kernels, tile, memory = _as_kernels(step.option), frame.memory + step.stride, frame.memory + step.memory
    batch, totals = _as_batch(memory), memory + LANES
    batch.rows, batch.codes, batch.row_stride, batch.column_stride = frame.live, codes_of(tile), 1, LANES
    batch.totals, batch.unit_stride = totals, LANES
    batch.scratch, batch.score_stride = totals + step.width * LANES, 0
    call(kernels.score, kernels, batch)
    marginal, rest, one = (load(tile), load(tile + LANES)), wide.exp(splat(kernels.log_rest)), splat(1.0)
    for unit in range(step.width):
        near = wide.exp(load(totals + unit * LANES) + kernels.log_share)
        write(frame, step.out + unit, wide.product(wide.blend(near, one, rest, one), marginal))
