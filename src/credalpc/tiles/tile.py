"""How a tile of rows and its operations are held, for the passes in both directions.

An operation's values are a ``(units, rows)`` matrix of plain floats, with one power of two for each row, so
that a block of sums is a matrix product.
"""

import math
from typing import Any, Final, cast

import numba
import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints
from credalpc.engine.jit import Function, jit
from credalpc.tiles.matrices import Reals

Codes = NDArray[np.int32]

# A product of leaves in logarithms, one categorical leaf, and the blocks. A sum of several children is a
# STACK of their units and then a DENSE.
LOGS, LOOKUP, PRODUCT, OUTER, STACK, DENSE, MIX = range(7)
# The columns of a table of operations. LINK is the first of COUNT links, which are operations, or the
# segments of a LOGS. A LOOKUP has its variable there, and its categories as COUNT, and a row of
# weights for each category. If KEPT, Python starts its values and clears its flows.
KIND, WIDTH, VALUE, FLOW, LINK, COUNT, WEIGHT, KEPT = range(8)
# A segment is leaves of one family: their coefficients, then for each leaf a link to its SIZE features. It
# has the columns WEIGHT, LINK and COUNT too. If CODED, the link is a variable and the features are one-hot.
SIZE, CODED = 0, 1

#: The logarithm of zero, as a number that may be multiplied by zero.
NEVER: Final = -1e30
LN2: Final = math.log(2)
#: Up to this many categories, comparing with each is faster than looking one up in every row. Of more, only
#: the first is compared with, since it is usually the commonest.
FEW = 4
# Not literals, each of which would compile its callee anew.
ZERO: Any = np.int64(0)
ONE: Any = np.int64(1)


def helper(function: Function) -> Function:
    """Helpers allocate nothing, so they need no reference counting."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def _adding(function: Function) -> Function:
    """Lets additions be reordered, and so vectorised."""
    return cast(Function, numba.njit(error_model="numpy", fastmath={"reassoc"})(function))


@_adding
def total_of(flat: Any, start: int, size: int) -> Any:
    """The sum of a stretch of an array, or of what a pointer points at."""
    total = flat[start] * np.float32(0)
    for i in range(size):
        total += flat[np.uint64(start + i)]
    return total


@helper
def power_of_two(exponent: float) -> float:
    """Two to a whole power, saturating above and giving 0 below."""
    return float(np.int64(np.int64(min(max(exponent, -1023.0), 1023.0) + 1023.0) << 52).view(np.float64))


@jit
def load_codes(table: Floats, rows: Ints, columns: Ints, codes: Codes) -> None:
    """The categories of some rows, a column at a time; -1 for a missing cell and in the spare lanes."""
    for t in range(codes.shape[1]):
        for column in columns:
            cell = table[rows[t], column] if t < len(rows) else math.nan
            codes[column, t] = int(cell) if cell == cell else -1


@helper
def put_features(segment: Ints, links: Ints, codes: Codes, features: Reals, spare: Reals) -> int:
    """Put a segment's features in the first spare rows, and return their number."""
    size, count = segment[SIZE], segment[COUNT]
    for leaf in range(count):
        link = links[segment[LINK] + leaf]
        for f in range(size):
            row, code = leaf * size + f, np.int32(f)
            if segment[CODED]:
                for t in range(spare.shape[1]):
                    spare[row, t] = codes[link, t] == code
            else:
                for t in range(spare.shape[1]):
                    spare[row, t] = features[link + f, t]
    return int(count * size)


@helper
def align(scales: Floats, child: int, op: int, spare: Reals, tiny: Any) -> None:
    """What brings a child's values to its parent's scale."""
    for t in range(spare.shape[1]):
        spare[0, t] = min(power_of_two(scales[child, t] - scales[op, t]), 1 / tiny)
