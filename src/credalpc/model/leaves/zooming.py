"""The extreme of a smooth expectation as one parameter moves, for many rows and units at once."""

import math
from collections.abc import Callable

import numpy as np

from credalpc.arrays import Floats, Ints

#: From parameters, along a new first axis, to signed values and the logarithms of their scales.
Function = Callable[[Floats], tuple[Floats, Floats]]

# The functions are smooth on the scale of their whole range, so a coarse grid shows each of their few dips.
_COARSE, _DIPS = 33, 3
_FINE, _ZOOMS = 9, 9


def _ranks(value: Floats, log_scale: Floats, end: int) -> Ints:
    """The place of each along the first axis, from the lowest if ``end`` is 1 and from the highest if -1."""
    with np.errstate(divide="ignore", invalid="ignore"):
        sign = np.where(log_scale > -math.inf, np.sign(value), 0.0) * end
        size = np.where(sign == 0, 0.0, sign * (np.log(abs(value)) + log_scale))
    return np.lexsort((size, sign), axis=0).argsort(axis=0)


def best_of(function: Function, points: Floats, end: int) -> Floats:
    """Among points along the first axis, the one at which the function is lowest (1) or highest (-1)."""
    ranks = _ranks(*function(points), end)
    return np.asarray(np.take_along_axis(points, ranks.argmin(axis=0, keepdims=True), axis=0)[0])


def extreme_point(function: Function, first: Floats, last: Floats, end: int) -> Floats:
    """Where in a range the function is lowest (1) or highest (-1).

    A grid zooms in on each of the deepest dips, since two may be too close for the coarse one to tell apart.
    """
    grid = np.linspace(first, last, _COARSE)
    ranks = _ranks(*function(grid), end)
    padded = np.pad(ranks, [(1, 1)] + [(0, 0)] * (ranks.ndim - 1), constant_values=_COARSE)
    dips = np.where((ranks < padded[:-2]) & (ranks < padded[2:]), ranks, _COARSE)
    count = min(_DIPS, int((dips < _COARSE).sum(axis=0).max()))
    found = np.take_along_axis(grid, dips.argsort(axis=0)[:count], axis=0)
    for place in range(count):
        reach = (last - first) / (_COARSE - 1)
        for _ in range(_ZOOMS):
            nearby = np.linspace(found[place] - reach, found[place] + reach, _FINE).clip(first, last)
            found[place], reach = best_of(function, nearby, end), reach * 2 / (_FINE - 1)
    return best_of(function, found, end)
