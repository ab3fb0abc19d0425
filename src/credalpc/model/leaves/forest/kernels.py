"""The compiled steps of a forest, for queries that weigh no variable but the class.

A row's *trunk* in a tree is its path from the root to a cell, or to the first split on a missing cell.
Trunks are followed for a whole tile at once, so that their cache misses overlap, and evaluated in vector
lanes. What hangs below a missing cell is a *fork*: it is listed breadth first on a tape, and evaluated lane
by lane. A branch that a row cannot take is never visited, and counts as 0.

Values are plain floats, relative to the density of the row under the marginals alone.
"""

import math
from typing import Any, Final

from numba import types
from numba.extending import intrinsic

from credalpc.engine.frame import Frame, Step, read, write
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES, Vector, fma, load, maximum, minimum, splat, store, where
from credalpc.engine.structs import Integers, Reals, Record, SmallIntegers
from credalpc.engine.wide import exp, normalized, plain
from credalpc.model.leaves.nested import FARTHEST

# Added to the code of a category whose position is looked up in each tree.
_SHUFFLED: Final = 1 << 30
# The vectors kept for each tree. One per class follows, with the probabilities in each lane's cell.
_COUNT, _INVERSE, _LOW, _HIGH, _FORK, _FORK_COMPANION = (index * LANES for index in range(6))
TREE_VECTORS: Final = 6
# A fork is listed as its tree, lane, first node, and the start and length of its tape, or -1 if not kept.
FORK_FIELDS: Final = 5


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
    reach: Reals  # the product of weight times gain from the root down
    probabilities: Reals
    certain: SmallIntegers  # per row of probabilities, its one class, or -1

    counting: int  # whether a node's imprecision falls with its count
    room: int  # on the tape, before the part that is used over and over
    at_codes: int
    at_lanes: int  # small integers: each lane's node, the lanes that still move, and the number of forks
    at_density: int
    at_gamble: int
    at_values: int
    at_tape: int
    at_trees: int
    at_depths: int
    at_forks: int
    at_paths: int


def _casting(kind: Any) -> Any:
    def typed(context: Any, source: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            cast = builder.inttoptr if isinstance(source, types.Integer) else builder.bitcast
            return cast(arguments[0], context.get_value_type(kind))

        return kind(source), lower

    return intrinsic(typed)


_as_forest, _as_small = _casting(Forest.numba_type), _casting(types.CPointer(types.int32))


@inline
def _open(frame: Frame, step: Step) -> tuple[Forest, Reals]:
    return _as_forest(step.option), frame.memory + step.memory


@Kernel
def locate(frame: Frame, step: Step) -> None:
    """Find each cell's bin, -1 if it is missing, and each row's marginal density. Spare lanes get 0."""
    forest, memory = _open(frame, step)
    codes, logs = _as_small(memory + forest.at_codes), memory + forest.at_density
    for lane in range(LANES):
        # A cell's feature is -1, so it stops a row as a missing value does.
        codes[lane - LANES], logs[lane] = -1, 0.0 if lane < frame.live else -math.inf
    for feature in range(forest.features):
        cells, first, tail = (
            frame.tile + step.operands[feature] * LANES,
            forest.offsets[feature],
            forest.tails[feature],
        )
        last, edges = forest.offsets[feature + 1] - first - 1, forest.edges + first
        shift = _SHUFFLED + forest.shuffled[feature] if forest.shuffled[feature] >= 0 else 0
        for lane in range(frame.live):
            value, code, log = cells[lane], 0, -math.inf
            if tail > 0:
                length = last
                while length > 1:
                    half = length >> 1
                    code += half & -int(edges[code + half - 1] < value)
                    length -= half
                code += edges[code] < value
                log = min(value - edges[0], edges[last - 1] - value, 0.0) / tail
            elif 0 <= value <= last:
                code, log = int(value), 0.0
            logs[lane] += log + forest.log_densities[first + code] if value == value else 0.0
            codes[feature * LANES + lane] = code + shift if value == value else -1
    density = load(logs)
    if frame.inputs:
        density = where(density > -math.inf, maximum(density, FARTHEST), density)
    mantissa, exponent = exp(density)
    store(logs, mantissa)
    store(logs + LANES, exponent)


@inline
def _turn(
    node: SmallIntegers, codes: SmallIntegers, positions: SmallIntegers, shuffling: int
) -> tuple[int, int]:
    """Whether a lane's value settles the way on from a node, and the first child that it can take."""
    code = int(codes[node[0] * LANES])
    if shuffling:
        flagged = -(code >= _SHUFFLED)
        code += flagged & (positions[flagged & (code - _SHUFFLED)] - code)
    return int(code >= 0), node[2] + (code > node[1])


@inline
def _follow(forest: Forest, memory: Reals, tree: int, live: int, path: Reals, recording: bool) -> int:
    """Move each lane to the end of its trunk, and return the number of rounds that it took.

    If ``recording``, each round leaves a vector of the weights taken, -1 in the lanes that have stopped, and
    if the forest is ``counting`` one of the nodes' counts.
    """
    codes, at = _as_small(memory + forest.at_codes), _as_small(memory + forest.at_lanes)
    nodes, positions, shuffling = forest.nodes, forest.positions + tree * forest.categories, forest.categories
    moving, weight, count, counting, root = (
        at + LANES,
        forest.weight,
        forest.count,
        forest.counting,
        forest.starts[tree],
    )
    for lane in range(LANES):
        at[lane], moving[lane] = root, lane
    rounds = 0
    while live:
        if recording:
            store(path, splat(-1.0))
        kept = 0
        for index in range(live):
            lane = moving[index]
            node = at[lane]
            going, child = _turn(nodes + 3 * node, codes + lane, positions, shuffling)
            child = node + (-going & (child - node))
            at[lane], moving[kept] = child, lane
            kept += going
            if recording:
                path[lane] = weight[child] * going + (going - 1)
                if counting:
                    path[LANES + lane] = count[node]
        live, rounds, path = kept, rounds + 1, path + (LANES << counting)
    return rounds - 1


@inline
def _unfold(forest: Forest, memory: Reals, tree: int, lane: int, node: int, tape: SmallIntegers) -> int:
    """List a fork breadth first, each node as four times its number plus its active children."""
    codes, nodes = _as_small(memory + forest.at_codes) + lane, forest.nodes
    positions, shuffling = forest.positions + tree * forest.categories, forest.categories
    tape[0], index, size = node, 0, 1
    while index < size:
        node = tape[index]
        going, child = _turn(nodes + 3 * node, codes, positions, shuffling)
        children = 2 * (nodes[3 * node] >= 0) - going
        tape[index], tape[size], tape[size + 1] = 4 * node + children, child, child + 1
        index, size = index + 1, size + children
    return size


@inline
def _spread(forest: Forest, node: int, mass: float, totals: Reals) -> None:
    """Add a cell's class probabilities, times a mass, to one lane of the totals."""
    row = forest.nodes[3 * node + 2]
    if forest.certain[row] >= 0:
        totals[forest.certain[row] * LANES] += mass
    else:
        probabilities = forest.probabilities + row * forest.classes
        for code in range(forest.classes):
            totals[code * LANES] += mass * probabilities[code]


@Kernel
def pool(frame: Frame, step: Step) -> None:
    """The precise mean of the trees under the weights ``step.reals``, for each class."""
    forest, memory = _open(frame, step)
    at, tape = _as_small(memory + forest.at_lanes), _as_small(memory + forest.at_tape)
    totals, masses = memory + forest.at_gamble, memory + forest.at_values
    for code in range(forest.classes):
        store(totals + code * LANES, splat(0.0))
    for tree in range(forest.trees):
        _follow(forest, memory, tree, frame.live, totals, tree < 0)
        for lane in range(frame.live):
            node = at[lane]
            masses[0] = step.reals[tree] * forest.reach[node]
            if forest.nodes[3 * node] < 0:
                _spread(forest, node, masses[0], totals + lane)
                continue
            size = 1
            for index in range(_unfold(forest, memory, tree, lane, node, tape)):
                children = tape[index] & 3
                if children == 0:
                    _spread(forest, tape[index] >> 2, masses[index], totals + lane)
                    continue
                first = tape[size] >> 2
                gain = forest.gain[first] * (2 - children) + (children - 1)
                masses[size] = masses[index] * forest.weight[first] * gain
                masses[size + 1] = masses[index] * forest.weight[first + children - 1]
                size += children


@inline
def _hand_in(frame: Frame, density: Reals, slot: int, value: Vector) -> None:
    write(frame, slot, normalized(value * load(density), load(density + LANES)))


@Kernel
def weigh_pool(frame: Frame, step: Step) -> None:
    """The pooled expectation of the operands, one for each class."""
    forest, memory = _open(frame, step)
    for part in range(1 + step.carries):
        total, offset = splat(0.0), part * frame.companion
        for code in range(forest.classes):
            value = plain(read(frame, step.operands[code] + offset))
            total = fma(value, load(memory + forest.at_gamble + code * LANES), total)
        _hand_in(frame, memory + forest.at_density, step.out + offset, total)


@inline
def _own(forest: Forest, memory: Reals, tree: int) -> Reals:
    return memory + forest.at_trees + tree * (TREE_VECTORS + forest.classes) * LANES


@Kernel
def trace(frame: Frame, step: Step) -> None:
    """Keep each trunk, the cell at its end, and as many forks as there is room for."""
    forest, memory = _open(frame, step)
    at, tape = _as_small(memory + forest.at_lanes), _as_small(memory + forest.at_tape)
    forks, depths = _as_small(memory + forest.at_forks), _as_small(memory + forest.at_depths)
    path, listed, used = memory + forest.at_paths, 0, 0
    for tree in range(forest.trees):
        depths[tree] = _follow(forest, memory, tree, frame.live, path, tree >= 0)
        path, own = path + depths[tree] * (LANES << forest.counting), _own(forest, memory, tree)
        for vector in range(TREE_VECTORS + forest.classes):
            store(own + vector * LANES, splat(0.0))
        for lane in range(frame.live):
            node = at[lane]
            own[_INVERSE + lane] = forest.inverse[node]
            if forest.nodes[3 * node] < 0:
                own[_COUNT + lane] = forest.count[node] if forest.counting else 1.0
                _spread(forest, node, 1.0, own + TREE_VECTORS * LANES + lane)
                continue
            fork, own[_COUNT + lane] = forks + FORK_FIELDS * listed, -1.0
            fork[0], fork[1], fork[2], fork[3], fork[4] = tree, lane, node, used, -1
            listed += 1
            if used + forest.starts[tree + 1] - forest.starts[tree] <= forest.room:
                fork[4] = _unfold(forest, memory, tree, lane, node, tape + used)
                used += fork[4]
    at[2 * LANES] = listed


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
    forest, memory = _open(frame, step)
    level, held = _odds(frame, step)
    kept, free = _shares(level, held)
    path, depths = memory + forest.at_paths, _as_small(memory + forest.at_depths)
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


@Kernel
def set_gamble(frame: Frame, step: Step) -> None:
    """Per class the operand, negated for an upper end, and its companion; then the least such pair."""
    forest, memory = _open(frame, step)
    gamble, least, partner = memory + forest.at_gamble, splat(math.inf), splat(0.0)
    for code in range(forest.classes):
        value = plain(read(frame, step.operands[code])) * step.end
        companion = plain(read(frame, step.operands[code] + frame.companion * step.carries))
        least, partner = minimum(value, least), where(value < least, companion, partner)
        store(gamble + 2 * code * LANES, value)
        store(gamble + (2 * code + 1) * LANES, companion)
    store(gamble + 2 * forest.classes * LANES, least)
    store(gamble + (2 * forest.classes + 1) * LANES, partner)
    level, held = _odds(frame, step)
    store(gamble + (2 * forest.classes + 2) * LANES, level)
    store(gamble + (2 * forest.classes + 3) * LANES, held)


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
    forest, memory = _open(frame, step)
    values = memory + forest.at_values
    for index in range(_as_small(memory + forest.at_lanes)[2 * LANES]):
        fork = _as_small(memory + forest.at_forks) + FORK_FIELDS * index
        tree, lane, size = int(fork[0]), int(fork[1]), int(fork[4])
        tape = _as_small(memory + forest.at_tape) + (forest.room if size < 0 else fork[3])
        if size < 0:
            size = _unfold(forest, memory, tree, lane, fork[2], tape)
        _fold(forest, tape, size, memory + forest.at_gamble + lane, values)
        own = _own(forest, memory, tree) + lane
        own[_FORK], own[_FORK_COMPANION] = values[0], values[1]


@Kernel
def lower_trees(frame: Frame, step: Step) -> None:
    """One end of each tree: that of the cell or fork, times the end of the trunk that its sign calls for."""
    forest, memory = _open(frame, step)
    gamble, density = memory + forest.at_gamble, memory + forest.at_density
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
        _hand_in(frame, density, step.out + tree, value * trunk * step.end)
        if step.carries:
            _hand_in(frame, density, step.out + tree + frame.companion, companion * trunk)
