"""The steps that give the ends of each of a forest's trees, under any sets and any terms.

A tile's trunks are traced once and kept, so that a search only multiplies them out, with the rows in the
vector lanes. Its forks are kept as far as there is room, and evaluated row by row.

The operands are a number for each class or, under terms, for each channel; see `set_gamble`. A step's
``stride`` is where the part of the memory starts whose size depends on the number of channels.
"""

import math
from typing import Final

from credalpc.engine.frame import INPUTS, LEVEL, SLOT, Frame, Step, read
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES, Mask, Vector, any_lane, fma, load, splat, store, where
from credalpc.engine.structs import Reals, Record, SmallIntegers, call
from credalpc.engine.wide import plain, product
from credalpc.model.leaves.forest import forks as forking
from credalpc.model.leaves.forest.cells import (
    CELL_VECTORS,
    COUNT,
    PAIR,
    clear_cells,
    finish_gamble,
    lower_cells,
    put_cell,
)
from credalpc.model.leaves.forest.forks import HALF, SLOT_MASK, VALUES, Forks, cell_count, part
from credalpc.model.leaves.forest.record import (
    COUNTED,
    Forest,
    Odds,
    hand_in,
    odds_at,
    opened,
    shares,
    weight_range,
)
from credalpc.model.leaves.forest.trunks import SPLIT_FIELDS, descend
from credalpc.model.leaves.locating import as_integers, as_small, casting, codes_of

# The vectors kept for each tree. The last holds small integers: the node at which each lane's fork starts or
# -1, then the rounds in the path or -1 if the level is fixed. The cells at the trunks' ends follow, with a
# count of -1 at a fork.
_INVERSE, _LOW, _HIGH, _FORK, _FORK_COMPANION, _ENDS, _CELLS = (index * LANES for index in range(7))
TREE_VECTORS: Final = 6 + CELL_VECTORS
# The vectors that follow the `State`: the lanes with a fork, those whose gamble or level is new, the odds,
# and the gamble in a cell that no term cuts. Then come a gamble and cells for `_lower_cells`.
_FORKED, _CHANGED, _LEVEL, _HELD, _GAMBLE = (index * LANES for index in range(1, 6))


class State(Record):
    tables: int
    channels: int
    signed: int  # whether a term can be negative
    listed: int  # whether this tile's forks have been
    used: int  # of the tape
    fixed: float  # the level for which `_fix` last ran
    ready: int  # whether it has


_as_state, _as_forks = casting(State.numba_type), casting(Forks.numba_type)


def state_size(classes: int) -> int:
    return _GAMBLE + 2 * (classes + 1) * PAIR + (CELL_VECTORS + classes) * LANES


@inline
def _own(forest: Forest, memory: Reals, tree: int) -> Reals:
    return memory + forest.at_trees + tree * (TREE_VECTORS + forest.classes) * LANES


@inline
def _climb(forest: Forest, at: SmallIntegers, live: int, path: Reals) -> int:
    """Leave the links above each lane's node, a round of vectors at a time. Past the root the weight is -1."""
    links, size, rounds = forest.links, forest.link_size, 0
    for lane in range(live):
        rounds = max(rounds, as_small(links + size * at[lane])[1])
    for _ in range(rounds):
        if live < LANES:
            store(path, splat(-1.0))
        for column in range(2, size):
            for lane in range(live):
                path[(column - 1) * LANES + lane] = links[size * at[lane] + column]
        for lane in range(live):
            link = links + size * at[lane]
            at[lane], path[lane] = as_small(link)[0], link[1]
        path = path + (size - 1) * LANES
    return rounds


@inline
def _trace_tree(forest: Forest, at: SmallIntegers, live: int, own: Reals, forked: Reals) -> None:
    """Turn one tree's targets into nodes, and note what is at each."""
    ends = as_small(own + _ENDS)
    clear_cells(forest, own + _CELLS)
    store(own + _INVERSE, splat(0.0))
    for lane in range(live):
        if at[lane] >= 0:
            at[lane] = ends[lane] = forest.split_nodes[at[lane] // SPLIT_FIELDS]
            forked[lane], own[_CELLS + COUNT + lane] = 1.0, -1.0
        else:
            at[lane], ends[lane] = -2 - at[lane], -1
            put_cell(forest, own + _CELLS + lane, forest.nodes[3 * at[lane] + 2])
            if forest.split_sets == COUNTED:
                own[_CELLS + COUNT + lane] = forest.count[at[lane]]
        own[_INVERSE + lane] = forest.inverse[at[lane]]


@inline
def _fix(frame: Frame, step: Step, forest: Forest, state: State, table: Reals) -> bool:
    """If the level is the same for enough rows, multiply out the trunk to every node, as `scale_trunks` would."""
    level = frame.level[0] if step.unit >= 0 else 0.0
    if step.unit >= 0 and frame.stages[LEVEL] < frame.stages[INPUTS]:
        return False
    if state.fixed != level or not state.ready:
        if not 0 < forest.fixable < 4 * frame.rows * forest.trees:
            return False
        odds = odds_at(level, frame.stiffness[step.unit] * (1.0 - level) if step.unit >= 0 else 1.0)
        for node in range(forest.fixable):
            link = forest.links + forest.link_size * node
            above, own = table + 2 * as_small(link)[0], table + 2 * node
            least, most = weight_range(forest.split_sets, odds, link[1], link[2], link[3])
            own[0], own[1] = (1.0, 1.0) if link[1] < 0 else (above[0] * least, above[1] * most)
        state.fixed, state.ready = level, 1
    return True


@Kernel
def trace(frame: Frame, step: Step) -> None:
    """Keep each trunk and the cell at its end.

    Under terms there are two operands: the address of their tables, with an exponent of 1 if those are signed,
    and their scale. ``count`` is then the number of channels in the tables.
    """
    forest, memory = opened(frame, step)
    vectors, path, group = memory + forest.at_state, memory + forest.at_paths, forest.groups
    state = _as_state(vectors)
    state.tables, state.channels, state.signed, state.listed, state.used = 0, 1, 0, 0, 0
    if step.count:
        given = frame.slots + step.operands[0] * SLOT
        state.tables, state.channels, state.signed = int(given[0]), step.count, int(given[LANES])
        mantissa, exponent = product((load(memory), load(memory + LANES)), read(frame, step.operands[1]))
        store(memory, mantissa)
        store(memory + LANES, exponent)
    store(vectors + _FORKED, splat(0.0))
    # No level has been seen for these rows yet.
    store(vectors + _LEVEL, splat(math.nan))
    fixed, table = _fix(frame, step, forest, state, memory + forest.at_fixed), memory + forest.at_fixed
    while group[0] < forest.trees:
        targets = descend(forest, memory, memory, frame.live, group[0], group[1] - group[0])
        for tree in range(group[0], group[1]):
            own, at = _own(forest, memory, tree), targets + (tree - group[0]) * LANES
            _trace_tree(forest, at, frame.live, own, vectors + _FORKED)
            rounds = -1 if fixed else _climb(forest, at, frame.live, path)
            for lane in range(frame.live * fixed):
                own[_LOW + lane], own[_HIGH + lane] = table[2 * at[lane]], table[2 * at[lane] + 1]
            as_small(own + _ENDS)[LANES] = rounds
            path = path + max(rounds, 0) * (forest.link_size - 1) * LANES
        group = group + 1


@inline
def _odds(frame: Frame, step: Step) -> Odds:
    level, held = splat(0.0), splat(1.0)
    if step.unit >= 0:
        level = load(frame.level)
        held = frame.stiffness[step.unit] * (1.0 - level)
    idle = where(level > 0, 0.0, 1.0)
    kept, free = shares(level, held, idle)
    return level, held, idle, kept, free


@Kernel
def scale_trunks(frame: Frame, step: Step) -> None:
    """The least and the most by which each trunk multiplies what is at its end, at each lane's level."""
    forest, memory = opened(frame, step)
    path, odds, sets = memory + forest.at_paths, _odds(frame, step), forest.split_sets
    for tree in range(forest.trees):
        own, size, low, high = _own(forest, memory, tree), (1 + sets) * LANES, splat(1.0), splat(1.0)
        rounds = as_small(own + _ENDS)[LANES]
        for index in range(rounds):
            link = path + (rounds - 1 - index) * size
            weight = load(link)
            least, most = weight_range(sets, odds, weight, load(link + LANES), load(link + 2 * LANES))
            low, high = where(weight < 0, low, low * least), where(weight < 0, high, high * most)
        if rounds >= 0:
            store(own + _LOW, low)
            store(own + _HIGH, high)
            path = path + rounds * size


@inline
def _update(place: Reals, value: Vector, changed: Mask) -> Mask:
    changed |= load(place) != value
    store(place, value)
    return changed


@inline
def _worth(frame: Frame, step: Step, channel: int, code: int, channels: int, offset: int) -> Vector:
    """What one channel of the forks gives a class, from the operands or their companions."""
    if not step.count:
        return plain(read(frame, step.operands[code] + offset))
    total, labels = splat(0.0), step.operands + step.count * (1 + code)
    for index in range(channel, channel + 1 + step.count - channels):
        total = fma(plain(read(frame, step.operands[index] + offset)), read(frame, labels[index])[0], total)
    return total


@Kernel
def set_gamble(frame: Frame, step: Step) -> None:
    """Work out what each class is worth, negated for an upper end, and note the lanes where that is new.

    With a ``count``, so many operands are followed by the weight that each of them gives each class.
    """
    forest, memory = opened(frame, step)
    vectors, place = memory + forest.at_state, frame.memory + step.stride
    channels, odds = _as_state(vectors).channels, _odds(frame, step)
    changed = _update(vectors + _HELD, odds[1], _update(vectors + _LEVEL, odds[0], odds[0] < 0))
    for code in range(forest.classes):
        for companion in range(2):
            total, offset = splat(0.0), companion * step.carries * frame.companion
            for channel in range(channels):
                worth = _worth(frame, step, channel, code, channels, offset) * (1 if companion else step.end)
                total, changed, place = total + worth, _update(place, worth, changed), place + LANES
            store(vectors + _GAMBLE + code * PAIR + companion * LANES, total)
    finish_gamble(forest, vectors + _GAMBLE)
    store(vectors + _CHANGED, where(changed, load(vectors + _FORKED), 0.0))


@inline
def _lower_alike(forest: Forest, forks: Forks, gamble: Reals) -> None:
    """The commonest cells, one at a time: contaminated, and with gambles that differ by a positive factor."""
    values, cells, factors, classes = part(forest, forks, VALUES), forks.cells, forks.factors, forest.classes
    certain, (_, _, _, kept, free) = forest.certain, odds_at(forks.free, forks.held)
    least, partner = free * gamble[classes * PAIR], free * gamble[classes * PAIR + LANES]
    for index in range(cell_count(forks)):
        row, own = cells[index] >> HALF, values + 2 * (cells[index] & SLOT_MASK)
        if certain[row] >= 0:
            value, companion = gamble[certain[row] * PAIR], gamble[certain[row] * PAIR + LANES]
        else:
            value = companion = 0.0
            for code in range(classes):
                probability = forest.probabilities[row * classes + code]
                value += probability * gamble[code * PAIR]
                companion += probability * gamble[code * PAIR + LANES]
        own[0], own[1] = (
            (kept * value + least) * factors[index],
            (kept * companion + partner) * factors[index],
        )


@inline
def _lower_cells(frame: Frame, step: Step, forest: Forest, forks: Forks, lane: int, gamble: Reals) -> None:
    """Any cells of a row's forks, with the cells in the vector lanes."""
    cells, count, values = (
        gamble + (forest.classes + 1) * PAIR,
        cell_count(forks),
        part(forest, forks, VALUES),
    )
    a, b, c, d, e = odds_at(forks.free, forks.held)
    for start in range(0, count, LANES):
        entries, live, worths = (
            forks.cells + start,
            min(LANES, count - start),
            frame.memory + step.stride + lane,
        )
        clear_cells(forest, cells)
        store(cells + COUNT, load(forks.counts + start))
        for index in range(live):
            put_cell(forest, cells + index, entries[index] >> HALF)
        for vector in range(2 * forest.classes):
            total = splat(0.0)
            for channel in range(forks.channels):
                total, worths = (
                    fma(load(forks.factors + channel * count + start), worths[0], total),
                    worths + LANES,
                )
            store(gamble + vector * LANES, total)
        finish_gamble(forest, gamble)
        odds = splat(a), splat(b), splat(c), splat(d), splat(e)
        value, companion = lower_cells(frame, step, forest, cells, gamble, odds)
        store(gamble, value)
        store(gamble + LANES, companion)
        for index in range(live):
            own = values + 2 * (entries[index] & SLOT_MASK)
            own[0], own[1] = gamble[index], gamble[LANES + index]


@inline
def _unfold(frame: Frame, step: Step, forks: Forks, lane: int, first: int, stop: int) -> None:
    """List a lane's forks in some trees."""
    forest, memory = opened(frame, step)
    state = _as_state(memory + forest.at_state)
    forks.work = frame.memory + step.stride + state.channels * forest.classes * PAIR
    forks.codes, forks.stride, forks.row, forks.roots = codes_of(memory) + lane, LANES, lane, 0
    forks.tables, forks.channels = state.tables, state.channels
    for tree in range(first, stop):
        node = as_small(_own(forest, memory, tree) + _ENDS)[lane]
        forking.plant(forest, forks, tree, node)
        forks.roots += node >= 0
    call(forest.unfold, forest, forks)


@inline
def _repeats(frame: Frame, lane: int) -> bool:
    """Whether a lane's answers are those of the lane before, as when many samples are drawn for one row."""
    cells, index = as_integers(frame.tile) + lane, 0
    while (
        lane
        and not frame.inputs
        and index < frame.variables
        and cells[index * LANES] == cells[index * LANES - 1]
    ):
        index += 1
    return index == frame.variables


@inline
def _lower_lane(frame: Frame, step: Step, lane: int, first: int, stop: int) -> Reals:
    """The values and companions of a lane's forks in some trees. Forks that were not kept are listed anew."""
    forest, memory = opened(frame, step)
    vectors = memory + forest.at_state
    state, forks = (
        _as_state(vectors),
        _as_forks(memory + forest.at_forks) + (first // forest.together * LANES + lane),
    )
    if not state.listed:
        # A precise pass without inputs runs only once.
        forks.lists, again = memory + forest.at_tape + state.used, step.unit >= 0 or frame.inputs > 0
        forks.room = (forest.room - state.used) * again
    if not (state.listed and forks.room):
        _unfold(frame, step, forks, lane, first, stop)
        state.used += forks.size * (forks.room > 0)
    forks.free, forks.held = vectors[_LEVEL + lane], vectors[_HELD + lane]
    if forest.split_sets or state.signed or state.channels > 1:
        _lower_cells(frame, step, forest, forks, lane, vectors + _GAMBLE + (forest.classes + 1) * PAIR)
    else:
        _lower_alike(forest, forks, vectors + _GAMBLE + lane)
    call(forest.fold, forest, forks)
    return part(forest, forks, VALUES)


@Kernel
def lower_forks(frame: Frame, step: Step) -> None:
    """The lower end of each fork whose gamble or level is new: a search leaves many lanes as they were."""
    forest, memory = opened(frame, step)
    vectors = results = memory + forest.at_state
    for first in range(0, forest.trees if any_lane(load(vectors + _CHANGED) > 0) else 0, forest.together):
        stop = min(first + forest.together, forest.trees)
        for lane in range(frame.live):
            if not vectors[_CHANGED + lane]:
                continue
            if not _repeats(frame, lane):
                results = _lower_lane(frame, step, lane, first, stop)
            values = results
            for tree in range(first, stop):
                own = _own(forest, memory, tree)
                own[_FORK + lane], own[_FORK_COMPANION + lane] = values[0], values[1]
                values = values + 2 * (as_small(own + _ENDS)[lane] >= 0)
    _as_state(vectors).listed = 1


@Kernel
def lower_trees(frame: Frame, step: Step) -> None:
    """One end of each tree: that of the cell or fork, times the end of the trunk that its sign calls for."""
    forest, memory = opened(frame, step)
    gamble, odds = memory + forest.at_state + _GAMBLE, _odds(frame, step)
    for tree in range(forest.trees):
        own = _own(forest, memory, tree)
        value, companion = lower_cells(frame, step, forest, own + _CELLS, gamble, odds)
        forked = load(own + _CELLS + COUNT) < 0
        value, companion = (
            where(forked, load(own + _FORK), value),
            where(forked, load(own + _FORK_COMPANION), companion),
        )
        trunk = where(value < 0, load(own + _HIGH), load(own + _LOW)) * load(own + _INVERSE)
        hand_in(frame, memory, step.out + tree, value * trunk * step.end)
        if step.carries:
            hand_in(frame, memory, step.out + tree + frame.companion, companion * trunk)
