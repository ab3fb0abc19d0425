"""The E-step: a circuit's likelihoods and statistics, a tile of rows at a time."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from credalpc.arrays import Floats, Ints, aligned_zeros
from credalpc.engine.threads import parallel_map
from credalpc.model.layout import Layout, spans
from credalpc.model.leaves.base import Leaf
from credalpc.tiles.downward import downward
from credalpc.tiles.matrices import LANES, Reals
from credalpc.tiles.schedule import Operation, cost, flow_rows, in_parts, operations, tables
from credalpc.tiles.tile import DENSE, FEW, FLOW, KEPT, LOGS, LOOKUP, VALUE, WIDTH, load_codes
from credalpc.tiles.upward import leaf_logs, root_logs, upward
from credalpc.train.marginals import Marginals
from credalpc.train.parameters import Parameters

#: A tile has as many rows as keep its values within this many bytes, up to this many.
_TILE_BYTES, _MOST_LANES = 32 << 20, 256
#: In the units of `cost`, for a whole tile.
_WORTH_A_THREAD = 8_000_000


class _Part(NamedTuple):
    """Operations that one thread runs, the values of those that are LOGS, and scratch space."""

    ops: range
    logs: slice
    spare: Reals
    pairs: Reals


class Passes:
    """Runs one circuit on batches of about ``batch`` rows. Its answers do not depend on ``threads``.

    With ``keeping``, `tiles` gives the flows of all leaves, and `flow_rows` says where each unit's are.
    The statistics are then incomplete.
    """

    def __init__(
        self,
        layout: Layout,
        whole: Marginals,
        smoothing: float,
        batch: int,
        threads: int = 1,
        keeping: bool = False,
    ) -> None:
        ops, parts = in_parts(operations(layout))
        for op in ops:
            op.kept |= keeping and op.kind in (LOGS, LOOKUP)
        self.parameters = Parameters(layout, ops, whole, smoothing, threads)
        dtype, units = self.parameters.dtype, sum(op.width for op in ops)
        most = int(np.clip(_TILE_BYTES // (units * dtype().itemsize), LANES, _MOST_LANES)) // LANES * LANES
        self._lanes = lanes = -(-batch // (LANES * -(-batch // most))) * LANES
        self._threads = threads if lanes * sum(cost(op, ops) for op in ops) > _WORTH_A_THREAD else 1
        flows, flow_count = flow_rows(ops, parts)
        self._feature_rows: dict[type, slice] = {}
        feature_count = 0
        for family, group in self.parameters.exponentials.items():
            size = len(group.columns) * group.prior.shape[1]
            self._feature_rows[family], feature_count = (
                slice(feature_count, feature_count + size),
                feature_count + size,
            )
        self._ops, self._links, self._segments = tables(
            layout, ops, self.parameters.starts, self._feature_links
        )
        self._ops[:, FLOW] = flows
        self._parts = self._place_values(ops, parts)
        self._kept = [(index, op) for index, op in enumerate(ops) if op.kept]
        self._given = [(index, op) for index, op in self._kept if op.given]
        kept = self._ops[:, KEPT] > 0
        self._kept_values, self._kept_flows = (
            spans(self._ops[kept, column], self._ops[kept, WIDTH]) for column in (VALUE, FLOW)
        )
        self._counted = [] if keeping else self._given
        self._coded = np.flatnonzero(whole.sizes)
        self._codes = np.empty((len(layout.variables), lanes), dtype=np.int32)
        self._features, self._values, self._flows = (
            aligned_zeros(rows, lanes, dtype=dtype) for rows in (feature_count, units, flow_count)
        )
        self._scales = aligned_zeros(len(ops), lanes)

    @cached_property
    def flow_rows(self) -> Ints:
        """By the circuit's numbers for its units, of which only those of leaves have a row."""
        layout = self.parameters.layout
        rows = np.full(len(layout.counts), -1)
        for index, op in self._kept:
            folded = (block for segment in op.segments for block in segment.blocks)
            for block in [op.block] if op.kind == LOOKUP else [*op.given, *folded]:
                rows[layout.units(block)] = self._ops[index, FLOW] + np.arange(op.width)
        return rows

    def _feature_links(self, family: type[Leaf], variables: list[int]) -> list[int]:
        """The first row of each variable's features."""
        group = self.parameters.exponentials[family]
        rows = self._feature_rows[family].start + group.prior.shape[1] * group.columns.searchsorted(variables)
        return list(rows)

    def _place_values(self, ops: list[Operation], parts: list[range]) -> list[_Part]:
        """Give each operation its rows of values, with each part's LOGS together for one call of ``exp``."""
        placed, end, dtype = [], 0, self.parameters.dtype
        for part in parts:
            start, rows, pairs = end, 2, 0
            for index in sorted(part, key=lambda index: ops[index].kind != LOGS):
                op = ops[index]
                self._ops[index, VALUE], end = end, end + op.width
                sizes = [size * len(blocks) for _, size, blocks in op.segments]
                terms = max(sizes, default=ops[op.children[0]].width if op.kind == DENSE else FEW)
                rows, pairs = max(rows, terms + op.width), max(pairs, terms * op.width)
            logs = slice(start, start + sum(ops[index].width for index in part if ops[index].kind == LOGS))
            placed.append(
                _Part(part, logs, aligned_zeros(rows, self._lanes, dtype=dtype), np.zeros(pairs + 16, dtype))
            )
        return placed

    def _load(self, table: Floats, rows: Ints) -> None:
        load_codes(table, rows, self._coded, self._codes)
        for family, group in self.parameters.exponentials.items():
            group.load(table[np.ix_(rows, group.columns)], self._features[self._feature_rows[family]])
        self._values[self._kept_values] = 0
        for index, op in self._given:
            logs = self._values[self._ops[index, VALUE] :][: op.width]
            for given in map(self.parameters.given.__getitem__, op.given):
                logs[:, : len(rows)] += given.logs(table[np.ix_(rows, given.columns)]).T

    def _up(self, part: _Part) -> None:
        where, weights = (self._ops, part.ops.start, part.ops.stop, self._links), self.parameters.weights
        buffers = self._values, self._scales, part.spare, self.parameters.tiny
        if len(logs := self._values[part.logs]):
            leaf_logs(*where, self._segments, weights, self._codes, self._features, *buffers)
            np.exp(logs, out=logs)
        upward(*where, weights, self._codes, *buffers)

    def _down(self, part: _Part) -> None:
        parameters = self.parameters
        downward(
            *(self._ops, part.ops.start, part.ops.stop, self._links, self._segments, parameters.weights),
            *(self._codes, self._features, self._values, self._scales, self._flows, parameters.statistics),
            *(part.spare, part.pairs, parameters.tiny),
        )

    def _below(self, function: Callable[[_Part], None]) -> None:
        parallel_map(function, self._parts[:-1], self._threads)

    def run(self, table: Floats, rows: Ints, weight: float) -> Floats:
        """Return the log-likelihoods of some rows of a C-ordered table, and add their statistics, times a weight.

        A row that is impossible under the current parameters adds nothing.
        """
        return np.concatenate([np.empty(0), *(logs for _, logs, _ in self.tiles(table, rows, weight))])

    def tiles(self, table: Floats, rows: Ints, weight: float) -> Iterator[tuple[Ints, Floats, Reals]]:
        """`run`, a tile at a time: its rows, their log-likelihoods, and the flows, with a column for each."""
        for start in range(0, len(rows), self._lanes):
            own = rows[start : start + self._lanes]
            self._load(table, own)
            self._below(self._up)
            self._up(self._parts[-1])
            logs = root_logs(self._ops, self._values, self._scales)[: len(own)]
            if weight:
                self._count(table, own, np.where(logs > -np.inf, weight, 0.0))
            yield own, logs, self._flows
            self._flows[self._kept_flows] = 0

    def _count(self, table: Floats, rows: Ints, weights: Floats) -> None:
        """Add the statistics of the tile whose values are in the buffers."""
        self._flows[self._ops[-1, FLOW], : len(rows)] = weights
        self._down(self._parts[-1])
        self._below(self._down)
        for index, op in self._counted:
            flows = self._flows[self._ops[index, FLOW] :][: op.width]
            for given in map(self.parameters.given.__getitem__, op.given):
                cells = table[np.ix_(rows, given.columns)]
                given.add(cells, flows[:, : len(rows)].T, self.parameters.statistics)
