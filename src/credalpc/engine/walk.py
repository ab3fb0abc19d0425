"""The exactness test: walk down from the root, noting which end of each unit the answer used.

If no unit was asked for two different vectors, the vectors picked on the way form one member of the credal
circuit, and that member attains the answer.

A slot is asked with a positive weight. When recording, that is how much the root depends on the slot, and it
tells which conflict is worth branching on.
"""

import math

from credalpc.engine.choices import pick, unit_shares, vector_dot
from credalpc.engine.frame import CORNERS, PRODUCT, SIGNED_PRODUCT, SUM, Frame, Step, read
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.products import best_corner
from credalpc.engine.simd import LANES, Mask, Vector, any_lane, load, maximum, minimum, splat, store, where
from credalpc.engine.structs import Integers
from credalpc.engine.wide import aligned, close


@inline
def _asked(frame: Frame, slot: int) -> Mask:
    return load(frame.asked + slot * LANES) > 0


@inline
def _ask(frame: Frame, slot: int, lanes: Mask, weight: Vector) -> None:
    place = frame.asked + slot * LANES
    store(place, load(place) + where(lanes, minimum(maximum(weight, 1e-300), 1e100), 0.0))


@inline
def _first(frame: Frame, values: Vector) -> float:
    store(frame.scratch, values)
    return float(frame.scratch[0])


@inline
def _ask_factors(frame: Frame, operands: Integers, count: int, lanes: Mask, weight: Vector) -> None:
    """Ask for every factor of a product, or only for one that is zero."""
    for j in range(count):
        zero = lanes & (read(frame, operands[j])[0] == 0)
        _ask(frame, operands[j], zero, weight)
        lanes = lanes & ~zero
    for j in range(count):
        _ask(frame, operands[j], lanes, weight)


@inline
def _ask_pair(frame: Frame, a: int, b: int, lanes: Mask, weight: Vector) -> None:
    b_is_zero = read(frame, b)[0] == 0
    _ask(frame, a, lanes & ~b_is_zero, weight)
    _ask(frame, b, lanes & (b_is_zero | (read(frame, a)[0] != 0)), weight)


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
def _relative(frame: Frame, slot: int, whole: int) -> Vector:
    """A slot's value over the size of another's, or 1 if that is zero."""
    mantissa, exponent = read(frame, whole)
    return where(mantissa == 0, 1.0, aligned(read(frame, slot), exponent) / abs(mantissa))


@inline
def _record(frame: Frame, step: Step, k: int, lanes: Mask, conflict: Mask, free: Vector) -> None:
    """Note the first lane's vector or, for a conflict, about how far pinning the unit would lift the root."""
    operands, unit, slot = step.operands + k * step.stride, step.unit + k, step.out + k
    if _first(frame, where(conflict, 1.0, 0.0)):
        least, most, theirs, other = splat(math.inf), splat(-math.inf), splat(0.0), step
        for j in range(step.count):
            term = _relative(frame, operands[j], slot)
            least, most = minimum(term, least), maximum(term, most)
        while other.twin:
            other = other + other.twin
            theirs += load(frame.asked + (other.out + k) * LANES)
        gain = minimum(load(frame.asked + slot * LANES), theirs) * free * (most - least)
        frame.conflicts[unit] += _first(frame, maximum(gain, 1e-300))
    elif _first(frame, where(lanes, 1.0, 0.0)):
        for j in range(step.count):
            frame.choices[frame.choice_start[unit] + j] = frame.scratch[(2 * step.count + j) * LANES]


@inline
def _pick_matters(frame: Frame, step: Step, k: int, lanes: Mask, kept: Vector) -> bool:
    """Whether output k's vector is wanted, may meet another, or decides which terms have weight."""
    matters, other = frame.recording > 0 or any_lane(lanes & (kept < 1e-100)), step
    for j in range(step.count):
        matters |= step.reals[k * step.count + j] < 1e-200
    while other.twin:
        other = other + other.twin
        matters |= any_lane(lanes & _asked(frame, other.out + k))
    return matters


@inline
def _ask_terms(frame: Frame, step: Step, k: int, lanes: Mask, weight: Vector) -> None:
    """Ask for the terms of a sum that have weight, and check the unit for a conflict."""
    operands, weights = step.operands + k * step.stride, step.reals + k * step.count
    kept, free = unit_shares(frame, step, k) if step.unit >= 0 else (splat(1.0), splat(0.0))
    picking = step.unit >= 0 and _pick_matters(frame, step, k, lanes, kept)
    if picking:
        conflict = _agree(frame, step, k, lanes) & (free > 0)
        store(frame.clean, where(conflict, 0.0, load(frame.clean)))
        if frame.recording:
            _record(frame, step, k, lanes, conflict, free)
    for j in range(step.count):
        share = kept * weights[j]
        if picking:
            share += free * load(frame.scratch + (2 * step.count + j) * LANES)
        part = share * abs(_relative(frame, operands[j], step.out + k)) if frame.recording else share
        _ask(frame, operands[j], lanes & (share > 0), weight * part)


@inline
def _ask_operands(frame: Frame, step: Step, k: int, lanes: Mask, weight: Vector) -> None:
    operands = step.operands + k * step.stride
    if step.rule == SUM:
        _ask_terms(frame, step, k, lanes, weight)
    elif step.rule == PRODUCT:
        _ask_factors(frame, operands, step.count, lanes, weight)
    elif step.rule == SIGNED_PRODUCT:
        # Where the other factor is zero at both ends, the walk stops there.
        negative = read(frame, operands[0])[0] < 0
        for end in range(2):
            _ask_pair(frame, operands[0], operands[1 + end], lanes & (negative if end else ~negative), weight)
    elif step.rule == CORNERS:
        corner = best_corner(frame, operands, step.end)[1]
        for index in range(4):
            _ask_pair(frame, operands[index // 2], operands[2 + index % 2], lanes & (corner == index), weight)


@Kernel
def walk(frame: Frame, steps: Step) -> None:
    """Follow the slots marked in ``frame.asked`` down, and clear ``frame.clean`` in lanes with a conflict."""
    for index in range(frame.stages[3] - 1, -1, -1):
        step = steps + index
        if not (frame.recording or any_lane(load(frame.clean) > 0)):
            break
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
            weight = where(lanes, load(frame.asked + slot * LANES), 0.0)
            store(frame.asked + slot * LANES, weight)
            if any_lane(lanes):
                _ask_operands(frame, step, k, lanes, weight)
    for slot in range(frame.companion):
        store(frame.asked + slot * LANES, splat(0.0))
