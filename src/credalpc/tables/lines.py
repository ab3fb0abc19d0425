"""The lines of a CSV file, compiled: Arrow takes about as long to print a row as a small model to score it.

A number gets the fewest digits that read back as the same float, spelt as Python's ``repr`` spells it. The
digits are found by Raffaello Giulietti's Schubfach method.
"""

from typing import Any

import numpy as np
from numba import types, uint64
from numba.extending import intrinsic
from numpy.typing import NDArray

from credalpc.arrays import Bools, Ints
from credalpc.engine.jit import jit

Bytes = NDArray[np.uint8]

_DIGITS, _NUMBER_BYTES = 17, len("-1.2345678901234567e-308")
_LOWEST_POWER = -292
_ZERO, _POINT, _PLUS, _MINUS, _E, _NEWLINE = b"0.+-e\n"
_INFINITY = np.frombuffer(b"inf", np.uint8)
_PAIRS = np.frombuffer("".join(f"{pair:02}" for pair in range(100)).encode(), np.uint8)


def _leading_bits(power: int) -> tuple[int, int]:
    """The first 128 bits of ``10**power``, rounded up, as two words."""
    top, bottom = (10**power, 1) if power >= 0 else (1, 10**-power)
    shift = 128 - top.bit_length() if power >= 0 else 127 + bottom.bit_length()
    return divmod(-((-top << max(shift, 0)) // (bottom << max(-shift, 0))), 1 << 64)


_POWERS = np.array([_leading_bits(power) for power in range(_LOWEST_POWER, 325)], dtype=np.uint64)


def _wide_product(_: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, words: Any) -> Any:
        word = words[0].type
        double = type(word)(128)
        product = builder.mul(*(builder.zext(factor, double) for factor in words))
        return builder.trunc(builder.lshr(product, double(64)), word)

    return types.uint64(types.uint64, types.uint64), generate


_high_word: Any = intrinsic(_wide_product)


@jit
def _scaled(value: int, power: int) -> int:
    """The top word of ``value`` times the leading bits of ``10**power``, made odd if that is not exact."""
    factor, high, low = uint64(value), _POWERS[power - _LOWEST_POWER, 0], _POWERS[power - _LOWEST_POWER, 1]
    carried = _high_word(low, factor)
    middle = high * factor + carried
    return np.int64(_high_word(high, factor)) + (middle < carried) | (middle > uint64(1))  # type: ignore[no-any-return]


@jit
def _shortest(fraction: int, biased: int) -> tuple[int, int]:
    """The digits and the power of ten of the shortest decimal that rounds to a positive float."""
    whole, twos = fraction | (biased > 0) << 52, max(biased, 1) - 1075
    # At a power of two, the float below is half as far away as the one above.
    lopsided = fraction == 0 and biased > 1
    # The constants are log10(2), log10(4 / 3) and log2(10) in fixed point.
    tens = (twos * 1262611 - lopsided * 524031) >> 22
    shift = twos + (-tens * 1741647 >> 19) + 1
    # In quarters of 10**tens: the float, and the ends of the interval that rounds to it.
    centre = _scaled(4 * whole << shift, -tens)
    low = _scaled(4 * whole - 2 + lopsided << shift, -tens) + (whole & 1)
    high = _scaled(4 * whole + 2 << shift, -tens) - (whole & 1)
    digits = centre >> 2
    # The interval is too narrow for two multiples of ten, and wide enough for one whole number.
    rounded = high // 40 * 10
    shorter = (digits >= 10) & (low <= 4 * rounded)
    nearer_above = (centre & 3) + (digits & 1) > 2
    digits += (low > 4 * digits) | nearer_above & (4 * digits + 4 <= high)
    return digits + shorter * (rounded - digits), tens


@jit
def _put_digits(out: Bytes, at: int, digits: int, count: int) -> None:
    """Write exactly ``count`` digits. Unsigned numbers make both division and indexing cheaper."""
    rest = uint64(digits)
    for end in range(count, 1, -2):
        pair, rest = uint64(2) * (rest % uint64(100)), rest // uint64(100)
        out[uint64(at + end - 2)], out[uint64(at + end - 1)] = _PAIRS[pair], _PAIRS[pair + uint64(1)]
    if count % 2:
        out[uint64(at)] = _ZERO + np.int64(rest)


@jit
def _put_decimal(out: Bytes, at: int, digits: int, power: int) -> int:
    """Write ``digits * 10**power``, and return where it ends."""
    while 0 < digits < 10**15:
        digits, power = 10 * digits, power - 1
    short = digits < 10**16  # As likely as not, so a branch would be slow.
    digits, exponent = digits * (1 + 9 * short), power - short + _DIGITS - 1 if digits else 0
    plain = -4 <= exponent < 16
    shift = exponent if plain else 0
    # The digits go in one place to the right, and those before the point then move left.
    start, point = at + 1 + max(-shift, 0), at + 1 + max(shift, 0)
    _put_digits(out, at, 0, 6)
    head = uint64(digits) // uint64(10**8)
    _put_digits(out, start, head, 9)
    _put_digits(out, start + 9, uint64(digits) - head * uint64(10**8), 8)
    if shift >= 0:
        _put_bytes(out, at, out, at + 1, point + 1)
    out[uint64(point)], end = _POINT, start + _DIGITS
    while end > point + 1 + plain and out[uint64(end - 1)] == _ZERO:
        end -= 1
    return end if plain else _put_exponent(out, end - (end == point + 1), exponent)


@jit
def _put_exponent(out: Bytes, at: int, exponent: int) -> int:
    out[at], out[at + 1] = _E, _MINUS if exponent < 0 else _PLUS
    count = 2 if abs(exponent) < 100 else 3
    _put_digits(out, at + 2, abs(exponent), count)
    return at + 2 + count


@jit
def _put_bytes(out: Bytes, at: int, text: Bytes, start: int, stop: int) -> int:
    while start < stop:
        out[uint64(at)], at, start = text[uint64(start)], at + 1, start + 1
    return at


@jit
def _put_number(out: Bytes, at: int, bits: int) -> int:
    """Write the float with these bits, or nothing for NaN."""
    fraction, biased = bits & (1 << 52) - 1, bits >> 52 & 2047
    if biased == 2047 and fraction:
        return at
    out[uint64(at)] = _MINUS
    at += bits < 0
    if biased == 2047:
        return _put_bytes(out, at, _INFINITY, 0, len(_INFINITY))
    digits, power = _shortest(fraction, biased) if fraction or biased else (0, 0)
    return _put_decimal(out, at, digits, power)


@jit
def _put_lines(out: Bytes, cells: Ints, numeric: Bools, text: Bytes, offsets: Ints, separator: int) -> int:
    at = 0
    for row in range(cells.shape[1]):
        for column in range(len(cells)):
            cell = cells[column, row]
            if numeric[column]:
                at = _put_number(out, at, cell)
            else:
                at = _put_bytes(out, at, text, offsets[uint64(cell)], offsets[uint64(cell + 1)])
            out[uint64(at)], at = separator, at + 1
        out[at - 1] = _NEWLINE
    return at


def join_lines(cells: Ints, numeric: Bools, text: Bytes, offsets: Ints, separator: str) -> memoryview:
    """The bytes of a line for each row.

    ``cells`` is (columns, rows). A cell of a ``numeric`` column is a float's bits, and any other cell ``i``
    stands for ``text[offsets[i] : offsets[i + 1]]``.
    """
    lengths = np.diff(offsets)
    room = (
        _NUMBER_BYTES * len(column) if numbers else lengths[column].sum()
        for column, numbers in zip(cells, numeric, strict=True)
    )
    out = np.empty(cells.size + sum(room), dtype=np.uint8)
    return out[: _put_lines(out, cells, numeric, text, offsets, ord(separator))].data
