"""Likelihoods of a large circuit over categories in float32, where no value can underflow."""

import math
from collections import Counter, defaultdict

import numpy as np

from credalpc.arrays import Floats, Ints, aligned_zeros
from credalpc.data.rows import Rows
from credalpc.engine.threads import parallel_map
from credalpc.model.layout import Layout
from credalpc.tiles.matrices import LANES
from credalpc.tiles.schedule import Operation, operations, tables
from credalpc.tiles.tile import DENSE, LOGS, LOOKUP, MIX, STACK, VALUE, load_codes
from credalpc.tiles.upward import root_logs, upward

#: From this many parameters and this mean width on, a likelihood is worth the rounding of float32.
_MANY, _WIDE = 1_000_000, 8
#: Values below the first are flushed to zero. That does no harm while all that count stay above the second.
_TINY, _LEAST = np.float32(2e-38), 1e-30
_TILE, _CHUNK = 2 * LANES, 16 * LANES


def _is_safe(layout: Layout, ops: list[Operation]) -> bool:
    """Whether, for any row, each operation's values stay within the range of float32 around its scale."""
    floors: list[float] = []
    for op in ops:
        below = [floors[child] for child in op.children]
        least = float(layout.own_parameters(op.block).min()) if op.block >= 0 else 1.0
        if op.kind == DENSE:
            # A mean of its terms, the largest of which is at least 1 if they have just been rescaled.
            floor = below[0] if ops[op.children[0]].kind in (LOOKUP, DENSE) else max(below[0], least)
        else:
            floor = least * (min(below) / 2 if op.kind == MIX else math.prod(below) / 2 ** len(below))
        if op.kind == LOGS or (op.kind != STACK and floor < _LEAST):
            return False
        floors.append(0.0 if op.kind == STACK else floor)
    return True


def _value_rows(ops: list[Operation]) -> tuple[list[int], int]:
    """Where each operation's values are, and the rows needed. Rows are reused once read, to stay in cache."""
    readers = Counter(child for op in ops for child in op.children)
    free: dict[int, list[int]] = defaultdict(list)
    rows, end = [], 0
    for op in ops:
        row, end = (free[op.width].pop(), end) if free[op.width] else (end, end + op.width)
        rows.append(row)
        for child in op.children:
            readers[child] -= 1
            free[ops[child].width] += [rows[child]] * (not readers[child])
    return rows, end


class SinglePrecision:
    """A circuit's weights in float32, with the operations that read them."""

    def __init__(self, layout: Layout, ops: list[Operation]) -> None:
        weighted = [op for op in ops if op.block >= 0]
        parts = [
            layout.weights(op.block).T if op.kind == LOOKUP else layout.weights(op.block) for op in weighted
        ]
        ends = np.cumsum([0, *(part.size for part in parts)]).tolist()
        self._weights = np.empty(ends[-1], np.float32)
        for start, part in zip(ends, parts, strict=False):
            self._weights[start : start + part.size].reshape(part.shape)[:] = part
        self._ops, self._links, _ = tables(
            layout, ops, {op.block: end for op, end in zip(weighted, ends, strict=False)}
        )
        self._ops[:, VALUE], self._units = _value_rows(ops)
        self._columns: Ints = np.arange(len(layout.variables))

    @classmethod
    def of(cls, layout: Layout) -> "SinglePrecision | None":
        """The pass for a circuit, made once, or None if the circuit is not one for float32."""
        if "single" not in layout.cache:
            large = layout.parameters.size >= _MANY and layout.widths.mean() >= _WIDE
            ops = operations(layout) if large else []
            layout.cache["single"] = cls(layout, ops) if large and _is_safe(layout, ops) else None
        found: SinglePrecision | None = layout.cache["single"]
        return found

    def log_likelihood(self, rows: Rows, threads: int) -> Floats:
        logs = np.empty(len(rows))
        size = min(_CHUNK, _TILE * max(1, -(-len(rows) // (_TILE * threads))))

        def run(start: int) -> None:
            cells = Rows.of(rows.chunk(start, min(start + size, len(rows))), rows.columns).matrix()
            self._fill(cells, logs[start : start + size])

        parallel_map(run, range(0, len(rows), size), threads)
        return logs

    def _fill(self, cells: Floats, logs: Floats) -> None:
        ops, lanes = self._ops, _TILE if len(cells) > LANES else LANES
        codes, scales = np.empty((len(self._columns), lanes), np.int32), np.zeros((len(ops), lanes))
        values, spare = (aligned_zeros(rows, lanes, dtype=np.float32) for rows in (self._units, 2))
        for start in range(0, len(cells), lanes):
            own = np.arange(start, min(start + lanes, len(cells)))
            load_codes(cells, own, self._columns, codes)
            upward(ops, 0, len(ops), self._links, self._weights, codes, values, scales, spare, _TINY)
            logs[own] = root_logs(ops, values, scales)[: len(own)]
        logs[(cells < 0).any(axis=1)] = -math.inf
        # Rounding would leave a row without evidence a little off 0.
        logs[np.isnan(cells).all(axis=1)] = 0.0
