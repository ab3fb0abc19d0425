"""A circuit's parameters and their statistics, in the order in which the passes of EM read them."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.threads import parallel_map
from credalpc.model.checks import checked
from credalpc.model.layout import Layout, spans
from credalpc.model.leaves.base import Leaf
from credalpc.model.leaves.categorical import Categorical
from credalpc.tiles.matrices import Reals
from credalpc.tiles.schedule import MOST_LOOKED_UP, Operation, Segment
from credalpc.tiles.tile import DENSE, LOOKUP, NEVER, PRODUCT
from credalpc.tiles.weights import reweigh
from credalpc.train.leaves import ExponentialUnits, GivenLeaf
from credalpc.train.marginals import Marginals

#: From this many parameters on, float32 is worth its rounding.
_MANY = 20_000
#: No weight of a sum may start below this in float32, or products of them could underflow.
_LEAST_WEIGHT = 1e-9
_WORTH_A_THREAD = 200_000


class Snapshot(NamedTuple):
    """The parameters at some point of training."""

    weights: Reals
    tables: list[Floats]
    leaves: list[Leaf]


class _Units(NamedTuple):
    """Units of many leaves, each with ``size`` consecutive entries from ``start`` on."""

    start: int
    size: int
    blocks: Ints
    units: Ints

    @property
    def place(self) -> slice:
        return slice(self.start, self.start + self.size * len(self.blocks))


class Parameters:
    """Flat ``weights`` for the kernels, and beside them flat ``statistics``, which add over rows.

    First come the weights of sums and of looked-up leaves, then the coefficients of each group of segments,
    then the statistics of given leaves. The parameters before training are the prior: every unit has
    ``smoothing`` rows' worth of them.
    """

    def __init__(
        self, layout: Layout, ops: list[Operation], whole: Marginals, smoothing: float, threads: int
    ) -> None:
        self.layout, self._smoothing = layout, smoothing
        self.starts: dict[int, int] = {}  # by block, and for a segment by its first block
        self._weighted, self._end = [op.block for op in ops if op.block >= 0], 0
        self._turned = {op.block for op in ops if op.kind == LOOKUP}
        for block in self._weighted:
            self.starts[block], self._end = self._end, self._end + layout.own_parameters(block).size
        groups = self._place_segments([segment for op in ops for segment in op.segments])
        self._coded = [units for family, units in groups if family.exponential is None]
        self.exponentials = {
            family: ExponentialUnits(
                family.exponential, layout, units.blocks, units.units, whole, units.place
            )
            for family, units in groups
            if family.exponential is not None
        }
        self._segments = [units for _, units in groups]
        self.given: dict[int, GivenLeaf] = {}
        for block in (block for op in ops for block in op.given):
            self.given[block] = GivenLeaf(layout, block, whole, self._end)
            self._end = self.given[block].place.stop
        self.dtype = np.float32 if self._suits_float32(ops) else np.float64
        self.tiny: Any = self.dtype(1e-17 if self.dtype == np.float32 else 1e-290)
        self._prior = self._read_prior()
        self.weights = self._prior.copy()
        self.statistics: Reals = np.zeros(self._end, self.dtype)
        tables = [
            (self.starts[block], *layout.weights(block).shape, block in self._turned)
            for block in self._weighted
        ]
        tables += [(units.start, len(units.blocks), units.size, False) for units in self._coded]
        self._tables = np.array(tables, dtype=np.int64).reshape(-1, 4)
        self._threads = threads if self._end > _WORTH_A_THREAD else 1
        self._write_coefficients()
        # From here on only the shapes are read, so the circuit's own parameters need not be kept alive.
        self.layout = replace(layout, parameters=np.broadcast_to(np.nan, layout.parameters.shape))

    def _place_segments(self, segments: list[Segment]) -> list[tuple[type[Leaf], _Units]]:
        members = defaultdict(list)
        for segment in segments:
            members[segment.family, segment.size].append(segment.blocks)
        groups = []
        for (family, size), lists in members.items():
            start, blocks, units = self._end, [], []
            for own in lists:
                width = self.layout.width_list[own[0]]
                self.starts[own[0]], self._end = self._end, self._end + width * len(own) * size
                blocks.append(np.tile(own, width))
                units.append(np.arange(width).repeat(len(own)))
            groups.append((family, _Units(start, size, np.concatenate(blocks), np.concatenate(units))))
        return groups

    def _suits_float32(self, ops: list[Operation]) -> bool:
        """Whether the circuit is large, and all its values stay within a few powers of ten of their block's."""
        if self._end < _MANY or self.exponentials or self.given or not self._smoothing:
            return False
        for op in ops:
            # Factors of unbounded range, or many leaves, could each flush the units that the others keep.
            kinds = Counter(ops[child].kind for child in op.children if op.kind == PRODUCT)
            if kinds.total() - kinds[DENSE] - kinds[LOOKUP] > 1 or kinds[LOOKUP] > MOST_LOOKED_UP:
                return False
        sums = (op.block for op in ops if op.block >= 0 and op.kind != LOOKUP)
        return all(self.layout.own_parameters(block).min() >= _LEAST_WEIGHT for block in sums)

    def _entries(self, units: _Units) -> Ints:
        starts = self.layout.parameter_start[units.blocks] + units.units * units.size
        return spans(starts, np.full(len(starts), units.size))

    def _rows(self, flat: Reals, block: int) -> Reals:
        """A view of one block's entries with a row per unit."""
        own, width = (
            flat[self.starts[block] :][: self.layout.own_parameters(block).size],
            self.layout.width_list[block],
        )
        return own.reshape(-1, width).T if block in self._turned else own.reshape(width, -1)

    def _read_prior(self) -> Reals:
        prior = np.empty(self._end, self.dtype)
        for block in self._weighted:
            self._rows(prior, block)[:] = self.layout.weights(block)
        for units in self._coded:
            prior[units.place] = self.layout.parameters[self._entries(units)]
        for leaves in self._fitted_apart():
            prior[leaves.place] = leaves.prior.ravel()
        return prior

    def _fitted_apart(self) -> list[ExponentialUnits | GivenLeaf]:
        return [*self.exponentials.values(), *self.given.values()]

    def _write_coefficients(self) -> None:
        for units in self._coded:
            own = self.weights[units.place]
            with np.errstate(divide="ignore"):
                np.maximum(np.log(own, out=own), NEVER, out=own)
        for group in self.exponentials.values():
            group.write(self.weights)

    def assume_rows(self, rows: float) -> None:
        """Set the statistics as if this many rows had been drawn from the circuit, and spread evenly."""
        layout, flat = self.layout, self.statistics
        known = np.where(np.isnan(layout.counts), rows / layout.widths.repeat(layout.widths), layout.counts)
        counts, firsts = np.minimum(known, rows), np.array(layout.unit_start)
        for block in self._weighted:
            self._rows(flat, block)[:] = (
                self._rows(self._prior, block) * counts[layout.units(block), np.newaxis]
            )
        places = [(leaf.place, layout.units(leaf.block)) for leaf in self.given.values()]
        for place, units in [
            *places,
            *((own.place, firsts[own.blocks] + own.units) for own in self._segments),
        ]:
            own = counts[units, np.newaxis]
            flat[place] = (self._prior[place].reshape(len(own), -1) * own).ravel()

    def update(self, kept: float) -> None:
        """The M-step. Of the statistics, only the share ``kept`` then remains."""
        strength, share = self.dtype(self._smoothing), self.dtype(kept)
        parallel_map(
            lambda tables: reweigh(
                tables, self.statistics, self._prior, strength, share, self.weights, self.tiny
            ),
            np.array_split(self._tables, 4 * self._threads - 3),
            self._threads,
        )
        for leaves in self._fitted_apart():
            leaves.update(self.statistics, self._smoothing)
            self.statistics[leaves.place] *= kept
        self._write_coefficients()

    def snapshot(self) -> Snapshot:
        tables = [group.table for group in self.exponentials.values()]
        return Snapshot(self.weights.copy(), tables, [given.leaf for given in self.given.values()])

    def restore(self, snapshot: Snapshot) -> None:
        self.weights[:] = snapshot.weights
        for group, table in zip(self.exponentials.values(), snapshot.tables, strict=True):
            group.table = table
        for given, leaf in zip(self.given.values(), snapshot.leaves, strict=True):
            given.use(leaf)

    def counts(self) -> Floats:
        """The rows that each unit saw, by the statistics; NaN for a product."""
        layout = self.layout
        counts, firsts = np.full(len(layout.counts), np.nan), np.array(layout.unit_start)
        for block in self._weighted:
            own = self._rows(self.statistics, block)
            counts[layout.units(block)] = own.sum(axis=1, dtype=np.float64)
        for units in self._segments:
            own = self.statistics[units.place].reshape(-1, units.size)
            coded = issubclass(layout.family(int(units.blocks[0])), Categorical)
            counts[firsts[units.blocks] + units.units] = own.sum(axis=1) if coded else own[:, 0]
        for block, given in self.given.items():
            counts[layout.units(block)] = self.statistics[given.place][:: given.prior.shape[1]]
        return counts

    def finish(self, counts: Floats) -> Layout:
        """End training with the fitted circuit, in which each row of weights sums to 1 in float64."""
        del self.statistics, self._prior
        layout, flat = self.layout, np.empty(self.layout.parameters.shape)
        for block in self._weighted:
            own = flat[layout.parameter_start[block] : layout.parameter_start[block + 1]]
            own[:] = _normalized(self._rows(self.weights, block))
        for units in self._coded:
            logs = self.weights[units.place].reshape(-1, units.size)
            flat[self._entries(units)] = _normalized(np.exp(logs, dtype=np.float64))
        for group in self.exponentials.values():
            flat[group.entries] = group.table
        for block, given in self.given.items():
            flat[layout.parameter_start[block] : layout.parameter_start[block + 1]] = given.leaf.parameters
        return checked(replace(layout, parameters=flat, counts=counts))


def _normalized(weights: Reals) -> Floats:
    rows = weights.astype(np.float64)
    return np.asarray(rows / rows.sum(axis=1, keepdims=True)).ravel()
