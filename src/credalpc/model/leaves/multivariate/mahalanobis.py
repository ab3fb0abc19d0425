"""The kernels of the multivariate Gaussian, in which every lane may miss different cells."""

import math

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.frame import Frame, Step, shares, write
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
from credalpc.engine.structs import Integers, Reals, Record, address_of
from credalpc.engine.wide import exp, log, normalized

# The least share of its variance that a variable keeps once the earlier ones are known.
LEAST_PIVOT = 1e-14
# Standardised values are cut off here, so that no square overflows into a NaN.
FARTHEST = 1e100


@inline
def _standardise(tile: Reals, columns: Integers, own: Reals, count: int, z: Reals) -> tuple[Vector, Mask]:
    """Fill in z. Return the sum of the observed variables' log-densities at their means, and where any is missing.

    ``own`` has the means, the reciprocal deviations, and those log-densities.
    """
    peak = splat(0.0)
    missing = peak > 0
    for j in range(count):
        x = load(tile + columns[j] * LANES)
        store(z + j * LANES, maximum(-FARTHEST, minimum(FARTHEST, (x - own[j]) * own[count + j])))
        peak, missing = where(x == x, peak + own[2 * count + j], peak), missing | (x != x)
    return peak, missing


@inline
def _complete(z: Reals, whitening: Reals, count: int) -> Vector:
    """The squared distance when nothing is missing."""
    square = splat(0.0)
    for i in range(count):
        white = splat(0.0)
        for j in range(i + 1):
            white = fma(whitening[j], load(z + j * LANES), white)
        square, whitening = fma(white, white, square), whitening + i + 1
    return square


@inline
def _incomplete(z: Reals, correlations: Reals, count: int) -> tuple[Vector, Vector]:
    """The squared distance and the log-determinant over each lane's observed variables.

    Each lane has its own ``L D L'``, in which a missing variable has the reciprocal pivot 0 and so drops out.
    The whitened values replace z. The reciprocals follow, then the last row of ``L D``, then all of L.
    """
    reciprocals, row, lower = z + count * LANES, z + 2 * count * LANES, z + 3 * count * LANES
    square, determinant, own = splat(0.0), (splat(1.0), splat(0.0)), lower
    for i in range(count):
        value, pivot, earlier = load(z + i * LANES), splat(correlations[i]), lower
        seen = value == value
        for j in range(i):
            entry = splat(correlations[j])
            for k in range(j):
                entry = fma(-load(row + k * LANES), load(earlier + k * LANES), entry)
            ratio = entry * load(reciprocals + j * LANES)
            store(row + j * LANES, entry)
            store(own + j * LANES, ratio)
            pivot, value = fma(-entry, ratio, pivot), fma(-ratio, load(z + j * LANES), value)
            earlier = earlier + j * LANES
        pivot, value = where(seen, maximum(pivot, LEAST_PIVOT), 1.0), where(seen, value, 0.0)
        reciprocal = where(seen, 1.0 / pivot, 0.0)
        store(reciprocals + i * LANES, reciprocal)
        store(z + i * LANES, value)
        square = fma(value * reciprocal, value, square)
        determinant = normalized(determinant[0] * pivot, determinant[1])
        own, correlations = own + i * LANES, correlations + i + 1
    return square, log(determinant)


@Kernel
def measure(frame: Frame, step: Step) -> None:
    """Leave in memory each unit's squared Mahalanobis distance and its log-density at the mean."""
    count, z = step.count, frame.scratch
    triangle = count * (count + 1) // 2
    for k in range(step.option):
        own = step.reals + k * step.stride
        peak, missing = _standardise(frame.tile, step.operands, own, count, z)
        matrices = own + 3 * count + 1
        # The two ways round differently, so each lane keeps its own whatever the others miss.
        square = determinant = splat(own[3 * count])
        if any_lane(~missing):
            square = _complete(z, matrices, count)
        if any_lane(missing):
            partial = _incomplete(z, matrices + triangle, count)
            square, determinant = where(missing, partial[0], square), where(missing, partial[1], determinant)
        store(frame.memory + step.memory + 2 * k * LANES, square)
        store(frame.memory + step.memory + (2 * k + 1) * LANES, fma(-0.5, determinant, peak))


@Kernel
def density(frame: Frame, step: Step) -> None:
    """One end of the density. Moving the mean changes the distance by at most the radius of its ball."""
    for k in range(step.width):
        own = frame.memory + step.memory + 2 * k * LANES
        square, peak = load(own), load(own + LANES)
        if step.unit >= 0:
            seen = peak != peak
            for j in range(step.count):
                x = load(frame.tile + step.operands[j] * LANES)
                seen |= x == x
            for lane in range(LANES):
                frame.scratch[lane] = math.sqrt(own[lane])
            radius = shares(frame, frame.stiffness[step.unit + k])[1]
            distance = maximum(fma(radius, step.end, load(frame.scratch)), 0.0)
            square = where(seen, distance * distance, 0.0)
        write(frame, step.out + k, exp(fma(-0.5, square, peak)))


def scratch_vectors(count: int) -> int:
    """What `measure` needs for this many variables."""
    return count * (count + 5) // 2 + 1


class _Units(Record):
    """Per unit: what `_standardise` reads, then the lower triangle of the readings' standardised covariance."""

    width: int
    count: int
    asked: int
    columns: Integers
    constants: Reals
    stride: int


class _Tile(Record):
    cells: Reals
    scratch: Reals
    results: Reals  # per unit: a log-density, then each asked variable's mean and row of covariances


@Kernel
def _condition(units: _Units, tile: _Tile) -> None:
    count, asked, z = units.count, units.asked, tile.scratch
    read, lower = count - asked, z + 3 * count * LANES
    for k in range(units.width):
        own, out = units.constants + k * units.stride, tile.results + k * (1 + asked + asked * asked) * LANES
        peak = _standardise(tile.cells, units.columns, own, count, z)[0]
        square, determinant = _incomplete(z, own + 3 * count, count)
        store(out, fma(-0.5, square + determinant, peak))
        for a in range(read, count):
            slopes, mean, out = lower + a * (a - 1) // 2 * LANES, splat(0.0), out + LANES
            for j in range(read):
                mean = fma(load(slopes + j * LANES), load(z + j * LANES), mean)
            store(out, mean)
            for b in range(read, count):
                i, others, out = max(a, b), lower + b * (b - 1) // 2 * LANES, out + LANES
                left = splat(own[3 * count + i * (i + 1) // 2 + min(a, b)])
                for j in range(read):
                    both = load(slopes + j * LANES) * load(others + j * LANES)
                    left -= where(both == 0, 0.0, both / load(z + (count + j) * LANES))
                store(out, maximum(left, LEAST_PIVOT) if a == b else left)


def condition(constants: Floats, columns: Ints, asked: int, rows: Floats) -> tuple[Floats, Floats, Floats]:
    """For rows that all miss the last ``asked`` of the columns, under each unit: the log-density of their cells,
    and those variables' conditional means and covariances in standard units.
    """
    width, count, size = len(constants), len(columns), 1 + asked + asked * asked
    units = _Units(width=width, count=count, asked=asked, columns=columns, constants=constants)
    units.stride, tiles = constants.shape[1], -(-len(rows) // LANES)
    cells = np.resize(rows, (tiles * LANES, count)).reshape(tiles, LANES, count).swapaxes(1, 2).copy()
    tile, results = (
        _Tile(scratch=np.empty((scratch_vectors(count), LANES))),
        np.empty((tiles, width, size, LANES)),
    )
    source, target = address_of(cells), address_of(results)
    for index in range(tiles):
        tile.point(cells=source + index * cells.strides[0], results=target + index * results.strides[0])
        _condition.call(units.address, tile.address)
    found = results.transpose(0, 3, 1, 2).reshape(-1, width, size)[: len(rows)]
    moments = found[..., 1:].reshape(len(rows), width, asked, 1 + asked)
    return found[..., 0], moments[..., 0], moments[..., 1:]
