"""Cutting each feature into bins of about equal mass, so that trees and kernels work on ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable
from credalpc.engine.threads import parallel_map
from credalpc.model.leaves.binned import Bins
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import CONSTANT_SCALE

Ranks = NDArray[np.uint16]

#: The rank of a missing cell.
MISSING = 65535
#: The rows' worth of mass that every bin gets, the tails included.
_PRIOR_ROWS = 0.5
#: Just off the midpoint, where a value on a grid would fall to either side by rounding, and so by its unit.
_CUT = 0.500618
_ROWS_AT_ONCE = 1 << 15


@dataclass(frozen=True, eq=False)
class BinnedTable:
    """Training rows as the bins that their cells fall in.

    Attributes
    ----------
    ranks : (d, n) array
        A row per feature.
    labels : (n,) array
        All 0 without a target.
    """

    bins: Bins
    ranks: Ranks
    labels: Ints
    classes: int
    target: Variable | None

    @classmethod
    def of(cls, data: TrainingSet, most_bins: int) -> Self:
        features = [j for j in range(len(data.variables)) if j != data.target]

        def fit(column: int) -> tuple[Floats, Floats, float]:
            cells = observed(data.values[:, column])
            size = len(data.variables[column].categories)
            return category_bins(cells, size) if size else number_bins(cells, equal_cuts(cells, most_bins))

        threads = data.threads if len(data.values) > _ROWS_AT_ONCE else 1
        bins = join_bins([data.variables[j] for j in features], parallel_map(fit, features, threads))
        ranks = np.empty((len(features), len(data.values)), dtype=np.uint16)

        def locate(start: int) -> None:
            part = slice(start, start + _ROWS_AT_ONCE)
            codes = bins.locate(data.values[part, features])[0]
            # As unsigned, the code -1 is the largest of all.
            ranks[:, part] = np.minimum(codes.view(np.uint32), MISSING).T

        parallel_map(locate, range(0, len(data.values), _ROWS_AT_ONCE), threads)
        if data.target is None:
            return cls(bins, ranks, np.zeros(len(data.values), dtype=np.int64), 1, None)
        target = data.variables[data.target]
        return cls(bins, ranks, data.values[:, data.target].astype(np.int64), len(target.categories), target)

    def prior(self) -> Floats:
        """The classes' shares. A class that these rows lack stays possible."""
        counts = np.maximum(np.bincount(self.labels, minlength=self.classes), _PRIOR_ROWS)
        return np.asarray(counts / counts.sum())

    def take(self, rows: Ints) -> Self:
        return replace(self, ranks=self.ranks.take(rows, axis=1), labels=self.labels[rows])


def observed(column: Floats) -> Floats:
    """The cells that are not missing, in rising order."""
    return np.sort(column[~np.isnan(column)])


def equal_cuts(cells: Floats, most_bins: int) -> Floats:
    """Edges between distinct values of sorted cells, with about equally many cells between them."""
    rises = np.flatnonzero(cells[1:] > cells[:-1])
    if len(rises) >= most_bins:
        # Half of the cuts go by distinct values, so that a value shared by most rows does not use them all up.
        steps = np.arange(1, most_bins // 2)
        by_rows = np.searchsorted(rises, steps * len(cells) // (most_bins // 2)).clip(max=len(rises) - 1)
        rises = rises[np.union1d(by_rows, (2 * steps - 1) * len(rises) // (most_bins - 2))]
    below, above = cells[rises], cells[rises + 1]
    return np.asarray(np.clip((1 - _CUT) * below + _CUT * above, below, np.nextafter(above, -np.inf)))


def number_bins(cells: Floats, cuts: Floats) -> tuple[Floats, Floats, float]:
    """The masses, edges and tail of a number, from its sorted cells and the inner edges."""
    ends = (
        np.concatenate([cells[:1], cells[-1:], cuts[:1], cuts[-1:]])
        if len(cells) + len(cuts)
        else np.zeros(1)
    )
    low, high = float(ends.min()), float(ends.max())
    tail = (high - low) / 8 or CONSTANT_SCALE * (abs(low) or 1.0)
    margin = _CUT * (high - low) / max(len(cuts), 1) or tail
    outer = np.nextafter([low - margin, high + margin], [-np.inf, np.inf])
    edges = np.concatenate([outer[:1], cuts, outer[1:]])
    counts = np.diff(np.searchsorted(cells, edges, "right"), prepend=0, append=len(cells)) + _PRIOR_ROWS
    return counts / counts.sum(), np.append(edges, 0.0), tail


def category_bins(cells: Floats, size: int) -> tuple[Floats, Floats, float]:
    counts = np.bincount(cells.astype(np.int64), minlength=size) + _PRIOR_ROWS
    return counts / counts.sum(), np.zeros(size), 0.0


def join_bins(variables: Sequence[Variable], parts: list[tuple[Floats, Floats, float]]) -> Bins:
    masses, edges, tails = zip(*parts, strict=True)
    offsets = np.cumsum([0, *map(len, masses)], dtype=np.int64)
    return Bins(tuple(variables), offsets, np.concatenate(masses), np.concatenate(edges), np.array(tails))
