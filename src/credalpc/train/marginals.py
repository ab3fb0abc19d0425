"""Smoothed one-column distributions: the variance floors and priors that every learner shares."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from credalpc.arrays import Bools, Floats, Ints
from credalpc.data.variables import Variable
from credalpc.engine.jit import jit
from credalpc.model.leaves.categorical import Categorical
from credalpc.model.leaves.gaussian import Gaussian
from credalpc.model.nodes import Node, Product
from credalpc.train.data import TrainingSet

#: No leaf is narrower than this share of its column's scale.
NARROWEST = 0.01
#: A constant column has no spread, so its scale is this share of its value.
CONSTANT_SCALE = 1e-3
#: The rows' worth of belief that a fit gives to the distribution it refines.
VARIANCE_STRENGTH = 3.0
CATEGORY_STRENGTH = 1.5
#: The same for the whole table's shares, which keep a category likely enough after many refinements.
TABLE_STRENGTH = 0.1
#: The distance between the first and last decile of a standard normal.
_NORMAL_DECILES = 2.5631


@dataclass(frozen=True)
class Marginals:
    """A distribution for each column, with the scales of the table that it came from.

    Numbers are held in standard units, ``(value - centre) / scale``, so nothing that is learned from them
    depends on a column's unit or offset.

    Attributes
    ----------
    centre, scale : (d,) arrays
        Of the whole column, and little moved by outliers. They are 0 and 1 for categories.
    floor : (d,) array
        The least variance of a leaf, in standard units.
    sizes : (d,) array
        The number of categories, 0 for a number.
    offsets : (d + 1,) array
        Column j has the entries ``offsets[j]:offsets[j + 1]`` of `shares`; a number has none.
    mean, variance : (d,) arrays
        Of the numbers, in standard units.
    shares, table_shares : arrays
        The smoothed probability of each category, here and in the whole table.
    counts : (d,) array
        The cells that were observed.
    varies : (d,) array
        Whether those cells hold more than one value.
    """

    variables: tuple[Variable, ...]
    centre: Floats
    scale: Floats
    floor: Floats
    sizes: Ints
    offsets: Ints
    mean: Floats
    variance: Floats
    shares: Floats
    counts: Floats
    varies: Bools
    table_shares: Floats

    @classmethod
    def of(cls, values: Floats, variables: tuple[Variable, ...]) -> Self:
        """Fit a whole encoded table, (n, d)."""
        sizes = np.array([len(variable.categories) for variable in variables], dtype=np.int64)
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        width = len(variables)
        centre, scale, step = np.zeros(width), np.ones(width), np.zeros(width)
        for column in np.flatnonzero(sizes == 0):
            centre[column], scale[column], step[column] = _measure(values[:, column])
        # Categories are their own standard units, and a table of images is large to copy.
        cells = (
            np.require(values, np.float64, ["C", "W"]) if sizes.all() else _standardise(values, centre, scale)
        )
        counts, mean, squares, tallies, varies = _summarise(
            cells, np.arange(len(cells)), np.arange(width), offsets
        )
        variance = np.where(varies, squares / np.maximum(counts, 1), 1.0)
        # Values on a grid are rounded ones. A leaf narrower than the rounding error would be a spike.
        floor = np.minimum(np.maximum(NARROWEST**2, step**2 / 12), variance)
        shares = (tallies + 0.5) / np.repeat(counts + 0.5 * sizes, sizes)
        return cls(
            variables, centre, scale, floor, sizes, offsets, mean, variance, shares, counts, varies, shares
        )

    def select(self, columns: Ints) -> Self:
        """Keep some columns, given in increasing order."""
        kept = np.repeat(np.isin(np.arange(len(self.sizes)), columns), self.sizes)
        names = ("centre", "scale", "floor", "sizes", "mean", "variance", "counts", "varies")
        return replace(
            self,
            variables=tuple(self.variables[column] for column in columns),
            offsets=np.concatenate([[0], np.cumsum(self.sizes[columns])]),
            shares=self.shares[kept],
            table_shares=self.table_shares[kept],
            **{name: getattr(self, name)[columns] for name in names},
        )

    def standardise(self, values: Floats) -> Floats:
        """Return the encoded rows, (n, d), with their numbers in standard units."""
        return _standardise(values, self.centre, self.scale)

    def refit(self, cells: Floats, rows: Ints | None = None, columns: Ints | None = None) -> Self:
        """Fit some rows of standardised cells, with these distributions as the prior.

        A column that is left out, or that has no observed cell, keeps its distribution.
        """
        rows = np.arange(len(cells)) if rows is None else rows
        columns = np.arange(len(self.variables)) if columns is None else columns
        counts, mean, squares, tallies, varies = _summarise(cells, rows, columns, self.offsets)
        variance = (squares + VARIANCE_STRENGTH * self.variance) / (
            np.maximum(counts - 1, 0) + VARIANCE_STRENGTH
        )
        seen = counts.repeat(self.sizes)
        return replace(
            self,
            mean=np.where(counts > 0, mean, self.mean),
            variance=np.maximum(variance, self.floor),
            shares=(tallies + CATEGORY_STRENGTH * self.shares + TABLE_STRENGTH * self.table_shares)
            / (seen + CATEGORY_STRENGTH + TABLE_STRENGTH),
            counts=counts,
            varies=varies,
        )

    def shares_of(self, column: int) -> Floats:
        """Return the probabilities of one column's categories."""
        return self.shares[self.offsets[column] : self.offsets[column + 1]]

    def leaves(self, columns: Iterable[int] | None = None) -> list[Node]:
        """Return a Gaussian or categorical leaf for each column, in the column's own units."""
        means, stds = self.centre + self.scale * self.mean, self.scale * np.sqrt(self.variance)
        return [
            Categorical(self.variables[j], self.shares_of(j), count=self.counts[j])
            if self.variables[j].categories
            else Gaussian(self.variables[j], means[j], stds[j], count=self.counts[j])
            for j in (range(len(self.variables)) if columns is None else columns)
        ]


@dataclass(frozen=True, kw_only=True)
class Subset(TrainingSet):
    """Some rows of a table, such as those of one class, with the marginals of the whole table."""

    whole: Marginals


def table_marginals(data: TrainingSet) -> Marginals:
    """Return the marginals of the whole table that these rows come from: the source of floors and priors."""
    return data.whole if isinstance(data, Subset) else Marginals.of(data.values, data.variables)


def product(factors: list[Node]) -> Node:
    """Multiply nodes; a lone factor needs no product above it."""
    return factors[0] if len(factors) == 1 else Product(factors)


def _standardise(values: Floats, centre: Floats, scale: Floats) -> Floats:
    cells = np.subtract(values, centre, order="C")
    cells /= scale
    return cells


def _measure(column: Floats) -> tuple[float, float, float]:
    """Return a column's centre, its scale, and its smallest step as a share of that scale."""
    ordered = np.sort(column[~np.isnan(column)])
    if not len(ordered):
        return 0.0, 1.0, 0.0
    low, centre, high = (float(ordered[round(share * (len(ordered) - 1))]) for share in (0.1, 0.5, 0.9))
    span = float(ordered[-1] - ordered[0])
    if span == 0:
        return centre, CONSTANT_SCALE * (abs(centre) or 1.0), 0.0
    # Dividing first keeps the squares of very large or very small units in range.
    scale = span * float(np.std((ordered - centre) / span))
    if high > low:
        scale = min(scale, max((high - low) / _NORMAL_DECILES, 1e-100 * scale))
    steps = np.diff(ordered)
    return centre, scale, float(steps[steps > 0].min()) / scale


@jit
def _summarise(
    cells: Floats, rows: Ints, columns: Ints, offsets: Ints
) -> tuple[Floats, Floats, Floats, Floats, Bools]:
    """Return each column's count, mean, squared deviations and category tallies, and whether it varies."""
    width = cells.shape[1]
    counts, mean, squares, first = np.zeros(width), np.zeros(width), np.zeros(width), np.zeros(width)
    tallies = np.zeros(offsets[width])
    for row in rows:
        for column in columns:
            value = cells[row, column]
            if value != value:
                continue
            if counts[column] == 0:
                first[column] = value
            # Measuring from a cell of the column avoids cancellation, and is exactly 0 for a constant.
            deviation = value - first[column]
            counts[column] += 1
            mean[column] += deviation
            squares[column] += deviation * deviation
            if offsets[column + 1] > offsets[column]:
                tallies[offsets[column] + int(value)] += 1
    varies = squares > 0
    for column in columns:
        if counts[column] > 0:
            squares[column] -= mean[column] * mean[column] / counts[column]
            mean[column] = first[column] + mean[column] / counts[column]
    return counts, mean, squares, tallies, varies
