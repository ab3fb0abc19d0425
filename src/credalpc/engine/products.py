"""Steps that multiply."""

from credalpc.engine.frame import Frame, Step, read, write
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import Vector, splat, where
from credalpc.engine.structs import Integers
from credalpc.engine.wide import Wide, beyond, normalized, product, select


@Kernel
def multiply(frame: Frame, step: Step) -> None:
    """The product of the operands."""
    for k in range(step.width):
        operands = step.operands + k * step.stride
        mantissa, exponent = read(frame, operands[0])
        for j in range(1, step.count):
            factor = read(frame, operands[j])
            mantissa, exponent = mantissa * factor[0], exponent + factor[1]
            if j % 256 == 0:
                mantissa, exponent = normalized(mantissa, exponent)
        write(frame, step.out + k, normalized(mantissa, exponent))


@Kernel
def multiply_signed(frame: Frame, step: Step) -> None:
    """The lower end of a product, from the operands ``(lower end of a, lower end of b, upper end of b)``.

    Either b is never negative or a is precise, so the sign of a alone picks the end of b.
    """
    for k in range(step.width):
        operands = step.operands + k * step.stride
        signed = read(frame, operands[0])
        other = select(signed[0] >= 0, read(frame, operands[1]), read(frame, operands[2]))
        write(frame, step.out + k, product(signed, other))
        companion = read(frame, operands[0] + frame.companion)
        write(frame, step.out + k + frame.companion, product(companion, other))


@inline
def best_corner(frame: Frame, operands: Integers, end: int) -> tuple[Wide, Vector]:
    """One end of a product of two intervals, and which corner it is: twice a's end plus b's."""
    best, corner = product(read(frame, operands[0]), read(frame, operands[2])), splat(0.0)
    for index in range(1, 4):
        value = product(read(frame, operands[index // 2]), read(frame, operands[2 + index % 2]))
        better = beyond(value, best, end)
        best, corner = select(better, value, best), where(better, index, corner)
    return best, corner


@Kernel
def multiply_intervals(frame: Frame, step: Step) -> None:
    """One end of a product, from the lower and upper end of a and then those of b."""
    for k in range(step.width):
        write(frame, step.out + k, best_corner(frame, step.operands + k * step.stride, step.end)[0])
