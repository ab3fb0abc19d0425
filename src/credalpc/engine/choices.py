"""Sums over any local set: pick the best vector in each lane, then use it.

A unit's weights range over ``kept * weights + free * vector``, with the vector taken from its set and the
two shares as `shares` gives them. A pick leaves the vectors in the scratch space, one `Vector` per operand,
after the values from which they were picked.
"""

import math

import numpy as np

from credalpc.arrays import Floats, aligned_copy
from credalpc.engine.frame import (
    FOREIGN,
    GREEDY,
    SIMPLEX,
    SLOT,
    VERTICES,
    Frame,
    Step,
    call_python,
    read,
    shares,
    sort_lanes,
    write,
)
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import (
    LANES,
    Mask,
    Vector,
    any_lane,
    fma,
    load,
    maximum,
    minimum,
    splat,
    store,
    where,
)
from credalpc.engine.structs import Integers, Reals
from credalpc.engine.sums import dot, next_dot, to_one_scale
from credalpc.engine.wide import Wide, aligned, blend, normalized, select

# Values are compared as plain floats, which tell apart this many powers of two around their scale.
_RANGE = 200.0
# Mass that is left over only by rounding must not land on a large value.
LEFT_OVER = 1e-15


@inline
def _pick_corner(values: Reals, vectors: Reals, count: int) -> None:
    best, place = load(values), splat(0.0)
    for j in range(1, count):
        value = load(values + j * LANES)
        best, place = minimum(value, best), where(value < best, j, place)
    for j in range(count):
        store(vectors + j * LANES, where(place == j, 1.0, 0.0))


@inline
def _pick_greedily(values: Reals, vectors: Reals, count: int, data: Reals) -> None:
    """Pour the spare mass into the smallest values first.

    ``data`` is the spare mass, extra room for the smallest value, each weight's floor, and each one's room.
    """
    floors, rooms = data + 2, data + 2 + count
    for i in range(count):
        own, poured, rank = load(values + i * LANES), splat(0.0), splat(0.0)
        for j in range(count):
            other = load(values + j * LANES)
            before = other <= own if j < i else other < own
            poured, rank = poured + where(before, rooms[j], 0.0), rank + where(before, 1.0, 0.0)
        left = data[0] - poured - where(rank > 0, data[1], 0.0)
        taken = minimum(left, rooms[i] + where(rank > 0, 0.0, data[1]))
        store(vectors + i * LANES, floors[i] + where(left > LEFT_OVER, taken, 0.0))


@inline
def _pick_vertex(values: Reals, vectors: Reals, count: int, data: Reals) -> None:
    """``data`` is the number of vertices, then the vertices."""
    best = splat(math.inf)
    for index in range(int(data[0])):
        vertex, total = data + 1 + index * count, splat(0.0)
        for j in range(count):
            total = fma(vertex[j], load(values + j * LANES), total)
        better, best = total < best, minimum(total, best)
        for j in range(count):
            store(vectors + j * LANES, where(better, vertex[j], load(vectors + j * LANES)))


@inline
def _largest_used(frame: Frame, operands: Integers, vectors: Reals, count: int, offset: int) -> Vector:
    top = splat(-math.inf)
    for j in range(count):
        top = maximum(where(load(vectors + j * LANES) > 0, read(frame, operands[j] + offset)[1], top), top)
    return top


@inline
def vector_dot(frame: Frame, operands: Integers, vectors: Reals, count: int, offset: int) -> Wide:
    """The sum of the slots ``operands + offset`` under each lane's own weights."""
    top, total = _largest_used(frame, operands, vectors, count, offset), splat(0.0)
    for j in range(count):
        total = fma(load(vectors + j * LANES), aligned(read(frame, operands[j] + offset), top), total)
    return normalized(total, top)


@inline
def pick(frame: Frame, step: Step, k: int) -> Reals:
    """The vectors of output k's set that take it furthest towards the step's end."""
    unit, count, operands = step.unit + k, step.count, step.operands + k * step.stride
    values, vectors = frame.scratch, frame.scratch + count * LANES
    kind, data = frame.set_kind[unit], frame.set_data + frame.set_start[unit]
    scale = splat(-math.inf)
    for j in range(count):
        scale = maximum(read(frame, operands[j])[1], scale)
    again = scale == scale
    while True:
        for j in range(count):
            number, earlier = read(frame, operands[j]), load(values + j * LANES)
            # Values that an earlier look passed over keep their order, and stay far larger than the rest.
            passed = minimum(maximum(earlier * 2.0 ** (_RANGE + 60), -1e280), 1e280)
            closer = where(number[1] > scale, passed, aligned(number, scale) * step.end)
            store(values + j * LANES, where(again, closer, earlier))
        if kind == SIMPLEX:
            _pick_corner(values, vectors, count)
        elif kind == GREEDY:
            _pick_greedily(values, vectors, count, data)
        elif kind == VERTICES:
            _pick_vertex(values, vectors, count, data)
        elif kind == FOREIGN:
            call_python(frame, step, unit)
        else:
            for j in range(count):
                store(vectors + j * LANES, splat(step.reals[k * count + j]))
        # If the pick avoided all the large values, it could not tell the rest apart: look again, closer.
        below = splat(-math.inf)
        for j in range(count):
            exponent = read(frame, operands[j])[1]
            below = maximum(where(exponent < scale - _RANGE, exponent, below), below)
        again = (_largest_used(frame, operands, vectors, count, 0) < scale - _RANGE) & (below > -math.inf)
        if not any_lane(again):
            return vectors
        scale = where(again, below, scale)


@inline
def unit_shares(frame: Frame, step: Step, k: int) -> tuple[Vector, Vector]:
    """`shares` for output k. With ``option`` set, the step uses the whole set."""
    return shares(frame, 0.0 if step.option else frame.stiffness[step.unit + k])


@inline
def _over_set(frame: Frame, step: Step, k: int, lanes: Mask) -> None:
    """Write output k in some lanes."""
    operands, vectors = step.operands + k * step.stride, pick(frame, step, k)
    kept, free = unit_shares(frame, step, k)
    for part in range(1 + step.carries):
        offset = part * frame.companion
        mean = dot(frame, operands, step.reals + k * step.count, step.count, offset)
        picked = vector_dot(frame, operands, vectors, step.count, offset)
        slot = step.out + k + offset
        write(frame, slot, select(lanes, blend(mean, kept, picked, free), read(frame, slot)))


@Kernel
def add_over_set(frame: Frame, step: Step) -> None:
    """One end of sums whose weights range over their local sets."""
    for k in range(step.width):
        _over_set(frame, step, k, splat(0.0) == 0)


def pouring_tables(weights: Floats, sets: Floats) -> Floats:
    """The weights, then each unit's data for `_pick_greedily` with `LANES` units to a vector."""
    tables = np.pad(sets, ((0, -len(sets) % LANES), (0, 0))).reshape(-1, LANES, sets.shape[1]).swapaxes(1, 2)
    return aligned_copy(np.append(np.pad(weights.ravel(), (0, -weights.size % LANES)), tables))


@inline
def _pour(tables: Reals, count: int, order: Reals, values: Reals) -> Vector:
    """The sum under `_pick_greedily` for one row, whose numbers lie `LANES` apart, with a unit in each lane."""
    floors, rooms, j = tables + 2 * LANES, tables + (2 + count) * LANES, int(order[0]) * LANES
    left, room = load(tables), load(rooms + j) + load(tables + LANES)
    total = (load(floors + j) + where(left > LEFT_OVER, minimum(left, room), 0.0)) * values[j]
    for rank in range(1, count):
        j = int(order[rank * LANES]) * LANES
        left, room = left - room, load(rooms + j)
        total = fma(load(floors + j) + where(left > LEFT_OVER, minimum(left, room), 0.0), values[j], total)
    return total


@Kernel
def add_poured(frame: Frame, step: Step) -> None:
    """`add_over_set` for sums of the same operands over greedy sets, which share one order in each row.

    Reads `pouring_tables`, and needs ``3 * (count + 4) + LANES`` vectors of scratch space.
    """
    count, size = step.count, (step.count + 4) * LANES
    order, poured = frame.scratch + 2 * size, frame.scratch + 3 * size
    top = to_one_scale(frame, step, 0, frame.scratch)
    tops = (top, to_one_scale(frame, step, frame.companion, frame.scratch + size) if step.carries else top)
    faint = top != top
    for part in range(1 + step.carries):
        for j in range(count):
            place = frame.scratch + part * size + j * LANES
            # A lane whose search has ended may hold NaN, which has no place in an order.
            value = where(load(place) == load(place), load(place), 0.0)
            faint |= (value != 0) & (abs(value) < 2.0**-_RANGE)
            store(place, value)
    sort_lanes(frame.scratch, step.end, count, order)
    for part in range(1 + step.carries):
        for first in range(0, step.width, LANES):
            tables = step.reals + -(-step.width * count // LANES) * LANES + first * (2 + 2 * count)
            out, width = frame.slots + (step.out + first + part * frame.companion) * SLOT, step.width - first
            for lane in range(LANES):
                store(
                    poured + lane * LANES,
                    _pour(tables, count, order + lane, frame.scratch + part * size + lane),
                )
            for k in range(min(width, LANES)):
                for lane in range(LANES):
                    out[k * SLOT + lane] = poured[lane * LANES + k]
        for k in range(step.width):
            slot, (kept, free) = step.out + k + part * frame.companion, unit_shares(frame, step, k)
            total = fma(kept, next_dot(step, frame.scratch + part * size, k), free * read(frame, slot)[0])
            write(frame, slot, normalized(total, tops[part]))
    # A sum that avoids all the large values cannot tell the faint ones apart at their scale.
    for k in range(step.width * any_lane(faint)):
        lost = read(frame, step.out + k)[1] < top - _RANGE
        lost |= read(frame, step.out + k + step.carries * frame.companion)[1] < tops[1] - _RANGE
        if any_lane(lost & faint):
            _over_set(frame, step, k, lost & faint)
