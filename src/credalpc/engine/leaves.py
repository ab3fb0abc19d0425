"""What the kernels of leaf families share.

A leaf step adds up the log-densities of the ``count`` leaves of one family that meet in a product, so that
the product costs one exponential. Each leaf has four operands: its variable, the start of its constants
in ``step.reals``, the number of constants per unit, and its first unit.
"""

from credalpc.engine.frame import LOWER, SLOT, Frame, Step, shares, write
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES, Mask, Vector, gather, load, nearest, splat, store, where
from credalpc.engine.structs import Reals
from credalpc.engine.wide import blend, exp, log, normalized


@inline
def cells(frame: Frame, step: Step, leaf: int) -> Vector:
    """The values of a leaf's variable."""
    return load(frame.tile + step.operands[4 * leaf] * LANES)


@inline
def constants(step: Step, leaf: int, k: int) -> Reals:
    """Unit k's row of `Leaf.constants`."""
    return step.reals + step.operands[4 * leaf + 1] + k * step.operands[4 * leaf + 2]


@inline
def constant_count(step: Step, leaf: int) -> int:
    return int(step.operands[4 * leaf + 2])


@inline
def leaf_shares(frame: Frame, step: Step, leaf: int, k: int) -> tuple[Vector, Vector]:
    """``1 - epsilon`` and ``epsilon`` for unit k of an imprecise leaf."""
    return shares(frame, frame.stiffness[step.operands[4 * leaf + 3] + k])


@inline
def add_log(frame: Frame, step: Step, k: int, total: Vector) -> None:
    """Hand in output k. With ``option`` set, another family has gone before."""
    place = frame.slots + (step.out + k) * SLOT
    store(place, total + load(place) if step.option else total)


@inline
def is_code(x: Vector, count: float) -> Mask:
    """Where x is a whole number from 0 up to, and without, ``count``."""
    return (x >= 0) & (x < count) & (x == nearest(x))


@inline
def contaminated_log(frame: Frame, step: Step, leaf: int, k: int, log_mass: Vector) -> Vector:
    """One end of the log-probability of a point of a contaminated discrete leaf's support."""
    kept, free = leaf_shares(frame, step, leaf, k)
    return log(
        blend(exp(log_mass), kept, (splat(1.0), splat(0.0)), free * (0.0 if step.end == LOWER else 1.0))
    )


@Kernel
def exponentiate(frame: Frame, step: Step) -> None:
    """Turn the logarithms that leaf steps have left in the outputs into values."""
    for k in range(step.width):
        write(frame, step.out + k, exp(load(frame.slots + (step.out + k) * SLOT)))


@Kernel
def add_peaks(frame: Frame, step: Step) -> None:
    """A leaf step that counts a missing cell as its leaf's one constant, the highest log-density."""
    for k in range(step.width):
        total = splat(0.0)
        for leaf in range(step.count):
            x = cells(frame, step, leaf)
            total += where(x == x, 0.0, constants(step, leaf, k)[0])
        add_log(frame, step, k, total)


@Kernel
def weigh_categories(frame: Frame, step: Step) -> None:
    """What the evidence on the variable ``option`` gives each of its categories.

    The step's memory has a weight per category. If ``count`` is set, a matrix follows, with a row of
    likelihoods for each value that can be observed. Otherwise an observed value rules out the others.
    """
    x, weights = load(frame.tile + step.option * LANES), frame.memory + step.memory
    known = is_code(x, step.width)
    for k in range(step.width):
        likelihood = where(x == k, 1.0, 0.0)
        if step.count:
            likelihood = where(
                known, gather(weights + step.width + k, where(known, x, 0.0) * step.width), 0.0
            )
        write(frame, step.out + k, normalized(where(x == x, likelihood, 1.0) * weights[k], splat(0.0)))
