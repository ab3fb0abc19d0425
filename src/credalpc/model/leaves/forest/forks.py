"""One row's forks, under any terms: listed once, then evaluated in loops that do not branch.

A *slot* is a run of branches that the row has to take. It ends in a cell, or in an *open* split, of which
the row can take both branches. The forks' roots have the first slots, and the two branches of each open
split the next two, breadth first. An entry of a list is a node in its upper half and a slot in its lower.
"""

from typing import Final

from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.structs import Integers, Reals, Record, SmallIntegers
from credalpc.model.leaves.forest.record import (
    COUNTED,
    LISTED,
    WHOLE,
    Forest,
    odds_at,
    position,
    weight_range,
)
from credalpc.model.leaves.locating import as_integers, as_small, casting

HALF: Final = 32
SLOT_MASK: Final = (1 << HALF) - 1
# Stands for a sum that only rounding makes zero, so that it can be divided out again further down.
TINY: Final = 1e-20
# The parts of the work space, each of `Forest.most` words or a multiple. Two more follow for each channel,
# one of them for the lists if those are not kept.
QUEUE, TREES, BRANCHES, OPENS, CELL_NODES, VALUES, SCALES, _LISTS, _PRODUCTS = 0, 1, 2, 3, 4, 5, 7, 9, 14


class Table(Record):
    """A feature's terms: for each row and channel, every bin's mass times its expectation of the term.

    A category has those numbers. A number has three for each edge: their sums below it and above it, so that
    neither tail is a small difference, and how many below it are not zero.
    """

    size: int  # the bins, or 0 if the feature has no term
    summed: int
    numbers: Reals
    row_stride: int
    channel_stride: int
    support: Integers  # per row, the first position that any channel allows, and how many follow it
    support_stride: int


class Forks(Record):
    """What is known of a row, and the lists that `unfold` makes."""

    work: Reals
    codes: SmallIntegers
    stride: int
    tables: int  # the address of a `Table` for each feature, or 0
    row: int
    channels: int
    roots: int

    room: int  # at ``lists``. If that is too little, it is set to 0 and they go in the work space.
    free: float  # the odds at which to `fold`
    held: float

    branch_count: int  # those that the row has to take
    open_count: int
    # The lists repeat the trees' numbers, since reading them in order is far faster than looking them up.
    lists: Reals
    size: int
    cells: Integers  # entries with the row of probabilities in place of the node
    factors: Reals  # (channels, cells): what the path to a cell and the terms within it multiply it by
    counts: Reals  # per cell, if the sets are counted
    slots: SmallIntegers  # of the branches, then of the open splits
    weights: Reals  # what `weight_range` takes for each branch, then for both of each open split


_as_tables = casting(Table.numba_type)


def work_size(most: int, features: int, channels: int) -> int:
    return (_PRODUCTS + 2 * channels) * most + features + 1


@inline
def part(forest: Forest, forks: Forks, index: int) -> Reals:
    return forks.work + index * forest.most


@inline
def entries(forest: Forest, forks: Forks, index: int) -> Integers:
    return as_integers(part(forest, forks, index))


@inline
def plant(forest: Forest, forks: Forks, tree: int, node: int) -> None:
    """Put a node in the place of the next root. It is one once it has been counted in ``roots``."""
    entries(forest, forks, QUEUE)[forks.roots] = (node << HALF) + forks.roots
    entries(forest, forks, TREES)[forks.roots] = tree


@inline
def cell_count(forks: Forks) -> int:
    return forks.roots + forks.open_count


@inline
def _allowed(forest: Forest, forks: Forks) -> SmallIntegers:
    """For each feature the first code that the row allows, and how many more. Feature -1 is a cell's."""
    box = as_small(part(forest, forks, _PRODUCTS + 2 * forks.channels)) + 2
    box[-2] = box[-1] = 0
    for feature in range(forest.features):
        code = forks.codes[feature * forks.stride]
        box[2 * feature], box[2 * feature + 1] = max(code, 0), (code < 0) << 30
    for feature in range(forest.features if forks.tables else 0):
        table = _as_tables(forks.tables) + feature
        if table.summed:
            support = table.support + forks.row * table.support_stride
            box[2 * feature], box[2 * feature + 1] = support[0], support[1]
    return box


@inline
def _look(forest: Forest, forks: Forks, box: SmallIntegers, start: int, stop: int, moves: Integers) -> None:
    """For part of the queue, an entry with each node's first child and the number of them that the row can take."""
    queue, trees = entries(forest, forks, QUEUE), entries(forest, forks, TREES)
    nodes, positions, categories = forest.nodes, forest.positions, forest.categories
    for index in range(start, stop):
        own = nodes + 3 * (queue[index] >> HALF)
        feature, cut, first = own[0], own[1], int(box[2 * own[0]])
        if categories:
            first = position(first, positions + trees[queue[index] & SLOT_MASK] * categories, categories)
        both = (first <= cut) & (cut - first < box[2 * feature + 1])
        moves[index - start] = (own[2] + (first > cut) << HALF) + ((1 + both) & ~(feature >> 31))


@inline
def _list(forest: Forest, forks: Forks) -> None:
    """Go down a depth at a time. Each node is written to every list, and counted in the one where it belongs.

    Looking the nodes up is a loop of its own, so that it never waits to learn where an earlier one was written.
    """
    queue, trees, moves = (
        entries(forest, forks, QUEUE),
        entries(forest, forks, TREES),
        entries(forest, forks, VALUES),
    )
    branches, opens = entries(forest, forks, BRANCHES), entries(forest, forks, OPENS)
    box, cells, shuffling = _allowed(forest, forks), entries(forest, forks, CELL_NODES), forest.categories
    start = taken = opened = 0
    size = slots = forks.roots
    while start < size:
        stop = size
        _look(forest, forks, box, start, stop, moves)
        for index in range(start, stop):
            entry, children = queue[index], moves[index - start] & 3
            child, slot, both = moves[index - start] - children, entry & SLOT_MASK, children >> 1
            if shuffling:
                trees[slots] = trees[slots + 1] = trees[slot]
            cells[index - taken - opened], branches[taken], opens[opened] = entry, child + slot, child + slot
            queue[size], queue[size + 1] = (
                child + slot + both * (slots - slot),
                child + (1 << HALF) + slots + 1,
            )
            size, slots, taken, opened = (
                size + children,
                slots + 2 * both,
                taken + (children & 1),
                opened + both,
            )
        start = stop
    forks.branch_count, forks.open_count = taken, opened


@inline
def _within(
    table: Table, numbers: Reals, order: SmallIntegers, shuffled: bool, first: int, last: int
) -> float:
    """The sum of a table's numbers over some positions. It is zero only if they all are.

    It is divided out again further down, so zeros at either end must not change how it is rounded.
    """
    total = used = 0.0
    if table.summed:
        low, high = numbers + 3 * first, numbers + 3 * (last + 1)
        upward = (low[2] == 0) | (abs(high[0]) + abs(low[0]) < abs(low[1]) + abs(high[1]))
        total, used = high[0] - low[0] if upward else low[1] - high[1], high[2] - low[2]
    else:
        for code in range(table.size):
            if first <= (order[code] if shuffled else code) <= last:
                total, used = total + numbers[code], used + abs(numbers[code])
    return TINY if total == 0 and used > 0 else total


@inline
def _weigh_terms(forest: Forest, forks: Forks, left: int, slot: int, products: Reals) -> None:
    """Change the products in an open split's two branches from the terms' mean in it to that in each."""
    feature = forest.nodes[3 * forest.parents[left]]
    table, spans, shuffled = (
        _as_tables(forks.tables) + feature,
        forest.spans + 2 * left,
        forest.shuffled[feature],
    )
    if not table.size:
        return
    tree = entries(forest, forks, TREES)[slot] if shuffled >= 0 else 0
    order, a, b = forest.positions + tree * forest.categories + shuffled, 0.0, 0.0
    for channel in range(forks.channels):
        if channel == 0 or table.channel_stride:
            numbers = table.numbers + forks.row * table.row_stride + channel * table.channel_stride
            whole = _within(table, numbers, order, shuffled >= 0, spans[0], spans[3]) or 1.0
            a = _within(table, numbers, order, shuffled >= 0, spans[0], spans[1]) / whole * forest.gain[left]
            b = (
                _within(table, numbers, order, shuffled >= 0, spans[2], spans[3])
                / whole
                * forest.gain[left + 1]
            )
        products[channel] *= a
        products[forks.channels + channel] *= b


@inline
def _multiply(forest: Forest, forks: Forks, products: Reals) -> None:
    """For each slot and channel, the gains and the terms from the fork's root to the slot's end."""
    gains, gain, branches, opens = (
        part(forest, forks, VALUES),
        forest.gain,
        entries(forest, forks, BRANCHES),
        entries(forest, forks, OPENS),
    )
    roots, channels = forks.roots, forks.channels
    for slot in range(roots + 2 * forks.open_count):
        gains[slot] = 1.0
    for index in range(forks.branch_count):
        gains[branches[index] & SLOT_MASK] *= gain[branches[index] >> HALF]
    for channel in range(channels):
        for slot in range(roots):
            products[slot * channels + channel] = gains[slot]
    for index in range(forks.open_count):
        slot, child = opens[index] & SLOT_MASK, roots + 2 * index
        above, below = products + slot * channels, products + child * channels
        below[0], below[channels] = above[0] * gains[child], above[0] * gains[child + 1]
        for channel in range(1, channels):
            below[channel] = above[channel] * gains[child]
            below[channels + channel] = above[channel] * gains[child + 1]
        if forks.tables:
            _weigh_terms(forest, forks, opens[index] >> HALF, slot, below)


@inline
def _lay_out(forest: Forest, forks: Forks) -> None:
    cells, splits = cell_count(forks), forks.branch_count + forks.open_count
    counts, weights = (
        cells * (forest.split_sets == COUNTED),
        (1 + forest.split_sets) * (splits + forks.open_count),
    )
    forks.size = cells * (1 + forks.channels) + counts + weights + splits // 2 + 1
    if forks.size > forks.room:
        forks.lists, forks.room = part(forest, forks, _LISTS), 0
    forks.cells, forks.factors = as_integers(forks.lists), forks.lists + cells
    forks.counts = forks.factors + cells * forks.channels
    forks.weights, forks.slots = forks.counts + counts, as_small(forks.counts + counts + weights)


@inline
def _copy_links(
    forest: Forest, sources: Integers, count: int, sides: int, slots: SmallIntegers, weights: Reals
) -> None:
    links, size = forest.links, 1 + forest.split_sets
    for index in range(count):
        slots[index] = sources[index] & SLOT_MASK
    for side in range(sides):
        for column in range(size):
            target, source = weights + side * size + column, links + side * (size + 1) + 1 + column
            for index in range(count):
                target[index * sides * size] = source[(size + 1) * (sources[index] >> HALF)]


@Kernel
def unfold(forest: Forest, forks: Forks) -> None:
    """List what the row can reach below the roots that were planted."""
    _list(forest, forks)
    _lay_out(forest, forks)
    channels, count, taken, nodes, cells = (
        forks.channels,
        cell_count(forks),
        forks.branch_count,
        forest.nodes,
        forks.cells,
    )
    products, ends = part(forest, forks, _PRODUCTS + channels), entries(forest, forks, CELL_NODES)
    for index in range(count):
        cells[index] = (nodes[3 * (ends[index] >> HALF) + 2] << HALF) + (ends[index] & SLOT_MASK)
    _multiply(forest, forks, products)
    for channel in range(channels):
        factors = forks.factors + channel * count
        for index in range(count):
            factors[index] = products[(ends[index] & SLOT_MASK) * channels + channel]
    for index in range(count if forest.split_sets == COUNTED else 0):
        forks.counts[index] = forest.count[ends[index] >> HALF]
    if forest.link_size:
        _copy_links(forest, entries(forest, forks, BRANCHES), taken, 1, forks.slots, forks.weights)
        later = forks.weights + taken * (1 + forest.split_sets)
        _copy_links(forest, entries(forest, forks, OPENS), forks.open_count, 2, forks.slots + taken, later)


@inline
def _scale(forks: Forks, sets: int, scales: Reals) -> None:
    """For each slot, the least and the most product of its branches' weights."""
    slots, weights, odds = forks.slots, forks.weights, odds_at(forks.free, forks.held)
    for index in range(2 * (forks.roots + 2 * forks.open_count)):
        scales[index] = 1.0
    for index in range(forks.branch_count):
        link, own = weights + (1 + sets) * index, scales + 2 * slots[index]
        least, most = weight_range(sets, odds, link[0], link[1], link[2])
        own[0], own[1] = own[0] * least, own[1] * most


@inline
def _scaled(values: Reals, scales: Reals) -> tuple[float, float]:
    """A slot's value and companion at its start. A branch that is skipped counts as 0."""
    scale = scales[int(values[0] < 0)]
    return values[0] * scale, values[1] * scale


@inline
def _fold(forest: Forest, forks: Forks, sets: int) -> None:
    values, scales, slots = (
        part(forest, forks, VALUES),
        part(forest, forks, SCALES),
        forks.slots + forks.branch_count,
    )
    odds, roots, weights = (
        odds_at(forks.free, forks.held),
        forks.roots,
        forks.weights + (1 + sets) * forks.branch_count,
    )
    _scale(forks, sets, scales)
    for index in range(forks.open_count - 1, -1, -1):
        child, own = 2 * (roots + 2 * index), values + 2 * slots[index]
        left, right = weights + (1 + sets) * 2 * index, weights + (1 + sets) * (2 * index + 1)
        (a, c), (b, d) = (
            _scaled(values + child, scales + child),
            _scaled(values + child + 2, scales + child + 2),
        )
        least, most = weight_range(sets, odds, left[0], left[1], left[2])
        fewest, fullest = weight_range(sets, odds, right[0], right[1], right[2])
        lean = 1.0 * (a <= b)
        first, second = max(least, most * lean), max(fewest, fullest * (1.0 - lean))
        own[0], own[1] = first * a + second * b, first * c + second * d
    for slot in range(roots):
        values[2 * slot], values[2 * slot + 1] = _scaled(values + 2 * slot, scales + 2 * slot)


@Kernel
def fold(forest: Forest, forks: Forks) -> None:
    """Pass the lower ends of the cells up to the roots. Each slot has a value and a companion in `VALUES`."""
    # With the kind of set as a constant, each call is compiled to a loop without tests.
    if forest.split_sets == WHOLE:
        _fold(forest, forks, WHOLE)
    elif forest.split_sets == COUNTED:
        _fold(forest, forks, COUNTED)
    else:
        _fold(forest, forks, LISTED)
