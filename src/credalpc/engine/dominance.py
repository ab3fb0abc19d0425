"""Tasks that compare decisions: undominated sets, and the levels at which those change.

The inputs are the classes. Each lane compares its own pair of decisions at its own level.
"""

import math
from typing import Final

from credalpc.engine.expectations import input_shares
from credalpc.engine.frame import (
    INPUTS,
    Frame,
    attained,
    flag,
    output,
    read,
    run,
    set_input,
    set_level,
    sort_lanes,
)
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import (
    LANES,
    Mask,
    Vector,
    any_lane,
    fma,
    gather,
    load,
    maximum,
    minimum,
    splat,
    store,
    where,
)
from credalpc.engine.structs import Bytes, Integers, Reals, Record, call
from credalpc.engine.wide import aligned, blur, exp, is_blurred, log, plain

# Taken off a gain and added to a loss, this makes a relative difference of 1e-12 a tie.
TIE: Final = 0.5e-12
ABSOLUTE_TOLERANCE: Final = 1e-12
# A level above 1 stands for "never".
_NEVER = 2.0
# How fast a margin typically falls at first: about twice the number of sums that a row passes through.
_FIRST_SLOPE = -32.0
# The vectors of ``Frame.work`` through which the kernels below talk. Tables of one vector per class follow.
_WINNER, _LOSER, _MARGIN, _LOW, _HIGH, _ACTIVE = (index * LANES for index in range(6))
WORK_VECTORS: Final = 6
WORK_TABLES: Final = 3


class Comparison(Record):
    """The decision problem, the addresses of the shared kernels, and the tables of results."""

    costed: int
    costs: Reals  # [true, decided]
    rank: int
    compare: int
    search: int
    goal: int  # what a search follows: `compare` or `compare_all`
    level: float
    tolerance: float  # of a search, relative to the level
    selecting: int
    selection: Integers
    levels: Reals
    members: Bytes
    exact: Bytes


@inline
def _table(frame: Frame, index: int) -> Reals:
    return frame.work + (WORK_VECTORS + index * frame.inputs) * LANES


@inline
def _ranked(frame: Frame, place: int) -> Vector:
    return load(_table(frame, 0) + place * LANES)


@Kernel
def rank(frame: Frame, task: Comparison) -> None:
    """List the decisions in the first table, best first under the precise model."""
    count, order, shares, scores = frame.inputs, _table(frame, 0), _table(frame, 1), _table(frame, 2)
    set_level(frame, splat(0.0))
    input_shares(frame, scores, shares)
    if task.costed:
        for decided in range(count):
            cost = splat(0.0)
            for true in range(count):
                cost = fma(task.costs[true * count + decided], load(shares + true * LANES), cost)
            store(scores + decided * LANES, maximum(-cost, -math.inf))
    sort_lanes(scores, -1, count, order)


@Kernel
def compare(frame: Frame, task: Comparison) -> None:
    """The logarithm of gain over loss from preferring the winner, at the worst member.

    It is positive just where the winner dominates, and close to linear in ``log(1 - level)``.
    """
    winner, loser = load(frame.work + _WINNER), load(frame.work + _LOSER)
    for true in range(frame.inputs):
        gain = where(winner == true, 1.0, 0.0) - where(loser == true, 1.0, 0.0)
        if task.costed:
            costs = task.costs + true * frame.inputs
            gain = gather(costs, loser) - gather(costs, winner)
        set_input(frame, true, fma(-TIE, abs(gain), gain), maximum(-gain, 0.0))
    run(frame, INPUTS)
    value, loss = read(frame, frame.root), read(frame, frame.root + frame.companion)
    top = maximum(value[1], loss[1])
    margin = log((maximum(aligned(value, top) + aligned(loss, top), 0.0) / loss[0], top - loss[1]))
    margin = where(loss[0] == 0, 1e6, minimum(margin, 1e300))
    doubt = where(loss[0] == 0, 0.0, blur(top))
    dominates, margin = (value[0] > 0) & ((doubt == 0) | (margin > doubt)), margin - doubt
    store(
        frame.work + _MARGIN, where(dominates, maximum(margin, 1e-300), minimum(maximum(margin, -40.0), 0.0))
    )


@inline
def _margin(frame: Frame, task: Comparison, winner: Vector, loser: Vector) -> Vector:
    store(frame.work + _WINNER, winner)
    store(frame.work + _LOSER, loser)
    call(task.compare, frame, task)
    return load(frame.work + _MARGIN)


@inline
def _closest_rival(frame: Frame, task: Comparison, first: int) -> Vector:
    """The best decision's least margin over those ranked from ``first`` on. Leaves that pair to compare."""
    least, rival = splat(math.inf), _ranked(frame, first)
    for place in range(first, frame.inputs):
        margin = _margin(frame, task, _ranked(frame, 0), _ranked(frame, place))
        least, rival = minimum(margin, least), where(margin < least, _ranked(frame, place), rival)
    store(frame.work + _LOSER, rival)
    store(frame.work + _MARGIN, least)
    return least


@Kernel
def compare_all(frame: Frame, task: Comparison) -> None:
    """`compare` the best decision with all others, which pays where a new level costs more than they do."""
    _closest_rival(frame, task, 1)


@inline
def _stretched(level: Vector) -> Vector:
    return -log((maximum(1.0 - level, 1e-17), splat(0.0)))


@inline
def _guess(x: Vector, margin: Vector, slope: Vector) -> Vector:
    """The level at which a line through a stretched level and its margin reaches zero."""
    return 1.0 - plain(exp(minimum(margin / slope - x, 1.0)))


@Kernel
def search(frame: Frame, task: Comparison) -> None:
    """In the active lanes, narrow a bracket whose low end dominates and whose high end does not.

    Starts from the margin at the level last set. The margin falls ever more slowly, so each guess comes from
    a hyperbola through the last three points, or else a secant. Bisection takes turns once guesses are slow.
    """
    low, high = load(frame.work + _LOW), load(frame.work + _HIGH)
    active = load(frame.work + _ACTIVE) > 0
    x, margin = _stretched(load(frame.level)), load(frame.work + _MARGIN)
    slope, older_slope = splat(_FIRST_SLOPE), splat(math.nan)
    old_x = old_margin = older_margin = older_slope
    for turn in range(400):
        active &= (high - low > maximum(task.tolerance * low, ABSOLUTE_TOLERANCE)) & (low < 1)
        if not any_lane(active) or frame.unanswered:
            break
        top = minimum(high, 1.0)
        bent = (older_slope * old_margin - slope * older_margin) / (old_margin - older_margin)
        level = _guess(x, margin, bent)
        level = where((level >= low) & (level <= top), level, _guess(x, margin, slope))
        trusted = (slope < 0) & (level >= low) & (level <= top)
        if turn > 7 and turn % 2 == 0:
            trusted &= ~trusted
        level = where(trusted, level, where(low * 64 < top, top / 8, (low + top) / 2))
        # Keeping a tolerance away from both ends closes the bracket as soon as the guess is good.
        room = 0.9 * maximum(task.tolerance * level, ABSOLUTE_TOLERANCE)
        level = minimum(maximum(minimum(level, high - room), low + minimum(room, (high - low) / 2)), 1.0)
        level = where(active, level, minimum(low, 1.0))
        set_level(frame, level)
        call(task.goal, frame, task)
        older_x, older_margin, old_x, old_margin = old_x, old_margin, x, margin
        x, margin = _stretched(level), load(frame.work + _MARGIN)
        slope, older_slope = (margin - old_margin) / (x - old_x), (margin - older_margin) / (x - older_x)
        low, high = where(active & (margin > 0), level, low), where(active & (margin <= 0), level, high)
    store(frame.work + _LOW, low)
    store(frame.work + _HIGH, high)


@inline
def _narrow(frame: Frame, task: Comparison, low: Vector, high: Vector, active: Mask) -> tuple[Vector, Vector]:
    """`search` for the pair last compared."""
    store(frame.work + _LOW, low)
    store(frame.work + _HIGH, high)
    store(frame.work + _ACTIVE, where(active, 1.0, 0.0))
    call(task.search, frame, task)
    return load(frame.work + _LOW), load(frame.work + _HIGH)


@Kernel
def robustness(frame: Frame, task: Comparison) -> None:
    """The highest level found at which the best decision dominates all others.

    Unless the search follows all rivals, it starts with the runner-up, and then sees whether another gets in
    sooner, and so on.
    """
    call(task.rank, frame, task)
    best, rival = _ranked(frame, 0), _ranked(frame, min(1, frame.inputs - 1))
    low, high, one_by_one = splat(1.0), splat(_NEVER), task.goal == task.compare
    if frame.inputs > 1:
        active = _margin(frame, task, best, rival) > 0
        low, high = _narrow(frame, task, splat(0.0), where(active, _NEVER, 0.0), active)
    while one_by_one and frame.inputs > 2 and not frame.unanswered:
        set_level(frame, low)
        active = (_closest_rival(frame, task, 2) <= 0) & (low > 0)
        if not any_lane(active):
            break
        rival = where(active, load(frame.work + _LOSER), rival)
        store(frame.work + _LOSER, rival)
        low, high = _narrow(frame, task, where(active, 0.0, low), where(active, low, high), active)
    output(frame, task.levels, 1, 0, low)
    doubtful = (high > 0) & (high <= 1)
    if frame.walk:
        set_level(frame, minimum(high, 1.0))
        if not one_by_one:
            call(task.goal, frame, task)
            rival = load(frame.work + _LOSER)
        _margin(frame, task, best, rival)
    sharp = ~is_blurred(read(frame, frame.root + frame.companion)) | (low > 1 - task.tolerance)
    flag(frame, task.exact, 1, 0, sharp & (~doubtful | attained(frame, frame.root, doubtful)))


@inline
def _entry_level(frame: Frame, task: Comparison, own: Vector, better: int) -> Vector:
    """A level, just past the lowest, at which none of the first ``better`` decisions dominates ``own``."""
    level = splat(0.0)
    set_level(frame, level)
    for place in range(better):
        active = (_margin(frame, task, _ranked(frame, place), own) > 0) & (level <= 1)
        if any_lane(active):
            level = where(active, _narrow(frame, task, minimum(level, 1.0), splat(_NEVER), active)[1], level)
            set_level(frame, minimum(level, 1.0))
    return where(level > 1, math.inf, level)


@Kernel
def entry_levels(frame: Frame, task: Comparison) -> None:
    """Into ``(n, classes)``, or with ``selecting`` into ``(n,)`` for each row's selected class."""
    call(task.rank, frame, task)
    count = frame.inputs
    for place in range(1 if task.selecting else count):
        own = _table(frame, 1)
        store(own, _ranked(frame, place))
        for lane in range(LANES * task.selecting):
            own[lane] = task.selection[frame.row + min(lane, frame.live - 1)]
        better = count if task.costed or task.selecting else place
        store(frame.scratch, _entry_level(frame, task, load(own), better))
        for lane in range(frame.live):
            row = frame.row + lane
            task.levels[row if task.selecting else row * count + int(own[lane])] = frame.scratch[lane]


@Kernel
def undominated(frame: Frame, task: Comparison) -> None:
    """The decisions that no other dominates at ``task.level``, into ``(n, classes)``.

    Dominance is transitive and agrees with the precise model, so only better members of the set need asking.
    Expected costs can tie by rounding alone, so with costs the worse ones are asked too.
    """
    call(task.rank, frame, task)
    set_level(frame, splat(task.level))
    count, members = frame.inputs, _table(frame, 1)
    exact = everywhere = splat(0.0) == 0
    for place in range(count):
        member, doubtful = everywhere, ~everywhere
        for other in range(count if task.costed else place):
            asking = member & (load(members + other * LANES) > 0) if other < place else member
            if other != place and any_lane(asking):
                dominated = asking & (_margin(frame, task, _ranked(frame, other), _ranked(frame, place)) > 0)
                member, asking = member & ~dominated, asking & ~dominated
                if other < place and any_lane(asking):
                    doubtful |= asking & is_blurred(read(frame, frame.root + frame.companion))
                    doubtful |= asking & ~attained(frame, frame.root, asking)
        exact &= ~(member & doubtful)
        store(members + place * LANES, where(member, 1.0, 0.0))
        for lane in range(frame.live):
            decided = int(_table(frame, 0)[place * LANES + lane])
            task.members[(frame.row + lane) * count + decided] = members[place * LANES + lane] > 0
    flag(frame, task.exact, 1, 0, exact)
