"""Steps that take weighted sums: precise ones, and contaminated ones in closed form."""

import math

from credalpc.engine.frame import Frame, Step, read, shares, write
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES, Vector, any_lane, fma, load, maximum, minimum, splat, store, where
from credalpc.engine.structs import Integers, Reals
from credalpc.engine.wide import Wide, aligned, beyond, blend, normalized, product, select


@inline
def dot(frame: Frame, operands: Integers, weights: Reals, count: int, offset: int) -> Wide:
    """The weighted sum of the slots ``operands + offset``. One of weight zero must not set the scale."""
    top, total = splat(-math.inf), splat(0.0)
    for j in range(count):
        if weights[j] != 0:
            top = maximum(read(frame, operands[j] + offset)[1], top)
    for j in range(count):
        if weights[j] != 0:
            total = fma(weights[j], aligned(read(frame, operands[j] + offset), top), total)
    return normalized(total, top)


@inline
def _extreme(frame: Frame, operands: Integers, step: Step) -> tuple[Wide, Wide]:
    """The operand that lies furthest towards the step's end, and its companion."""
    offset = frame.companion * step.carries
    best, companion = read(frame, operands[0]), read(frame, operands[0] + offset)
    for j in range(1, step.count):
        value = read(frame, operands[j])
        better = beyond(value, best, step.end)
        best = select(better, value, best)
        if step.carries:
            companion = select(better, read(frame, operands[j] + offset), companion)
    return best, companion


@inline
def _contaminated(frame: Frame, unit: int, mean: Wide, extreme: Wide) -> Wide:
    kept, free = shares(frame, frame.stiffness[unit])
    return blend(mean, kept, extreme, free)


@Kernel
def add(frame: Frame, step: Step) -> None:
    """Sums, one at a time: ``(1 - epsilon) * weights @ values + epsilon * min(values)`` for the lower end."""
    for k in range(step.width):
        operands, weights = step.operands + k * step.stride, step.reals + k * step.count
        extreme = companion = read(frame, operands[0])
        if step.unit >= 0:
            extreme, companion = _extreme(frame, operands, step)
        for part in range(1 + step.carries):
            offset = part * frame.companion
            value = dot(frame, operands, weights, step.count, offset)
            if step.unit >= 0:
                value = _contaminated(frame, step.unit + k, value, companion if part else extreme)
            write(frame, step.out + k + offset, value)


@inline
def _four_dots(values: Reals, weights: Reals, count: int, rows: int) -> None:
    """Append to the values their products with up to four rows of weights, loading each value once."""
    second, third, fourth = min(1, rows - 1) * count, min(2, rows - 1) * count, min(3, rows - 1) * count
    a = b = c = d = splat(0.0)
    for j in range(count):
        value = load(values + j * LANES)
        a, b = fma(weights[j], value, a), fma(weights[second + j], value, b)
        c, d = fma(weights[third + j], value, c), fma(weights[fourth + j], value, d)
    store(values + count * LANES, a)
    store(values + (count + 1) * LANES, b)
    store(values + (count + 2) * LANES, c)
    store(values + (count + 3) * LANES, d)


@inline
def to_one_scale(frame: Frame, step: Step, offset: int, values: Reals) -> Vector:
    """Write the slots ``operands + offset`` as plain floats, and return their exponent."""
    top = splat(-math.inf)
    for j in range(step.count):
        top = maximum(read(frame, step.operands[j] + offset)[1], top)
    for j in range(step.count):
        store(values + j * LANES, aligned(read(frame, step.operands[j] + offset), top))
    return top


@inline
def next_dot(step: Step, values: Reals, k: int) -> Vector:
    """The product of those floats with output k's weights. Outputs must be taken in order."""
    if k % 4 == 0:
        _four_dots(values, step.reals + k * step.count, step.count, step.width - k)
    return load(values + (step.count + k % 4) * LANES)


@Kernel
def add_dense(frame: Frame, step: Step) -> None:
    """Sums of the same operands with positive weights: a matrix product at one scale, with one extreme."""
    imprecise, values, own_scale = step.unit >= 0, frame.scratch, False
    # Where next to nothing is left of the weights, the extreme is the answer and needs a scale of its own.
    for k in range(step.width * imprecise):
        if k == 0 or frame.stiffness[step.unit + k] != frame.stiffness[step.unit + k - 1]:
            own_scale |= any_lane(shares(frame, frame.stiffness[step.unit + k])[0] < 1e-100)
    least, place = splat(math.inf), splat(0.0)
    extremes = _extreme(frame, step.operands, step) if own_scale else ((least, least), (least, least))
    for part in range(1 + step.carries):
        offset = part * frame.companion
        top = to_one_scale(frame, step, offset, values)
        for j in range(step.count * imprecise):
            term = load(values + j * LANES) * step.end
            if part:
                least = where(place == j, term, least)
            else:
                least, place = minimum(term, least), where(term < least, j, place)
        for k in range(step.width):
            total = next_dot(step, values, k)
            if own_scale:
                value = _contaminated(frame, step.unit + k, normalized(total, top), extremes[part])
                write(frame, step.out + k + offset, value)
                continue
            if imprecise:
                kept, free = shares(frame, frame.stiffness[step.unit + k])
                total = fma(kept, total, free * step.end * least)
            write(frame, step.out + k + offset, normalized(total, top))


@Kernel
def take_largest(frame: Frame, step: Step) -> None:
    """The largest weighted operand in place of their sum."""
    for k in range(step.width):
        operands, weights = step.operands + k * step.stride, step.reals + k * step.count
        best = (splat(0.0), splat(-math.inf))
        for j in range(step.count):
            value = product(read(frame, operands[j]), (splat(weights[j]), splat(0.0)))
            best = select(beyond(value, best, -1), value, best)
        write(frame, step.out + k, best)
