"""The precise mean of a forest's trees, for each class.

A batch of tiles goes through one group of trees after another, so that the trees stay in the cache.
"""

from typing import Final

from credalpc.engine.frame import Frame, Step, read
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES, fma, load, splat, store
from credalpc.engine.structs import Reals, SmallIntegers
from credalpc.engine.wide import plain
from credalpc.model.leaves.forest.forks import HALF, SLOT_MASK
from credalpc.model.leaves.forest.record import Forest, hand_in, opened, position
from credalpc.model.leaves.forest.trunks import SPLIT_FIELDS, descend
from credalpc.model.leaves.locating import as_integers, batch_rows, codes_of, place_in_batch

# The parts of `_pour`'s memory, each of `Forest.most` words. Each list of targets is followed by their masses.
_WAITING, _FOUND, _REACHED = 0, 2, 4
POUR_PARTS: Final = 6
# Neither a split nor a cell.
_NOTHING: Final = -1 << HALF


@inline
def _add(forest: Forest, totals: Reals, target: int, mass: float) -> None:
    """Add a cell to one lane's totals."""
    kind, mass = forest.outcomes[-2 - target], mass * forest.reach[-2 - target]
    if kind >= 0:
        totals[kind] += mass
    else:
        for code in range(forest.classes):
            totals[code * LANES] += mass * forest.probabilities[~kind * forest.classes + code]


@inline
def _branch(forest: Forest, codes: SmallIntegers, work: Reals, size: int) -> None:
    """Find the two targets of each waiting split; the second is `_NOTHING` if the row observes the feature."""
    splits, parts, positions, shuffling = forest.splits, forest.parts, forest.positions, forest.categories
    waiting, masses = as_integers(work + _WAITING * forest.most), work + (_WAITING + 1) * forest.most
    found, divided = as_integers(work + _FOUND * forest.most), work + (_FOUND + 1) * forest.most
    for index in range(size):
        target, order = waiting[index] >> HALF, waiting[index] & SLOT_MASK
        split = splits + target
        code = position(int(codes[split[0]]), positions + order, shuffling)
        missing = code >> 63
        own = parts + (2 + target // (SPLIT_FIELDS // 2) & missing)
        found[2 * index] = (split[2 + (code > split[1])] << HALF) + order
        found[2 * index + 1] = ((split[3] | ~missing) << HALF) + order
        divided[2 * index], divided[2 * index + 1] = masses[index] * own[0], masses[index] * own[1]


@inline
def _pour(forest: Forest, codes: SmallIntegers, work: Reals, size: int, totals: Reals) -> None:
    """Pass one row's masses from the waiting splits down to the cells, a depth at a time.

    An entry has a target in its upper half, and in its lower where the tree's positions start.
    """
    waiting, found = as_integers(work + _WAITING * forest.most), as_integers(work + _FOUND * forest.most)
    reached, most, cells = as_integers(work + _REACHED * forest.most), forest.most, 0
    while size:
        _branch(forest, codes, work, size)
        count, size = 2 * size, 0
        for index in range(count):
            entry, mass = found[index], found[most + index]
            waiting[size], waiting[most + size], reached[cells], reached[most + cells] = (
                entry,
                mass,
                entry,
                mass,
            )
            size, cells = size + (entry >= 0), cells + (entry < _NOTHING)
    for index in range(cells):
        _add(forest, totals, reached[index] >> HALF, work[(_REACHED + 1) * most + index])


@inline
def _collect(
    forest: Forest, memory: Reals, tile: Reals, live: int, first: int, stop: int, weights: Reals
) -> None:
    """Add a group of trees to a tile's totals."""
    at, totals, forked = descend(forest, memory, tile, live, first, stop - first), tile + forest.totals, 0
    for tree in range(first, stop):
        own = at + (tree - first) * LANES
        for lane in range(live):
            if own[lane] >= 0:
                forked |= 1 << lane
            else:
                _add(forest, totals + lane, own[lane], weights[tree])
    work = memory + forest.at_pour
    for lane in range(live if forked else 0):
        size = 0
        for tree in range(first, stop if forked >> lane & 1 else first):
            target = at[(tree - first) * LANES + lane]
            as_integers(work)[size] = (target << HALF) + tree * forest.categories
            work[forest.most + size] = weights[tree]
            size += target >= 0
        _pour(forest, codes_of(tile) + lane, work, size, totals + lane)


@Kernel
def pool(frame: Frame, step: Step) -> None:
    """For a batch of rows, the mean of the trees under the weights ``step.reals``, for each class."""
    forest, memory = opened(frame, step)
    rows, group = batch_rows(frame, forest.batch), forest.groups
    while rows and group[0] < forest.trees:
        for start in range(0, rows, LANES):
            tile = memory + start // LANES * forest.tile_size
            for code in range(forest.classes * (group[0] == 0)):
                store(tile + forest.totals + code * LANES, splat(0.0))
            _collect(forest, memory, tile, min(LANES, rows - start), group[0], group[1], step.reals)
        group = group + 1


@Kernel
def weigh_pool(frame: Frame, step: Step) -> None:
    """The pooled expectation of the operands, one for each class."""
    forest, memory = opened(frame, step)
    tile = memory + place_in_batch(frame, forest.batch) * forest.tile_size
    for part in range(1 + step.carries):
        total, offset = splat(0.0), part * frame.companion
        for code in range(forest.classes):
            value = plain(read(frame, step.operands[code] + offset))
            total = fma(value, load(tile + forest.totals + code * LANES), total)
        hand_in(frame, tile, step.out + offset, total)
