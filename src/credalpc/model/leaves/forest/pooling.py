"""The precise mean of a forest's trees, for each class.

A batch of tiles goes through one group of trees after another, so that the trees stay in the cache.
"""

from typing import Final

from credalpc.engine.frame import Frame, Step, read
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES, Vector, any_lane, fma, load, splat, store, where
from credalpc.engine.structs import Reals, SmallIntegers
from credalpc.engine.wide import plain
from credalpc.model.leaves.forest.record import Forest, hand_in, opened, position
from credalpc.model.leaves.forest.trunks import descend
from credalpc.model.leaves.locating import as_small, batch_rows, codes_of, place_in_batch

SHELF: Final = LANES * (LANES + 1)


@inline
def _add_cell(forest: Forest, row: int, masses: Reals, totals: Reals) -> None:
    certain = forest.certain[row]
    for code in range(max(certain, 0), certain + 1 if certain >= 0 else forest.classes):
        probability = forest.probabilities[row * forest.classes + code]
        store(totals + code * LANES, fma(probability, load(masses), load(totals + code * LANES)))


@inline
def _places(forest: Forest, memory: Reals, tile: Reals, tree: int, feature: int) -> Vector:
    """Where a tree puts each lane's value of a feature, worked out on first use."""
    vectors = memory + forest.at_positions
    known = as_small(vectors + forest.features * LANES)
    if not known[feature]:
        known[feature], codes = 1, codes_of(tile) + feature * LANES
        positions, shuffling = forest.positions + tree * forest.categories, forest.shuffled[feature] + 1
        for lane in range(LANES):
            vectors[feature * LANES + lane] = position(int(codes[lane]), positions, shuffling)
    return load(vectors + feature * LANES)


@inline
def _pour(forest: Forest, memory: Reals, tile: Reals, tree: int) -> None:
    """Pass the first shelf's first masses down the whole tree, wherever some lane can go.

    Rows with missing cells reach so many nodes that a tile shares most of them. Each depth has a shelf of
    waiting nodes: their masses, the nodes, and their number. Half a shelf is taken at a time, which bounds
    the memory and still leaves the processor independent work.
    """
    nodes, weight, gain = forest.nodes, forest.weight, forest.gain
    cells, splits = as_small(memory + forest.at_lanes), as_small(memory + forest.at_lanes) + LANES
    for feature in range(forest.features):
        as_small(memory + forest.at_positions + forest.features * LANES)[feature] = 0
    waiting, depth = as_small(memory + forest.at_shelves + LANES * LANES), 0
    waiting[0], waiting[LANES] = forest.starts[tree], 1
    while depth >= 0:
        shelf = memory + forest.at_shelves + depth * SHELF
        waiting, below = as_small(shelf + LANES * LANES), as_small(shelf + SHELF + LANES * LANES)
        stop = waiting[LANES]
        waiting[LANES], found, count = max(stop - LANES // 2, 0), 0, 0
        for index in range(waiting[LANES], stop):
            cells[found] = splits[index - waiting[LANES] - found] = index
            found += nodes[3 * waiting[index]] < 0
        for index in range(found):
            _add_cell(
                forest,
                nodes[3 * waiting[cells[index]] + 2],
                shelf + cells[index] * LANES,
                tile + forest.totals,
            )
        for index in range(stop - waiting[LANES] - found):
            own, masses = nodes + 3 * waiting[splits[index]], load(shelf + splits[index] * LANES)
            places = _places(forest, memory, tile, tree, own[0])
            for side in range(2):
                child, taken = own[2] + side, places > own[1] if side else places <= own[1]
                part = masses * where(
                    places < 0, weight[child], where(taken, weight[child] * gain[child], 0.0)
                )
                store(shelf + SHELF + count * LANES, part)
                below[count] = child
                count += any_lane(part > 0)
        below[LANES] = count
        depth += 1 if count else 0 if waiting[LANES] else -1


@inline
def _collect(forest: Forest, memory: Reals, tile: Reals, at: SmallIntegers, live: int, weight: float) -> bool:
    """Add the outcomes in one tree to the totals. Leave the forks' masses on the first shelf, if there are any."""
    forks, totals, outcomes, reach = (
        memory + forest.at_shelves,
        tile + forest.totals,
        forest.outcomes,
        forest.reach,
    )
    store(forks, splat(0.0))
    for lane in range(live):
        if at[lane] >= 0:
            forks[lane] = weight
            continue
        outcome = -2 - at[lane]
        kind, mass = outcomes[outcome], weight * reach[outcome]
        if kind >= 0:
            totals[kind + lane] += mass
            continue
        for code in range(forest.classes):
            totals[code * LANES + lane] += mass * forest.probabilities[~kind * forest.classes + code]
    return bool(any_lane(load(forks) > 0))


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
            live = min(LANES, rows - start)
            ends = descend(forest, memory, tile, live, group[0], group[1] - group[0])
            for tree in range(group[0], group[1]):
                at = ends + (tree - group[0]) * LANES
                if _collect(forest, memory, tile, at, live, step.reals[tree]):
                    _pour(forest, memory, tile, tree)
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
