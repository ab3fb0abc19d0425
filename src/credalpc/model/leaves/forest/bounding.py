"""The ends of each of a forest's trees, under contamination or the imprecise Dirichlet model.

A tile's trunks are traced once and kept, so that a search only multiplies them out, in vector lanes. Forks
are listed breadth first on a tape, and evaluated lane by lane. A branch that is skipped counts as 0.
"""

import math
from typing import Final

from credalpc.engine.frame import Frame, Step, read
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES, Mask, Vector, fma, load, minimum, splat, store, where
from credalpc.engine.structs import Reals, SmallIntegers
from credalpc.engine.wide import plain
from credalpc.model.leaves.forest.walking import (
    Forest,
    as_integers,
    as_small,
    codes_of,
    hand_in,
    opened,
    position,
)

# The vectors kept for each tree. One per class follows, with the probabilities in each lane's cell.
_COUNT, _INVERSE, _LOW, _HIGH, _FORK, _FORK_COMPANION = (index * LANES for index in range(6))
TREE_VECTORS: Final = 6
# A fork is listed as its tree, lane and first node; the start and the length of its tape, -1 if that is not
# kept; and whether it repeats the fork before it.
FORK_FIELDS: Final = 6


@inline
def _follow(
    forest: Forest, codes: SmallIntegers, tree: int, at: SmallIntegers, live: int, path: Reals
) -> int:
    """Leave the end of each lane's trunk in ``at``, and return the length of the longest way.

    All lanes take a step in turn, so that their cache misses overlap. Each round leaves a
    vector of the weights taken, -1 in the lanes that have stopped, and if the forest is ``counting`` one of
    the nodes' counts.
    """
    nodes, positions, shuffling = forest.nodes, forest.positions + tree * forest.categories, forest.categories
    moving, later = as_integers(at + LANES), as_integers(at + LANES) + LANES
    weight, count, counting, rounds = forest.weight, forest.count, forest.counting, -1
    for lane in range(LANES):
        moving[lane] = forest.starts[tree] * LANES + lane
    while live:
        store(path, splat(-1.0))
        kept = 0
        for index in range(live):
            lane, node = moving[index] % LANES, moving[index] // LANES
            own = nodes + 3 * node
            code = position(int(codes[own[0] * LANES + lane]), positions, shuffling)
            child = own[2] + (code > own[1])
            at[lane], later[kept] = node, child * LANES + lane
            kept += code >= 0
        for index in range(kept):
            lane = later[index] % LANES
            path[lane] = weight[later[index] // LANES]
            if counting:
                path[LANES + lane] = count[at[lane]]
        moving, later, live, rounds, path = later, moving, kept, rounds + 1, path + (LANES << counting)
    return rounds


@inline
def _spread(forest: Forest, node: int, totals: Reals) -> None:
    """Write a cell's class probabilities in one lane of some zeros."""
    row = forest.nodes[3 * node + 2]
    if forest.certain[row] >= 0:
        totals[forest.certain[row] * LANES] = 1.0
    else:
        probabilities = forest.probabilities + row * forest.classes
        for code in range(forest.classes):
            totals[code * LANES] = probabilities[code]


@inline
def _unfold(forest: Forest, memory: Reals, tree: int, lane: int, node: int, tape: SmallIntegers) -> int:
    """List a fork breadth first, each node as four times its number plus its active children."""
    codes, nodes = codes_of(memory + forest.at_tiles) + lane, forest.nodes
    positions, shuffling = forest.positions + tree * forest.categories, forest.categories
    tape[0], index, size = node, 0, 1
    while index < size:
        node = tape[index]
        own = nodes + 3 * node
        code = position(int(codes[own[0] * LANES]), positions, shuffling)
        child, children = own[2] + (code > own[1]), 2 * (own[0] >= 0) - (code >= 0)
        tape[index], tape[size], tape[size + 1] = 4 * node + children, child, child + 1
        index, size = index + 1, size + children
    return size


@inline
def _own(forest: Forest, memory: Reals, tree: int) -> Reals:
    return memory + forest.at_trees + tree * (TREE_VECTORS + forest.classes) * LANES


@inline
def _repeats(vectors: Reals, lane: int, count: int) -> bool:
    """Whether a lane of some vectors equals the lane before it, as when many samples are drawn for one row."""
    index = 0
    while lane and index < count and vectors[index * LANES] == vectors[index * LANES - 1]:
        index += 1
    return index == count


@Kernel
def trace(frame: Frame, step: Step) -> None:
    """Keep each trunk, the cell at its end, and as many forks as there is room for."""
    forest, memory = opened(frame, step)
    at, tape = as_small(memory + forest.at_lanes), as_small(memory + forest.at_tape)
    forks, depths = as_small(memory + forest.at_forks), as_small(memory + forest.at_depths)
    codes, path, listed, used = codes_of(memory + forest.at_tiles), memory + forest.at_paths, 0, 0
    for tree in range(forest.trees):
        depths[tree] = _follow(forest, codes, tree, at, frame.live, path)
        path, own = path + depths[tree] * (LANES << forest.counting), _own(forest, memory, tree)
        for vector in range(TREE_VECTORS + forest.classes):
            store(own + vector * LANES, splat(0.0))
        for lane in range(frame.live):
            node = at[lane]
            own[_INVERSE + lane] = forest.inverse[node]
            if forest.nodes[3 * node] < 0:
                own[_COUNT + lane] = forest.count[node] if forest.counting else 1.0
                _spread(forest, node, own + TREE_VECTORS * LANES + lane)
                continue
            fork, own[_COUNT + lane] = forks + FORK_FIELDS * listed, -1.0
            fork[0], fork[1], fork[2], fork[3], fork[4], fork[5] = tree, lane, node, used, -1, 0
            listed += 1
            if _repeats(codes + lane, lane, forest.features):
                fork[3], fork[4], fork[5] = fork[3 - FORK_FIELDS], fork[4 - FORK_FIELDS], 1
            elif used + forest.starts[tree + 1] - forest.starts[tree] <= forest.room:
                fork[4] = _unfold(forest, memory, tree, lane, node, tape + used)
                used += fork[4]
    depths[forest.trees] = listed
    # No gamble has been seen for these rows yet.
    store(memory + forest.at_gamble, splat(math.nan))


@inline
def _odds(frame: Frame, step: Step) -> tuple[Vector, Vector]:
    """A node with a count of n gives its set the share ``free / (free + n * held)``."""
    if step.unit < 0:
        return splat(0.0), splat(1.0)
    level = load(frame.level)
    return level, frame.stiffness[step.unit] * (1.0 - level)


@inline
def _shares(free: Vector, held: Vector) -> tuple[Vector, Vector]:
    scale = 1.0 / (free + held)
    return where(free > 0, held * scale, 1.0), where(free > 0, free * scale, 0.0)


@Kernel
def scale_trunks(frame: Frame, step: Step) -> None:
    """The least and the most by which each trunk multiplies what is at its end, at each lane's level."""
    forest, memory = opened(frame, step)
    level, held = _odds(frame, step)
    kept, free = _shares(level, held)
    path, depths = memory + forest.at_paths, as_small(memory + forest.at_depths)
    for tree in range(forest.trees):
        own = _own(forest, memory, tree)
        low = high = load(own + _INVERSE)
        for _ in range(depths[tree]):
            weight = load(path)
            if forest.counting:
                kept, free = _shares(level, held * load(path + LANES))
            least = kept * weight
            low, high = where(weight < 0, low, low * least), where(weight < 0, high, high * (least + free))
            path = path + (LANES << forest.counting)
        store(own + _LOW, low)
        store(own + _HIGH, high)


@inline
def _update(place: Reals, value: Vector, changed: Mask) -> Mask:
    changed |= load(place) != value
    store(place, value)
    return changed


@Kernel
def set_gamble(frame: Frame, step: Step) -> None:
    """Per class the operand, negated for an upper end, and its companion; then the least such pair.

    The `_odds` follow, and last which lanes differ from the pass before: a search leaves many as they were.
    """
    forest, memory = opened(frame, step)
    place, least, partner = memory + forest.at_gamble, splat(math.inf), splat(0.0)
    changed = least < 0
    for code in range(forest.classes):
        value = plain(read(frame, step.operands[code])) * step.end
        companion = plain(read(frame, step.operands[code] + frame.companion * step.carries))
        least, partner = minimum(value, least), where(value < least, companion, partner)
        changed = _update(place + LANES, companion, _update(place, value, changed))
        place = place + 2 * LANES
    store(place, least)
    store(place + LANES, partner)
    level, held = _odds(frame, step)
    store(place + 3 * LANES, held)
    store(place + 4 * LANES, where(_update(place + 2 * LANES, level, changed), 1.0, 0.0))


@inline
def _fold(forest: Forest, tape: SmallIntegers, size: int, gamble: Reals, values: Reals) -> None:
    """Leave a fork's lower end and its companion at the start of ``values``."""
    nodes, weight, gain, classes, counting = (
        forest.nodes,
        forest.weight,
        forest.gain,
        forest.classes,
        forest.counting,
    )
    last = gamble + 2 * classes * LANES
    level, held = last[2 * LANES], last[3 * LANES]
    kept, free = (held / (level + held), level / (level + held)) if level > 0 else (1.0, 0.0)
    first = size
    for index in range(size - 1, -1, -1):
        node, children = tape[index] >> 2, tape[index] & 3
        if counting and level > 0:
            free = level / (level + held * forest.count[node])
            kept = free * held * forest.count[node] / level
        if children:
            first -= children
            both, child = children - 1, tape[first] >> 2
            scale = gain[child] * (1 - both) + both
            a, b = values[2 * first] * scale, values[2 * (first + both)] * both
            c, d = values[2 * first + 1] * scale, values[2 * (first + both) + 1] * both
            lean = free * (a <= b)
            left, right = kept * weight[child] + lean, kept * weight[child + both] + (free - lean)
            value, companion = left * a + right * b, left * c + right * d
        else:
            row = nodes[3 * node + 2]
            code = forest.certain[row]
            if code >= 0:
                value, companion = gamble[2 * code * LANES], gamble[(2 * code + 1) * LANES]
            else:
                value = companion = 0.0
                for code in range(classes):
                    probability = forest.probabilities[row * classes + code]
                    value += probability * gamble[2 * code * LANES]
                    companion += probability * gamble[(2 * code + 1) * LANES]
            value, companion = kept * value + free * last[0], kept * companion + free * last[LANES]
        values[2 * index], values[2 * index + 1] = value, companion


@Kernel
def lower_forks(frame: Frame, step: Step) -> None:
    """The lower end of each fork. One that was not kept is listed anew, so memory stays bounded."""
    forest, memory = opened(frame, step)
    values, changed = memory + forest.at_values, memory + forest.at_gamble + (2 * forest.classes + 4) * LANES
    for index in range(as_small(memory + forest.at_depths)[forest.trees]):
        fork = as_small(memory + forest.at_forks) + FORK_FIELDS * index
        tree, lane, size = int(fork[0]), int(fork[1]), int(fork[4])
        tape = as_small(memory + forest.at_tape) + (forest.room if size < 0 else fork[3])
        if not changed[lane]:
            continue
        own, gamble = _own(forest, memory, tree) + lane, memory + forest.at_gamble + lane
        if fork[5] and _repeats(gamble, lane, 2 * forest.classes + 3):
            own[_FORK], own[_FORK_COMPANION] = own[_FORK - 1], own[_FORK_COMPANION - 1]
            continue
        if size < 0:
            size = _unfold(forest, memory, tree, lane, fork[2], tape)
        _fold(forest, tape, size, gamble, values)
        own[_FORK], own[_FORK_COMPANION] = values[0], values[1]


@Kernel
def lower_trees(frame: Frame, step: Step) -> None:
    """One end of each tree: that of the cell or fork, times the end of the trunk that its sign calls for."""
    forest, memory = opened(frame, step)
    gamble, tile = memory + forest.at_gamble, memory + forest.at_tiles
    last = gamble + 2 * forest.classes * LANES
    level, held = load(last + 2 * LANES), load(last + 3 * LANES)
    kept, free = _shares(level, held)
    for tree in range(forest.trees):
        own, value, companion = _own(forest, memory, tree), splat(0.0), splat(0.0)
        for code in range(forest.classes):
            probability = load(own + (TREE_VECTORS + code) * LANES)
            value = fma(probability, load(gamble + 2 * code * LANES), value)
            companion = fma(probability, load(gamble + (2 * code + 1) * LANES), companion)
        count = load(own + _COUNT)
        if forest.counting:
            kept, free = _shares(level, held * abs(count))
        value = where(count < 0, load(own + _FORK), fma(kept, value, free * load(last)))
        companion = where(
            count < 0, load(own + _FORK_COMPANION), fma(kept, companion, free * load(last + LANES))
        )
        trunk = where(value < 0, load(own + _HIGH), load(own + _LOW))
        hand_in(frame, tile, step.out + tree, value * trunk * step.end)
        if step.carries:
            hand_in(frame, tile, step.out + tree + frame.companion, companion * trunk)
