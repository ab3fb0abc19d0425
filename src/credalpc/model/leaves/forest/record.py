"""What the forest's kernels share.

A row's *trunk* in a tree is its path from the root to a cell, or to the first split on a feature that it does
not observe; what hangs below that is a *fork*. A branch that a row cannot take is never visited. Values are
plain floats, relative to the row's marginal density.
"""

from typing import Any, Final

from credalpc.engine.frame import Frame, Step, write
from credalpc.engine.kernel import inline
from credalpc.engine.simd import LANES, Vector, load
from credalpc.engine.structs import Integers, Reals, Record, SmallIntegers
from credalpc.engine.wide import normalized
from credalpc.model.leaves.locating import casting

# Added to the code of a category whose position is looked up in each tree.
SHUFFLED: Final = 1 << 30
# The sets of the splits: the whole simplex, the same at a share that falls with the count, or listed intervals.
WHOLE, COUNTED, LISTED = range(3)
# The sets of the cells: the whole simplex, total variation, two listed ends, or whatever Python says.
CORNER, MOVED, PAIRED, FOREIGN = range(4)


class Forest(Record):
    """A forest's arrays, then where its numbers are, counted from the start of its steps' memory."""

    trees: int
    features: int
    classes: int
    starts: Integers
    nodes: SmallIntegers
    parents: SmallIntegers
    spans: SmallIntegers
    positions: SmallIntegers
    categories: int  # in a row of ``positions``
    shuffled: Integers
    weight: Reals  # of the branch into each node
    count: Reals
    gain: Reals
    inverse: Reals
    probabilities: Reals
    certain: SmallIntegers  # per row of probabilities, its one class, or -1
    most: int  # above the nodes in any group of trees whose forks are listed together

    # For `trunks.descend`.
    splits: SmallIntegers
    roots: SmallIntegers  # a target for each tree
    crowns: SmallIntegers
    crown_starts: Integers
    groups: Integers  # the first tree of each group, then the number of trees
    batch: int
    tile_size: int
    at_targets: int
    at_queue: int

    # For `pooling` alone.
    outcomes: SmallIntegers  # where the one class's totals start, or the inverted row of probabilities
    reach: Reals  # per outcome, the product of weight times gain from the root down
    parts: Reals  # two ones, then for each split the share of its marginal mass on either side
    totals: int  # within a tile
    at_pour: int

    # For `bounding` alone.
    split_nodes: SmallIntegers
    split_sets: int
    links: Reals  # per node its parent and depth as small integers, its weight, and what `weight_range` takes
    link_size: int
    cell_sets: int
    delta: float
    ends: Reals  # per row of probabilities, the members with the most of the first class and of the second
    unfold: int  # the addresses of kernels
    fold: int
    together: int  # the trees whose forks are listed together
    room: int  # for keeping those lists
    fixable: int  # the number of nodes, or 0 if they are too many for `bounding._fix`
    at_fixed: int
    at_state: int
    at_trees: int
    at_paths: int
    at_forks: int
    at_tape: int


_as_forest = casting(Forest.numba_type)


@inline
def opened(frame: Frame, step: Step) -> tuple[Forest, Reals]:
    """A step's forest and its memory, which starts with the tiles."""
    return _as_forest(step.option), frame.memory + step.memory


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


# The rules of a sum, for numbers or for vectors of them. ``odds`` has the odds of a set to the weights, then
# 1 where the first of those is 0, and last the two `shares` of a sum that is not counted.
Odds = tuple[Any, Any, Any, Any, Any]


@inline
def shares(free: Any, held: Any, idle: Any) -> tuple[Any, Any]:
    """The shares of a sum's weights and of its set."""
    scale = 1.0 / (free + held + idle)
    return (held + idle) * scale, free * scale


@inline
def odds_at(free: float, held: float) -> Odds:
    idle = 1.0 * (free == 0)
    kept, share = shares(free, held, idle)
    return free, held, idle, kept, share


@inline
def weight_range(sets: int, odds: Odds, weight: Any, first: Any, second: Any) -> tuple[Any, Any]:
    """The least and the most weight of a branch.

    A set on two weights is an interval. If it is listed, ``first`` and ``second`` are its ends; if it is
    counted, ``first`` is the count.
    """
    kept, free = shares(odds[0], odds[1] * first, odds[2]) if sets == COUNTED else (odds[3], odds[4])
    least = kept * weight
    if sets == LISTED:
        return least + free * first, least + free * second
    return least, least + free
