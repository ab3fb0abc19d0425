"""The exactness test: walk down from the root, noting which end of each unit the answer used.

If no unit was asked for two different vectors, the vectors picked on the way form one member of the credal
circuit, and that member attains the answer.
"""

from credalpc.engine.choices import pick, unit_shares, vector_dot
from credalpc.engine.frame import CORNERS, PRODUCT, SIGNED_PRODUCT, SUM, Frame, Step, read
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.products import best_corner
from credalpc.engine.simd import LANES, Mask, any_lane, load, splat, store, where
from credalpc.engine.structs import Integers
from credalpc.engine.wide import close


@inline
def _asked(frame: Frame, slot: int) -> Mask:
    return load(frame.asked + slot * LANES) > 0


@inline
def _ask(frame: Frame, slot: int, lanes: Mask) -> None:
    place = frame.asked + slot * LANES
    store(place, where(lanes, 1.0, load(place)))


@inline
def _first_lane(frame: Frame, lanes: Mask) -> bool:
    store(frame.scratch, where(lanes, 1.0, 0.0))
    return bool(frame.scratch[0] > 0)


@inline
def _ask_factors(frame: Frame, operands: Integers, count: int, lanes: Mask) -> None:
    """Ask for every factor of a product, or only for one that is zero."""
    for j in range(count):
        zero = lanes & (read(frame, operands[j])[0] == 0)
        _ask(frame, operands[j], zero)
        lanes = lanes & ~zero
    for j in range(count):
        _ask(frame, operands[j], lanes)


@inline
def _ask_pair(frame: Frame, a: int, b: int, lanes: Mask) -> None:
    b_is_zero = read(frame, b)[0] == 0
    _ask(frame, a, lanes & ~b_is_zero)
    _ask(frame, b, lanes & (b_is_zero | (read(frame, a)[0] != 0)))


@inline
def _agree(frame: Frame, step: Step, k: int, lanes: Mask) -> Mask:
    """Pick output k's vectors, and return the lanes where the same unit has been asked for others.

    The vectors are left after the scratch space that `pick` uses. On a tie they are the earlier ones.
    """
    count, operands = step.count, step.operands + k * step.stride
    own = frame.scratch + 2 * count * LANES
    settled = conflict = lanes & ~lanes
    other = step
    while True:
        shared = lanes & _asked(frame, other.out + k)
        if any_lane(shared):
            theirs = pick(frame, other, k)
            adopt = shared
            if other.out != step.out:
                differ = shared & ~shared
                for j in range(count):
                    differ |= abs(load(own + j * LANES) - load(theirs + j * LANES)) > 0
                best = vector_dot(frame, operands, own, count, 0)
                adopt = shared & ~settled & close(vector_dot(frame, operands, theirs, count, 0), best)
                conflict |= shared & differ & ~adopt
                settled |= shared
            for j in range(count):
                store(own + j * LANES, where(adopt, load(theirs + j * LANES), load(own + j * LANES)))
        if other.twin == 0:
            return conflict
        other = other + other.twin


@inline
def _ask_terms(frame: Frame, step: Step, k: int, lanes: Mask) -> None:
    """Ask for the terms of a sum that have weight, and check the unit for a conflict."""
    operands, weights = step.operands + k * step.stride, step.reals + k * step.count
    if step.unit < 0:
        for j in range(step.count):
            if weights[j] != 0:
                _ask(frame, operands[j], lanes)
        return
    kept, free = unit_shares(frame, step, k)
    conflict = _agree(frame, step, k, lanes) & (free > 0)
    store(frame.clean, where(conflict, 0.0, load(frame.clean)))
    vectors, unit = frame.scratch + 2 * step.count * LANES, step.unit + k
    for j in range(step.count):
        _ask(frame, operands[j], lanes & (kept * weights[j] + free * load(vectors + j * LANES) > 0))
    if frame.recording and _first_lane(frame, conflict):
        frame.conflicts[unit] = 1
    elif frame.recording and _first_lane(frame, lanes):
        for j in range(step.count):
            frame.choices[frame.choice_start[unit] + j] = vectors[j * LANES]


@inline
def _ask_operands(frame: Frame, step: Step, k: int, lanes: Mask) -> None:
    operands = step.operands + k * step.stride
    if step.rule == SUM:
        _ask_terms(frame, step, k, lanes)
    elif step.rule == PRODUCT:
        _ask_factors(frame, operands, step.count, lanes)
    elif step.rule == SIGNED_PRODUCT:
        # Where the other factor is zero at both ends, the walk stops there.
        negative = read(frame, operands[0])[0] < 0
        for end in range(2):
            _ask_pair(frame, operands[0], operands[1 + end], lanes & (negative if end else ~negative))
    elif step.rule == CORNERS:
        corner = best_corner(frame, operands, step.end)[1]
        for index in range(4):
            _ask_pair(frame, operands[index // 2], operands[2 + index % 2], lanes & (corner == index))


@Kernel
def walk(frame: Frame, steps: Step) -> None:
    """Follow the slots marked in ``frame.asked`` down, and clear ``frame.clean`` in lanes with a conflict."""
    for index in range(frame.stages[3] - 1, -1, -1):
        step = steps + index
        for k in range(step.width):
            slot = step.out + k
            lanes = _asked(frame, slot)
            if not any_lane(lanes):
                continue
            if frame.opposite[slot] >= 0:
                # Equal ends are the same in every member, whatever is picked below.
                lanes &= ~close(read(frame, slot), read(frame, frame.opposite[slot]))
            if not frame.recording:
                lanes &= load(frame.clean) > 0
            store(frame.asked + slot * LANES, where(lanes, 1.0, 0.0))
            if any_lane(lanes):
                _ask_operands(frame, step, k, lanes)
    for slot in range(frame.companion):
        store(frame.asked + slot * LANES, splat(0.0))
