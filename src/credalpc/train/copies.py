"""Rows that are copies of each other, as oversampling, a bootstrap or a join leaves them.

A model validated on copies of its own training rows looks perfect, so copies are held out together.
"""

import numpy as np

from credalpc.arrays import Ints
from credalpc.train.data import TrainingSet

#: Fewer repeats than this, within a class, are taken to be natural: new rows will repeat old ones as often.
_COPIED_SHARE = 0.3
#: Rows repeat by chance unless some number takes at least this many values, and this share of distinct rows.
_MANY_VALUES, _MANY_SHARE = 20, 0.2
#: With fewer validation rows, stopping on them would be chance.
_FEWEST_HELD = 10


def originals(data: TrainingSet) -> Ints:
    """For each row, the first that it is a copy of, or else itself."""
    values, own = data.values, np.arange(len(data.values))
    if all(variable.categories for variable in data.variables):
        return own
    digests = np.zeros(len(values), dtype=np.uint64)
    for column in values.T:
        digests = (digests ^ np.nan_to_num(column + 0.0, nan=np.inf).view(np.uint64)) * np.uint64(
            0x9E3779B97F4A7C15
        )
        digests ^= digests >> np.uint64(29)
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    labels = np.zeros_like(own)
    if data.target is not None:
        # Rows without a class count as one more.
        labels = np.nan_to_num(values[:, data.target] + 1).astype(np.int64)
    repeats = firsts[groups] != own
    copied = np.bincount(labels, repeats) >= np.maximum(_COPIED_SHARE * np.bincount(labels), _MANY_VALUES / 2)
    numbers = (values[firsts, at] for at, variable in enumerate(data.variables) if not variable.categories)
    many = max(_MANY_VALUES, _MANY_SHARE * len(firsts))
    if not copied.any() or not any(len(np.unique(column)) >= many for column in numbers):
        return own
    return np.asarray(firsts[groups])


def distinct(sources: Ints) -> Ints:
    """The rows that are their own `originals`."""
    return np.flatnonzero(sources == np.arange(len(sources)))


def held_count(share: float, rows: int) -> int:
    """How many of so many rows a trainer validates on."""
    return count if (count := int(share * rows)) >= _FEWEST_HELD else 0


def hold_out(data: TrainingSet, count: int, seed: int) -> tuple[Ints, Ints]:
    """Rows to validate on, which with their copies are about ``count``, and rows to fit, which include neither."""
    own = np.arange(len(data.values))
    sources = originals(data) if count else own
    order = np.random.default_rng(seed).permutation(distinct(sources))
    held, rest = np.split(order, [count * len(order) // max(len(own), 1)])
    return held, np.r_[rest, own[(sources != own) & ~np.isin(sources, held)]]
