"""The precise mean of a forest's trees, for each class.

A batch of tiles goes through one group of trees after another, so that the trees stay in the cache. A tree's
*crown*, the splits that most tiles reach, is applied to all lanes at once; the trunks go on from there.
"""

from typing import Any, Final

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from credalpc.engine.frame import Frame, Step, read
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES, Vector, any_lane, fma, load, splat, store, where
from credalpc.engine.structs import Reals, SmallIntegers
from credalpc.engine.wide import plain
from credalpc.model.leaves.forest.walking import (
    Forest,
    as_small,
    batch_rows,
    codes_of,
    hand_in,
    opened,
    place_in_batch,
    position,
)

# A split is where its feature's codes start, its threshold, and the two targets. A target is the start of
# another split, or minus two minus the number of a cell's outcome.
SPLIT_FIELDS: Final = 4
# In a crown the split's own start follows, then bits: a code also goes right if those, rotated left by it,
# begin with a 1.
CROWN_FIELDS: Final = 6
# Where a row that meets a missing cell ends up.
_FORK = -1
MOST_IN_GROUP: Final = 8
SHELF: Final = LANES * (LANES + 1)
# With fewer rows than this, a crown costs more than it saves.
_FEW = 8
_CODES = ir.VectorType(ir.IntType(32), LANES)


def _lower_crown(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    splits, count, codes, at, rotating = arguments
    zero, at = ir.Constant(_CODES, None), builder.bitcast(at, _CODES.as_pointer())
    rotate = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_CODES, [_CODES] * 3), f"llvm.fshl.v{LANES}i32"
    )
    current = cgutils.alloca_once_value(builder, builder.load(at, align=4))
    with cgutils.for_range(builder, count) as loop:
        split = builder.gep(splits, [builder.mul(loop.index, count.type(CROWN_FIELDS))])
        fields = [builder.load(builder.gep(split, [count.type(field)])) for field in range(CROWN_FIELDS)]
        _, threshold, left, right, node, bits = (
            builder.shuffle_vector(builder.insert_element(zero, field, field.type(0)), zero, zero)
            for field in fields
        )
        code = builder.load(builder.bitcast(builder.gep(codes, [fields[0]]), _CODES.as_pointer()), align=4)
        marked = builder.icmp_signed("<", builder.call(rotate, [bits, bits, code]), zero)
        past = builder.or_(
            builder.icmp_signed(">", code, threshold), builder.select(rotating, marked, marked.type(None))
        )
        here = builder.load(current)
        moves = builder.and_(builder.icmp_signed(">=", code, zero), builder.icmp_signed("==", here, node))
        builder.store(builder.select(moves, builder.select(past, right, left), here), current)
    builder.store(builder.load(current), at, align=4)
    return context.get_dummy_value()


def _type_crown(context: Any, splits: Any, count: Any, codes: Any, at: Any, rotating: Any) -> Any:
    """Move each lane's node in ``at`` through a crown. The bits are read only if ``rotating``."""
    return types.void(splits, types.int64, codes, at, types.boolean), _lower_crown


_crown: Any = intrinsic(_type_crown)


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
    waiting, depth = as_small(memory + forest.at_values + LANES * LANES), 0
    waiting[0], waiting[LANES] = forest.starts[tree], 1
    while depth >= 0:
        shelf = memory + forest.at_values + depth * SHELF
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
def _descend(forest: Forest, memory: Reals, tile: Reals, live: int, first: int, trees: int) -> None:
    """Find each lane's last target in each tree of a group.

    Below the crowns, all wait in one queue, so that their cache misses overlap and nothing branches.
    """
    at, queue, codes = (
        as_small(memory + forest.at_targets),
        as_small(memory + forest.at_queue),
        codes_of(tile),
    )
    splits, categories, size = forest.splits, forest.categories, 0
    for member in range(trees):
        own, start, root = (
            at + member * LANES,
            forest.crown_starts[first + member],
            forest.roots[first + member],
        )
        crown, count = forest.crowns + CROWN_FIELDS * start, forest.crown_starts[first + member + 1] - start
        for lane in range(LANES):
            own[lane] = root
        if live >= _FEW and categories:
            _crown(crown, count, codes, own, True)
        elif live >= _FEW:
            _crown(crown, count, codes, own, False)
        for place in range(member * LANES, member * LANES + live):
            queue[size] = place
            size += at[place] >= 0
    positions, index = forest.positions + first * categories, 0
    while index < size:
        place = queue[index]
        split = splits + at[place]
        code = position(
            int(codes[split[0] + place % LANES]), positions + place // LANES * categories, categories
        )
        at[place] = target = split[2 + (code > split[1])] | (code >> 63)
        queue[size] = place
        index, size = index + 1, size + (target >= 0)


@inline
def _collect(forest: Forest, memory: Reals, tile: Reals, at: SmallIntegers, live: int, weight: float) -> bool:
    """Add the outcomes in one tree to the totals. Leave the forks' masses on the first shelf, if there are any."""
    forks, totals, outcomes, reach = (
        memory + forest.at_values,
        tile + forest.totals,
        forest.outcomes,
        forest.reach,
    )
    store(forks, splat(0.0))
    for lane in range(live):
        if at[lane] == _FORK:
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
    rows, group = batch_rows(frame, forest), forest.groups
    while rows and group[0] < forest.trees:
        for start in range(0, rows, LANES):
            tile = memory + forest.at_tiles + start // LANES * forest.tile_size
            for code in range(forest.classes * (group[0] == 0)):
                store(tile + forest.totals + code * LANES, splat(0.0))
            live = min(LANES, rows - start)
            _descend(forest, memory, tile, live, group[0], group[1] - group[0])
            for tree in range(group[0], group[1]):
                at = as_small(memory + forest.at_targets) + (tree - group[0]) * LANES
                if _collect(forest, memory, tile, at, live, step.reals[tree]):
                    _pour(forest, memory, tile, tree)
        group = group + 1


@Kernel
def weigh_pool(frame: Frame, step: Step) -> None:
    """The pooled expectation of the operands, one for each class."""
    forest, memory = opened(frame, step)
    tile = memory + forest.at_tiles + place_in_batch(frame, forest) * forest.tile_size
    for part in range(1 + step.carries):
        total, offset = splat(0.0), part * frame.companion
        for code in range(forest.classes):
            value = plain(read(frame, step.operands[code] + offset))
            total = fma(value, load(tile + forest.totals + code * LANES), total)
        hand_in(frame, tile, step.out + offset, total)
