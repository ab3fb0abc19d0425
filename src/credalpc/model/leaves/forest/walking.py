"""What the forest's compiled steps share: its record, and the bins of the rows.

These steps serve queries that weigh no variable but the class. A row's *trunk* in a tree is its path from
the root to a cell, or to the first split on a missing cell; what hangs below that is a *fork*. A branch that
a row cannot take is never visited. Values are plain floats, relative to the row's marginal density.
"""

import math
from typing import Any, Final

from numba import types
from numba.extending import intrinsic

from credalpc.engine.frame import Frame, Step, write
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES, Vector, load, maximum, splat, store, where
from credalpc.engine.structs import Integers, Reals, Record, SmallIntegers
from credalpc.engine.wide import exp, normalized
from credalpc.model.leaves.nested import FARTHEST

# Added to the code of a category whose position is looked up in each tree.
SHUFFLED: Final = 1 << 30
# A tile's record starts with its rows' density, a wide number. Their codes follow, as small integers.
DENSITY_SIZE: Final = 2 * LANES


class Forest(Record):
    """A forest's arrays, then where its numbers are, counted from the start of its steps' memory."""

    trees: int
    features: int
    classes: int
    starts: Integers
    nodes: SmallIntegers
    positions: SmallIntegers
    categories: int  # in a row of ``positions``
    shuffled: Integers
    offsets: Integers
    edges: Reals
    tails: Reals
    log_densities: Reals
    weight: Reals  # of the branch into each node
    count: Reals
    gain: Reals
    inverse: Reals
    probabilities: Reals
    certain: SmallIntegers  # per row of probabilities, its one class, or -1

    batch: int  # the tiles that are prepared at once
    tile_size: int
    at_tiles: int
    at_lanes: int  # three vectors for short lists
    at_values: int

    # For `pooling` alone.
    splits: SmallIntegers
    roots: SmallIntegers  # a target for each tree
    outcomes: SmallIntegers  # where the one class's totals start, or the inverted row of probabilities
    reach: Reals  # per outcome, the product of weight times gain from the root down
    crowns: SmallIntegers
    crown_starts: Integers
    groups: Integers  # the first tree of each group, then the number of trees
    totals: int  # within a tile's record
    at_targets: int
    at_queue: int
    at_positions: int

    # For `bounding` alone.
    counting: int  # whether a node's imprecision falls with its count
    room: int  # on the tape, before the part that is used over and over
    at_gamble: int
    at_tape: int
    at_trees: int
    at_depths: int
    at_forks: int
    at_paths: int


def casting(kind: Any) -> Any:
    def typed(context: Any, source: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            cast = builder.inttoptr if isinstance(source, types.Integer) else builder.bitcast
            return cast(arguments[0], context.get_value_type(kind))

        return kind(source), lower

    return intrinsic(typed)


_as_forest = casting(Forest.numba_type)
as_small, as_integers = casting(types.CPointer(types.int32)), casting(types.CPointer(types.int64))


@inline
def opened(frame: Frame, step: Step) -> tuple[Forest, Reals]:
    """A step's forest and its memory."""
    return _as_forest(step.option), frame.memory + step.memory


@inline
def place_in_batch(frame: Frame, forest: Forest) -> int:
    return (frame.row - frame.first_row) // LANES % forest.batch


@inline
def batch_rows(frame: Frame, forest: Forest) -> int:
    """How many rows to prepare now: none, unless this tile starts a batch."""
    left = frame.first_row + frame.rows - frame.row
    return 0 if place_in_batch(frame, forest) else min(left, forest.batch * LANES)


@inline
def codes_of(tile: Reals) -> SmallIntegers:
    """A vector of bins per feature, -1 where missing. Feature -1, a cell's, stops a row in the same way."""
    return as_small(tile + DENSITY_SIZE) + LANES


@inline
def _locate_feature(
    forest: Forest, feature: int, cells: Reals, live: int, found: Integers, tile: Reals
) -> None:
    first, tail, codes = forest.offsets[feature], forest.tails[feature], codes_of(tile) + feature * LANES
    last, edges, logs = (
        forest.offsets[feature + 1] - first - 1,
        forest.edges + first,
        forest.log_densities + first,
    )
    shift = SHUFFLED + forest.shuffled[feature] if forest.shuffled[feature] >= 0 else 0
    values, length = load(cells), last + 1
    if tail > 0:
        store(cells + LANES, splat(0.0))
        # All lanes take each step of the search together, so that nothing waits and nothing branches.
        while length > 1:
            half = length >> 1
            for lane in range(live):
                found[lane] += half * (edges[found[lane] + half - 1] < cells[lane])
            length -= half
        beyond = maximum(maximum(edges[0] - values, values - edges[last - 1]), 0.0) / tail
    else:
        known = (values >= 0) & (values <= last)
        beyond = where(known, 0.0, math.inf)
        store(cells, where(known, values, 0.0))
        for lane in range(live):
            found[lane] = int(cells[lane])
    store(cells, where(values == values, 1.0, 0.0))
    for lane in range(live):
        codes[lane] = (found[lane] + shift) | -int(cells[lane] == 0)
        cells[lane] = logs[found[lane]]
    store(tile, load(tile) + where(values == values, load(cells) - beyond, 0.0))


@Kernel
def locate(frame: Frame, step: Step) -> None:
    """Find the bins and the marginal density of a batch of rows. Spare lanes get a density of 0."""
    forest, memory = opened(frame, step)
    rows, stride, cells = batch_rows(frame, forest), frame.row_stride, frame.scratch
    for start in range(0, rows, LANES):
        tile, live = memory + forest.at_tiles + start // LANES * forest.tile_size, min(LANES, rows - start)
        for lane in range(LANES):
            tile[lane] = 0.0 if lane < live else -math.inf
        for index in range(-LANES, forest.features * LANES):
            codes_of(tile)[index] = -1
        for feature in range(forest.features):
            column = frame.columns[step.operands[feature]]
            source = (
                frame.data + (frame.row - frame.first_row + start) * stride + column * frame.column_stride
            )
            if column >= 0:
                store(cells, splat(math.nan))
                for lane in range(live):
                    cells[lane] = source[lane * stride]
                _locate_feature(forest, feature, cells, live, as_integers(cells + LANES), tile)
        density = load(tile)
        if frame.inputs:
            density = where(density > -math.inf, maximum(density, FARTHEST), density)
        mantissa, exponent = exp(density)
        store(tile, mantissa)
        store(tile + LANES, exponent)


@inline
def position(code: int, positions: SmallIntegers, shuffling: int) -> int:
    """Where one tree puts a code."""
    if shuffling:
        flagged = -(code >= SHUFFLED)
        return int(code + (flagged & (positions[flagged & (code - SHUFFLED)] - code)))
    return code


@inline
def hand_in(frame: Frame, tile: Reals, slot: int, value: Vector) -> None:
    """Write a value, times the rows' marginal density."""
    write(frame, slot, normalized(value * load(tile), load(tile + LANES)))
