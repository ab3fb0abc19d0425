"""The compiled search for the bins of rows, with which a forest and a kernel density both start.

It leaves a *tile*: the marginal density of 32 rows as a wide number, then a vector of codes for each feature.
"""

import math
from typing import Any, Final

from numba import types
from numba.extending import intrinsic

from credalpc.engine.frame import Frame, Step
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES, Vector, load, maximum, splat, store, where
from credalpc.engine.structs import Integers, Reals, Record, SmallIntegers
from credalpc.engine.wide import exp
from credalpc.model.leaves.nested import FARTHEST


class Locator(Record):
    """The arrays of some `Bins`, and the tiles to fill."""

    features: int
    offsets: Integers
    edges: Reals
    tails: Reals
    log_densities: Reals
    shifts: Integers  # added to each feature's codes
    batch: int  # the tiles that are prepared at once
    tile_size: int


class Located(Record):
    """Rows outside a program, with room for their codes and their marginal log-densities."""

    rows: int
    data: Reals
    codes: SmallIntegers
    logs: Reals
    scratch: Reals  # three vectors


_DENSITY_SIZE: Final = 2 * LANES


def tile_size(features: int) -> int:
    return _DENSITY_SIZE + (features + 1) * LANES // 2


def casting(kind: Any) -> Any:
    """A function with which a kernel takes an address or a pointer for one of this kind."""

    def typed(context: Any, source: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            cast = builder.inttoptr if isinstance(source, types.Integer) else builder.bitcast
            return cast(arguments[0], context.get_value_type(kind))

        return kind(source), lower

    return intrinsic(typed)


_as_locator = casting(Locator.numba_type)
as_small, as_integers = (casting(types.CPointer(kind)) for kind in (types.int32, types.int64))


@inline
def place_in_batch(frame: Frame, batch: int) -> int:
    return (frame.row - frame.first_row) // LANES % batch


@inline
def batch_rows(frame: Frame, batch: int) -> int:
    """How many rows to prepare now: none, unless this tile starts a batch."""
    left = frame.first_row + frame.rows - frame.row
    return 0 if place_in_batch(frame, batch) else min(left, batch * LANES)


@inline
def codes_of(tile: Reals) -> SmallIntegers:
    """A vector of bins per feature, -1 where missing. Feature -1, a cell's, stops a row in the same way."""
    return as_small(tile + _DENSITY_SIZE) + LANES


@inline
def _search(locator: Locator, feature: int, source: Reals, stride: int, live: int, scratch: Reals) -> Vector:
    """The log-densities of a feature's cells. Their codes are left in the second vector of the scratch space."""
    first, tail, found = locator.offsets[feature], locator.tails[feature], as_integers(scratch + LANES)
    length, edges = locator.offsets[feature + 1] - first, locator.edges + first
    store(scratch, splat(math.nan))
    for lane in range(live):
        scratch[lane] = source[lane * stride]
    values = load(scratch)
    if tail > 0:
        beyond = maximum(maximum(edges[0] - values, values - edges[length - 2]), 0.0) / tail
        store(scratch + LANES, splat(0.0))
        # All lanes take each step of the search together, so that nothing waits and nothing branches.
        while length > 1:
            half = length >> 1
            for lane in range(live):
                found[lane] += half * (edges[found[lane] + half - 1] < scratch[lane])
            length -= half
    else:
        known = (values >= 0) & (values < length)
        beyond = where(known, 0.0, math.inf)
        store(scratch, where(known, values, 0.0))
        for lane in range(live):
            found[lane] = int(scratch[lane])
    store(scratch, where(values == values, 1.0, 0.0))
    logs, shift = locator.log_densities + first, locator.shifts[feature]
    for lane in range(live):
        found[lane], scratch[lane] = (found[lane] + shift) | -int(scratch[lane] == 0), logs[found[lane]]
    return where(values == values, load(scratch) - beyond, 0.0)


@Kernel
def locate(frame: Frame, step: Step) -> None:
    """Fill a batch of tiles. An operand of -1 is a feature that counts as missing; spare lanes get a density of 0."""
    locator, stride = _as_locator(step.option), frame.row_stride
    rows, found = batch_rows(frame, locator.batch), as_integers(frame.scratch + LANES)
    for start in range(0, rows, LANES):
        tile, live = frame.memory + step.memory + start // LANES * locator.tile_size, min(LANES, rows - start)
        data, codes = frame.data + (frame.row - frame.first_row + start) * stride, codes_of(tile)
        for lane in range(LANES):
            tile[lane] = 0.0 if lane < live else -math.inf
        for index in range(-LANES, locator.features * LANES):
            codes[index] = -1
        for feature in range(locator.features):
            if step.operands[feature] >= 0 and frame.columns[step.operands[feature]] >= 0:
                source = data + frame.columns[step.operands[feature]] * frame.column_stride
                store(tile, load(tile) + _search(locator, feature, source, stride, live, frame.scratch))
                for lane in range(live):
                    codes[feature * LANES + lane] = found[lane]
        density = load(tile)
        if frame.inputs:
            density = where(density > -math.inf, maximum(density, FARTHEST), density)
        mantissa, exponent = exp(density)
        store(tile, mantissa)
        store(tile + LANES, exponent)


@Kernel
def locate_rows(locator: Locator, rows: Located) -> None:
    """The same search for a matrix with a column for each feature."""
    width, found = locator.features, as_integers(rows.scratch + LANES)
    for start in range(0, rows.rows, LANES):
        live, total = min(LANES, rows.rows - start), splat(0.0)
        for feature in range(width):
            total += _search(locator, feature, rows.data + start * width + feature, width, live, rows.scratch)
            for lane in range(live):
                rows.codes[(start + lane) * width + feature] = found[lane]
        store(rows.scratch, total)
        for lane in range(live):
            rows.logs[start + lane] = rows.scratch[lane]
