"""The rules of the upward pass: which steps give the ends of a product or of a sum."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from credalpc.arrays import Floats
from credalpc.engine import choices, products, sums
from credalpc.engine.frame import CORNERS, LEVEL, LOWER, PRODUCT, ROWS, SIGNED_PRODUCT, SUM, UPPER
from credalpc.engine.kernel import Kernel
from credalpc.engine.program import Builder, Slots, Value
from credalpc.engine.simd import LANES
from credalpc.queries.settable import SetTable

# From this many units on, a block of greedy sets sorts each row once and has its units in the lanes.
_WORTH_POURING = 4


def by_unit(parts: Sequence[Slots]) -> Slots:
    """Operands for a step whose output k reads entry k of each part."""
    return [slot for unit in zip(*parts, strict=True) for slot in unit]


def both_ends(builder: Builder, emit: Callable[[int], Slots], precise: bool) -> Value:
    lower = emit(LOWER)
    return builder.value(lower, lower if precise else emit(UPPER))


def end_of(value: Value, end: int) -> Slots:
    return value.lower if end == LOWER else value.upper


def _elementwise(builder: Builder, kernel: Kernel, rule: int, parts: list[Slots], end: int = LOWER) -> Slots:
    count = len(parts)
    return builder.step(kernel, len(parts[0]), by_unit(parts), count=count, stride=count, rule=rule, end=end)


def multiply(builder: Builder, values: Sequence[Value]) -> Value:
    """The product of values that are all non-negative, or all precise."""
    if len(values) == 1:
        return values[0]
    return both_ends(
        builder,
        lambda end: _elementwise(
            builder, products.multiply, PRODUCT, [end_of(value, end) for value in values]
        ),
        all(value.precise for value in values),
    )


def multiply_intervals(builder: Builder, a: Value, b: Value) -> Value:
    """The product of two values of any sign."""
    if a.precise and b.precise:
        return multiply(builder, [a, b])
    return both_ends(
        builder, lambda end: _elementwise(builder, products.multiply_intervals, CORNERS, [*a, *b], end), False
    )


def multiply_carried(builder: Builder, carried: Slots, other: Value) -> Slots:
    """The lower end of a product with a value that depends on the inputs."""
    return _elementwise(builder, products.multiply_signed, SIGNED_PRODUCT, [carried, *other])


def combine_channels(builder: Builder, values: Sequence[Value]) -> Slots:
    """The lower end of the sum of each input times its own value."""
    width, count = len(values[0].lower), len(values)
    parts = [
        multiply_carried(builder, [slot] * width, value)
        for slot, value in zip(builder.inputs, values, strict=True)
    ]
    return builder.step(
        sums.add, width, by_unit(parts), count=count, stride=count, rule=SUM, reals=np.ones(width * count)
    )


def between_ends(builder: Builder, value: Value, unit: int, twins: Hashable) -> Value:
    """An imprecise leaf as a sum of its own two ends, so that it conflicts, and is pinned, as sums are."""
    width = len(value.lower)
    halves = np.full(2 * width, 0.5)
    fields: dict[str, Any] = {
        "count": 2,
        "stride": 2,
        "rule": SUM,
        "reals": halves,
        "unit": unit,
        "option": 1,
    }
    return both_ends(
        builder,
        lambda end: builder.step(choices.add_over_set, width, by_unit(value), end=end, twins=twins, **fields),
        False,
    )


def add_end(
    builder: Builder, table: SetTable, block: int, operands: Slots, end: int, largest: bool = False
) -> Slots:
    """One end of a block of sums. The operands are shared by all units, or given unit by unit."""
    weights: Floats = table.layout.weights(block)
    (width, count), imprecise = weights.shape, block in table.sets
    shared = len(operands) == count
    if not imprecise and np.count_nonzero(weights) == width and (weights.max(axis=1) == 1).all():
        return [
            operands[j if shared else k * count + j] for k, j in enumerate(weights.argmax(axis=1).tolist())
        ]
    if not imprecise and not largest and width == 1 and len(set(operands)) < count:
        # A leaf that pools its units gives the same slot for all of them.
        distinct, places = np.unique(operands, return_inverse=True)
        operands, count = distinct.tolist(), len(distinct)
        weights = np.bincount(places, weights[0]).astype(np.float64)[np.newaxis]
    reals = weights
    if largest:
        kernel = sums.take_largest
    elif shared and width >= _WORTH_POURING and (greedy := table.greedy(block)) is not None:
        kernel, reals = choices.add_poured, choices.pouring_tables(weights, greedy)
        builder.need_scratch(3 * (count + 4) + LANES)
    elif block in table.general:
        kernel = choices.add_over_set
    elif shared and width > 1 and weights.all():
        kernel = sums.add_dense
    else:
        kernel = sums.add
    return builder.step(
        kernel,
        width,
        operands,
        stage=LEVEL if imprecise else ROWS,
        twins=block if imprecise else None,
        cost=width * (count + 4) * (1 if kernel is sums.add_dense else 3),
        count=count,
        stride=0 if shared else count,
        rule=SUM,
        reals=reals,
        unit=table.layout.unit_start[block] if imprecise else -1,
        end=end,
    )


def add(builder: Builder, table: SetTable, block: int, operands: Value, largest: bool = False) -> Value:
    """Both ends of a block of sums."""
    return both_ends(
        builder,
        lambda end: add_end(builder, table, block, end_of(operands, end), end, largest),
        operands.precise and block not in table.sets,
    )
