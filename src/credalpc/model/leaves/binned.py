"""A binned distribution for each feature: the marginals that forests and kernel densities reweight."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable
from credalpc.engine.kernel import Kernel
from credalpc.engine.simd import LANES, load, minimum, store, where
from credalpc.engine.structs import Reals, Record
from credalpc.errors import CircuitError
from credalpc.model.factors import Term
from credalpc.model.leaves.histogram import bin_integrals
from credalpc.model.leaves.integrating import unit_integral
from credalpc.model.leaves.locating import Located, Locator, locate_rows, tile_size
from credalpc.model.leaves.normal import normal_expectation, normal_sample
from credalpc.model.leaves.readings import log_window, tail_polynomial

Codes = NDArray[np.int32]

# An exponential tail is neglected this many of its scales past the point where an integral starts.
_TAIL_LENGTH = 150.0
# So many nodes integrate any power over that length to rounding.
_NODES = 96


@dataclass(frozen=True, eq=False)
class Bins:
    """Independent distributions over the bins of each variable.

    A category is a bin. A number has at least three: its density is flat in the inner ones and falls
    exponentially in the first and the last, so no finite value is impossible.

    Attributes
    ----------
    offsets : (d + 1,) array
        Variable j has the entries ``offsets[j]:offsets[j + 1]`` of ``masses`` and ``edges``.
    masses : array
        Positive, and summing to 1 for each variable.
    edges : array
        The upper end of each bin of a number, which belongs to the bin. It is 0 for a number's last bin and
        for categories.
    tails : (d,) array
        The mean distance from the outer edges within the tails; 0 for a category.
    """

    variables: tuple[Variable, ...]
    offsets: Ints
    masses: Floats
    edges: Floats
    tails: Floats

    @property
    def sizes(self) -> Ints:
        return np.diff(self.offsets)

    def span(self, column: int) -> slice:
        """Where a variable's bins lie in the flat arrays."""
        return slice(self.offsets[column], self.offsets[column + 1])

    def pack(self) -> tuple[Floats, Codes]:
        """The front of a leaf's ``parameters`` and of its ``structure``."""
        return np.concatenate([self.masses, self.edges, self.tails]), self.sizes.astype(np.int32)

    @classmethod
    def unpack(
        cls, variables: tuple[Variable, ...], parameters: Floats, structure: Codes
    ) -> tuple[Self, Floats, Codes]:
        """Undo `pack` without copying, and return what follows in the two arrays."""
        width = len(variables)
        offsets = np.concatenate([[0], np.cumsum(structure[:width], dtype=np.int64)])
        total = int(offsets[-1])
        if len(structure) < width or (structure[:width] < 1).any() or len(parameters) < 2 * total + width:
            raise CircuitError("a binned leaf needs bins for each of its variables")
        masses, edges, tails, rest = np.split(parameters, [total, 2 * total, 2 * total + width])
        return cls(variables, offsets, masses, edges, tails), rest, structure[width:]

    def check(self) -> None:
        """Raise a CircuitError that names the first variable whose bins are not valid."""
        starts, sizes = self.offsets[:-1], self.sizes
        categories = np.array([len(variable.categories) for variable in self.variables])
        with np.errstate(all="ignore"):
            fine = (self.masses > 0) & np.isfinite(self.edges) & np.isfinite(self.log_heights)
            valid = np.logical_and.reduceat(fine, starts)
            valid &= abs(np.add.reduceat(self.masses, starts) - 1) < 1e-9
        valid &= np.where(
            categories > 0, (sizes == categories) & (self.tails == 0), (sizes >= 3) & (self.tails > 0)
        )
        if not valid.all():
            name = self.variables[int(valid.argmin())].name
            raise CircuitError(f"the bins of {name!r} need rising edges and positive masses that sum to 1")

    @cached_property
    def log_heights(self) -> Floats:
        """The highest log-density within each bin, given that the value is in it."""
        lengths = np.diff(self.edges, prepend=0.0)
        lengths[self.offsets[:-1]] = lengths[self.offsets[1:] - 1] = self.tails
        return -np.log(np.where(np.repeat(self.tails > 0, self.sizes), lengths, 1.0))

    @cached_property
    def log_densities(self) -> Floats:
        """The highest marginal log-density within each bin."""
        return np.asarray(self.log_heights + np.log(self.masses))

    @cached_property
    def peaks(self) -> Floats:
        """A value in each bin at which its density is highest."""
        first, last = self.offsets[:-1], self.offsets[1:] - 1
        below = np.roll(self.edges, 1)
        values = np.maximum(below / 2 + self.edges / 2, np.nextafter(below, math.inf))
        values[first], values[last] = self.edges[first], np.nextafter(below[last], math.inf)
        codes = np.arange(len(values)) - np.repeat(first, self.sizes)
        return np.where(np.repeat(self.tails > 0, self.sizes), values, codes)

    @cached_property
    def densest(self) -> Ints:
        """Where each variable's bin of the highest density lies in the flat arrays."""
        columns = range(len(self.variables))
        return np.array([self.offsets[j] + self.log_densities[self.span(j)].argmax() for j in columns])

    def locator(self, shifts: Ints | None = None) -> Locator:
        """What the compiled search reads, for one tile at a time. ``shifts`` are added to the codes."""
        arrays = {name: getattr(self, name) for name in ("offsets", "edges", "tails", "log_densities")}
        width = len(self.variables)
        shifts = np.zeros(width, dtype=np.int64) if shifts is None else shifts
        return Locator(features=width, shifts=shifts, batch=1, tile_size=tile_size(width), **arrays)

    def locate(self, rows: Floats, shifts: Ints | None = None) -> tuple[Codes, Floats]:
        """Each cell's bin, (n, d), and the summed marginal log-density of each row's observed cells.

        The bin of a missing cell is -1. An unknown category makes its row impossible.
        """
        locator, data = self.locator(shifts), np.require(rows, np.float64, ["C", "A"])
        found = Located(rows=len(data), data=data, codes=np.empty(data.shape, dtype=np.int32))
        found.logs, found.scratch = np.empty(len(data)), np.empty(3 * LANES)
        locate_rows.call(locator.address, found.address)
        return found.codes, found.logs

    def expectations(self, column: int, term: Term) -> tuple[Floats, Floats]:
        """``E[term | bin]`` as values, ``(1 or n, bins)``, and the log-scale of each row, ``(1 or n, 1)``."""
        if term.weights is not None:
            return np.atleast_2d(term.weights), np.zeros((1, 1))
        span, tail = self.span(column), float(self.tails[column])
        edges = self.edges[span][np.newaxis, :-1]
        noisy = term.centre is not None and term.is_event and term.points is None
        parts = (
            _tail_expectation(float(edges[0, 0]), -tail, term),
            (_readings if noisy else bin_integrals)(edges[:, :-1], edges[:, 1:], term),
            _tail_expectation(float(edges[0, -1]), tail, term),
        )
        pairs = [np.broadcast_arrays(*np.atleast_2d(*part)) for part in parts]
        values, logs = (np.hstack([pair[side] for pair in pairs]) for side in (0, 1))
        logs = np.where(values == 0, -math.inf, logs + self.log_heights[span])
        top = np.nan_to_num(logs.max(axis=1, keepdims=True), neginf=0.0)
        return values * np.exp(logs - top), top

    def draw(self, column: int, bins: Ints, term: Term | None, rng: np.random.Generator) -> Floats:
        """A value within each of the given bins, (n,), given the evidence in the term."""
        tail = float(self.tails[column])
        if not tail:
            return bins.astype(np.float64)
        term, bins = term or Term(), bins[:, np.newaxis]
        ends = np.concatenate([[-math.inf], self.edges[self.span(column)][:-1], [math.inf]])
        low = np.maximum(np.nextafter(ends[bins], math.inf), term.low)
        low = np.where(low == -np.finfo(np.float64).max, -math.inf, low)
        high = np.minimum(ends[bins + 1], term.high)
        outward = (bins == len(ends) - 2).astype(np.float64) - (bins == 0)
        shares = rng.random(bins.shape)
        depth = -tail * np.log1p(shares * np.expm1((low - high) / tail))
        start = np.where(outward < 0, high, low)
        values = start + np.where(outward == 0, shares * (high - start), outward * depth)
        if term.centre is not None:
            centres = np.nan_to_num(term.centre) - outward * term.spread**2 / tail
            noisy = normal_sample(centres, np.full(bins.shape, term.spread), Term(low=low, high=high), rng)
            values = np.where(np.isnan(term.centre), values, noisy)
        return np.asarray(np.clip(values, low, high)[:, 0])


class _Intervals(Record):
    count: int
    middles: Reals
    halves: Reals


class _Readings(Record):
    rows: int  # a whole number of vectors
    centres: Reals
    spread: float
    polynomial: Reals
    logs: Reals  # (rows / lanes, intervals, lanes)


@Kernel
def _read_intervals(intervals: _Intervals, readings: _Readings) -> None:
    for start in range(0, readings.rows, LANES):
        centres, logs = load(readings.centres + start), readings.logs + start * intervals.count
        for index in range(intervals.count):
            z, half = abs(centres - intervals.middles[index]) / readings.spread, intervals.halves[index]
            log = log_window(minimum(z, 1e300), min(half / readings.spread, 1e300), readings.polynomial)
            store(logs + index * LANES, where(centres == centres, log, math.log(2 * half)))


def _readings(starts: Floats, stops: Floats, term: Term) -> tuple[Floats, Floats]:
    """`bin_integrals` of a noisy reading, compiled, since every row has its own."""
    low, count = np.clip(term.low, starts, stops), np.size(term.centre)
    halves = np.maximum(np.minimum(stops, term.high) - low, 0.0) / 2
    intervals = _Intervals(count=low.size, middles=low + halves, halves=halves)
    centres = np.resize(np.asarray(term.centre, dtype=np.float64), count + -count % LANES)
    readings = _Readings(rows=len(centres), centres=centres, spread=term.spread, polynomial=tail_polynomial())
    readings.logs = logs = np.empty((len(centres) // LANES, low.size, LANES))
    _read_intervals.call(intervals.address, readings.address)
    return np.ones((1, 1)), logs.swapaxes(1, 2).reshape(len(centres), -1)[:count]


def _tail_expectation(edge: float, tail: float, term: Term) -> tuple[Floats, Floats]:
    """The integral of ``term(x) * exp((edge - x) / tail)`` past an edge; a negative tail points down."""
    low = np.maximum(term.low, edge if tail > 0 else -math.inf)
    high = np.minimum(term.high, math.inf if tail > 0 else edge)
    if term.points is not None:
        return np.zeros(np.shape(low + 0 * edge)), np.zeros(())
    with np.errstate(invalid="ignore"):
        length = np.nan_to_num((high - low) / abs(tail), nan=0.0, posinf=math.inf).clip(0)
    start = np.where(length > 0, low if tail > 0 else high, edge)
    if term.is_event:
        values = -np.expm1(-length)
    else:
        reach = np.minimum(length, _TAIL_LENGTH)

        def integrand(position: Any) -> Floats:
            # The square crowds the nodes towards the edge, where the mass is.
            depth = position**2 * reach
            return np.asarray(term.integrand(start + depth * tail) * np.exp(-depth) * 2 * position * reach)

        values = unit_integral(integrand, reach.ndim, _NODES if term.function is None else None)
    values, log_scale = values * abs(tail), (edge - start) / tail
    if term.centre is None:
        return values, log_scale
    # An exponential times a normal density is a shifted normal density.
    centre = np.nan_to_num(term.centre)
    inside = Term(power=term.power, low=low, high=np.maximum(low, high), function=term.function)
    noisy, noisy_scale = normal_expectation(centre - term.spread**2 / tail, term.spread, inside)
    noisy_scale = noisy_scale + (edge - centre) / tail + (term.spread / tail) ** 2 / 2
    unread = np.isnan(term.centre)
    return np.where(unread, values, noisy), np.where(unread, log_scale, noisy_scale)
