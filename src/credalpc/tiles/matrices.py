"""Products of small matrices whose rows are a tile long, in float32 or float64.

At these sizes BLAS spends much of its time packing: on AVX-512 these kernels measured three times as fast.
Each keeps a block of four by four vectors in registers. Arrays are read flat, from an offset.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from credalpc.engine.jit import jit

Reals = NDArray[Any]

#: The length of a tile must be a multiple of this.
LANES = 64
#: Bytes of one row in a block. Narrower processors have a quarter of the room in their registers.
_SPAN = 256 if binding.get_host_cpu_features().get("avx512f") else 64
_DOT_LANES = 16


def _primitive(typer: Callable[..., Any]) -> Callable[..., Any]:
    """A function that kernels call without its first argument."""
    return cast(Callable[..., Any], intrinsic(typer))


class _Vectors:
    """Emits operations on vectors of one length, read from and written to flat arrays."""

    def __init__(self, context: Any, builder: Any, array: Any, length: int) -> None:
        self._context, self._builder, self._array = context, builder, array
        self.kind = ir.VectorType(context.get_value_type(array.dtype), length)
        self._name = f"llvm.fmuladd.v{length}f{array.dtype.bitwidth}"

    def address(self, kind: Any, array: Any, *offsets: Any) -> Any:
        pointer = self._context.make_array(kind)(self._context, self._builder, array).data
        for offset in offsets:
            pointer = self._builder.gep(pointer, [offset])
        return pointer

    def load(self, pointer: Any) -> Any:
        return self._builder.load(self._builder.bitcast(pointer, self.kind.as_pointer()), align=4)

    def store(self, pointer: Any, vector: Any) -> None:
        self._builder.store(vector, self._builder.bitcast(pointer, self.kind.as_pointer()), align=4)

    def pick(self, a: Any, b: Any, lanes: Any) -> Any:
        return self._builder.shuffle_vector(
            a, b, ir.Constant(ir.VectorType(ir.IntType(32), self.kind.count), lanes)
        )

    def spread(self, pointer: Any) -> Any:
        blank = ir.Constant(self.kind, ir.Undefined)
        return self.pick(
            self._builder.insert_element(blank, self._builder.load(pointer), ir.IntType(32)(0)), blank, None
        )

    def sums(self, count: Any, size: int, pairs: Callable[[Any], list[tuple[Any, Any]]]) -> list[Any]:
        """For each of ``size`` pairs of vectors, the sum of its products over a loop."""
        builder = self._builder
        fma = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(self.kind, [self.kind] * 3), self._name
        )
        totals = [cgutils.alloca_once_value(builder, ir.Constant(self.kind, None)) for _ in range(size)]
        with cgutils.for_range(builder, count) as loop:
            for total, pair in zip(totals, pairs(loop.index), strict=True):
                builder.store(builder.call(fma, [*pair, builder.load(total)]), total)
        return [builder.load(total) for total in totals]


@_primitive
def from_row(typing: Any, table: Any, row: Any) -> Any:
    """A pointer into a matrix, so that one loop, which starts up only once, can run over several rows."""

    def lower(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        array = context.make_array(table)(context, builder, given[0])
        return builder.gep(array.data, [builder.mul(given[1], builder.extract_value(array.shape, 1))])

    return types.CPointer(table.dtype)(table, types.int64), lower


@_primitive
def _four_rows(
    typing: Any, a: Any, rows: Any, step: Any, b: Any, stride: Any, count: Any, out: Any, places: Any
) -> Any:
    """``out[places[i]:] = sum over j of a[rows[i] + j * step] * b[places[4] + j * stride:]``, for one span."""

    def lower(context: Any, builder: Any, signature: Any, given: Any) -> None:
        vectors = _Vectors(context, builder, b, _SPAN * 8 // b.dtype.bitwidth)
        starts, offsets = (cgutils.unpack_tuple(builder, given[index]) for index in (1, 7))

        def pairs(j: Any) -> list[tuple[Any, Any]]:
            right = vectors.load(vectors.address(b, given[3], offsets[4], builder.mul(j, given[4])))
            along = builder.mul(j, given[2])
            return [(vectors.spread(vectors.address(a, given[0], start, along)), right) for start in starts]

        for offset, total in zip(offsets, vectors.sums(given[5], 4, pairs), strict=False):
            vectors.store(vectors.address(out, given[6], offset), total)

    return types.void(a, rows, types.int64, b, types.int64, types.int64, out, places), lower


@_primitive
def _sixteen_dots(typing: Any, a: Any, left: Any, b: Any, right: Any, count: Any, out: Any) -> Any:
    """``out[4 * i + j] = a[left[i]:] @ b[right[j]:]``, over ``count`` vectors."""

    def lower(context: Any, builder: Any, signature: Any, given: Any) -> None:
        vectors = _Vectors(context, builder, a, _DOT_LANES)

        def pairs(index: Any) -> list[tuple[Any, Any]]:
            along = builder.mul(index, index.type(_DOT_LANES))
            xs, ys = (
                [
                    vectors.load(vectors.address(kind, array, start, along))
                    for start in cgutils.unpack_tuple(builder, starts)
                ]
                for kind, array, starts in ((a, *given[:2]), (b, *given[2:4]))
            )
            return [(x, y) for x in xs for y in ys]

        # Adding neighbours, two vectors at a time, leaves each total in its own lane.
        totals, halves = (
            vectors.sums(given[4], 16, pairs),
            [list(range(odd, 2 * _DOT_LANES, 2)) for odd in (0, 1)],
        )
        while len(totals) > 1:
            neighbours = zip(totals[::2], totals[1::2], strict=True)
            totals = [builder.fadd(*(vectors.pick(x, y, half) for half in halves)) for x, y in neighbours]
        vectors.store(vectors.address(out, given[5]), totals[0])

    return types.void(a, left, b, right, types.int64, out), lower


@jit
def multiply(
    a: Reals,
    start: int,
    down: int,
    across: int,
    rows: int,
    count: int,
    b: Reals,
    first: int,
    out: Reals,
    place: int,
) -> None:
    """``out[place + i] = sum over j of a[start + i * down + j * across] * b[first + j]``, for each of the rows."""
    lanes, last = b.shape[1], rows - 1
    for t in range(0, lanes, _SPAN // b.itemsize):
        for i in range(0, rows, 4):
            # Past the last row, that row is worked out again.
            j, k, m, at = min(i + 1, last), min(i + 2, last), min(i + 3, last), place * lanes + t
            starts = (start + i * down, start + j * down, start + k * down, start + m * down)
            places = (at + i * lanes, at + j * lanes, at + k * lanes, at + m * lanes, first * lanes + t)
            _four_rows(a, starts, across, b, lanes, count, out, places)


@jit
def dots(a: Reals, left: int, rows: int, b: Reals, right: int, columns: int, out: Reals) -> None:
    """``out[i * columns + j] = a[left + i] @ b[right + j]``. The 16 entries after those are scratch space."""
    lanes, end = a.shape[1], rows * columns
    spare, bottom, edge = out[end:], left + rows - 1, right + columns - 1
    for i in range(0, rows, 4):
        x = left + i
        xs = (x * lanes, min(x + 1, bottom) * lanes, min(x + 2, bottom) * lanes, min(x + 3, bottom) * lanes)
        for j in range(0, columns, 4):
            y = right + j
            ys = (y * lanes, min(y + 1, edge) * lanes, min(y + 2, edge) * lanes, min(y + 3, edge) * lanes)
            _sixteen_dots(a, xs, b, ys, lanes // _DOT_LANES, spare)
            if i + 4 <= rows and j + 4 <= columns:
                for k in range(16):
                    out[np.uint64((i + k // 4) * columns + j + k % 4)] = spare[k]
            else:
                for k in range(16):
                    if i + k // 4 < rows and j + k % 4 < columns:
                        out[np.uint64((i + k // 4) * columns + j + k % 4)] = spare[k]
