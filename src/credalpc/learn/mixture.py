"""Mixtures of full-covariance Gaussians over the numbers, times a distribution for each category column."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.learn.base import Structure
from credalpc.model.leaves.categorical import Categorical, Indicator
from credalpc.model.leaves.multivariate.gaps import fill_gaps
from credalpc.model.leaves.multivariate.leaf import MultivariateGaussian
from credalpc.model.nodes import Node, Sum
from credalpc.recipes import check_range, check_whole
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import CATEGORY_STRENGTH, Marginals, product, table_marginals

#: With heavy tails a component is this mixture of multiples of its covariance, which is near a Student's t.
_TAIL_SCALES, _TAIL_WEIGHTS = np.array([0.65, 1.5, 5.0]), np.array([0.55, 0.38, 0.07])
_ROWS_PER_COMPONENT = 4
#: EM stops once a pass gains less than this many nats a row.
_TOLERANCE = 1e-2
#: Keeps a covariance positive definite in floating point when outliers dwarf the ridge.
_JITTER = 1e-9


class GaussianMixture(Structure):
    """A mixture fitted by EM. A component is one Gaussian over all numbers times a leaf per category column.

    Missing cells are marginalised exactly, in training and in queries. A classifier gets a mixture for each
    class, so its class queries are exact; with one component that spans linear to quadratic discriminant
    analysis.

    Parameters
    ----------
    components : int
        For each class, if there are classes. Fewer are used where there are under four rows for each.
    pooling : float
        Each covariance is drawn towards the mean of all components' covariances with the weight of this many
        rows for each numeric column. Infinity ties them.
    ridge : float
        Added to each variance, as a share of the square of the column's scale.
    heavy_tails : bool
        Replace each Gaussian by three of different sizes, so that an outlying cell sways the class less.
    max_iter : int
        The most passes of EM.
    """

    def __init__(
        self,
        components: int = 4,
        pooling: float = 0.3,
        ridge: float = 1e-3,
        heavy_tails: bool = False,
        max_iter: int = 20,
    ) -> None:
        self.components = components
        self.pooling = pooling
        self.ridge = ridge
        self.heavy_tails = heavy_tails
        self.max_iter = max_iter

    def build(self, data: TrainingSet, rng: np.random.Generator) -> Node:
        check_whole("components", self.components)
        check_whole("max_iter", self.max_iter)
        check_range("pooling", self.pooling, 0, math.inf)
        check_range("ridge", self.ridge, 0, 1e6, above=True)
        table = MixtureTable.of(data)
        return self.root(table, self.statistics(table, rng))

    def statistics(self, table: "MixtureTable", rng: np.random.Generator) -> list["Statistics"]:
        """Run EM, and return each class's last statistics."""
        statistics = [group.tally(group.seeded(self.components, rng)) for group in table.groups]
        if all(
            len(own.rows) == 1 and group.complete for own, group in zip(statistics, table.groups, strict=True)
        ):
            return statistics
        before, rows = -math.inf, sum(len(group.numbers) for group in table.groups)
        for _ in range(self.max_iter):
            fits = self._components(table, statistics)
            steps = [group.refined(own) for group, own in zip(table.groups, fits, strict=True)]
            statistics, after = [own for own, _ in steps], sum(total for _, total in steps) / rows
            if after - before < _TOLERANCE:
                break
            before = after
        return statistics

    def _components(self, table: "MixtureTable", statistics: list["Statistics"]) -> list["_Components"]:
        whole, width = table.whole, len(table.numeric)
        # One row's worth of the columns' own variances gives a shape to classes of a single row.
        scatter = sum(own.scatter.sum(axis=0) for own in statistics) + np.diag(table.spread)
        pooled = scatter / (sum(np.maximum(own.rows - 1, 0).sum() for own in statistics) + 1)
        strength, diagonal, fits = min(self.pooling * width, 1e30) + 1e-6, np.arange(width), []
        for own in statistics:
            rows = own.rows[:, np.newaxis]
            covariance = (own.scatter + strength * pooled) / (np.maximum(rows - 1, 0) + strength)[
                ..., np.newaxis
            ]
            variances = covariance[:, diagonal, diagonal] * (1 + _JITTER) + self.ridge
            covariance[:, diagonal, diagonal] = np.maximum(variances, whole.floor[table.numeric])
            tallies = own.tallies + CATEGORY_STRENGTH * whole.shares
            starts, sizes = whole.offsets[table.categorical], np.diff(whole.offsets)[table.categorical]
            shares = tallies / np.repeat(np.add.reduceat(tallies, starts, axis=1), sizes, axis=1)
            weights = (own.rows + 0.5) / (own.rows + 0.5).sum()
            fits.append(_Components(own.rows, weights, own.mean, covariance, shares))
        return fits

    def root(self, table: "MixtureTable", statistics: list["Statistics"]) -> Node:
        """The circuit that these parameters make of the statistics."""
        mixtures = [self._mixture(table, own) for own in self._components(table, statistics)]
        rest = table.everything.leaves(table.constant)
        if table.target is None:
            return product([*mixtures[0], *rest])
        target = table.everything.variables[table.target]
        branches = [
            product([Indicator(target, label), *own])
            for label, own in zip(target.categories, mixtures, strict=True)
        ]
        weights = np.maximum([len(group.numbers) for group in table.groups], 0.5)
        return product([Sum(branches, weights / weights.sum(), count=round(weights.sum())), *rest])

    def _mixture(self, table: "MixtureTable", own: "_Components") -> list[Node]:
        """Factors whose product is one class's mixture."""
        whole, numeric = table.whole, table.numeric
        scales, parts = (
            (_TAIL_SCALES, _TAIL_WEIGHTS) if self.heavy_tails and len(numeric) else np.ones((2, 1))
        )
        units = np.arange(len(own.rows)).repeat(len(scales))
        # The sizes of a lone component share its categories, which then stand beside the sum.
        owners = units if len(own.rows) > 1 else units[:1]
        leaves: list[Node] = [
            Categorical(
                whole.variables[j],
                own.shares[owners, whole.offsets[j] : whole.offsets[j + 1]],
                count=own.rows[owners],
            )
            for j in table.categorical
        ]
        beside, leaves = (leaves, []) if len(own.rows) == 1 else ([], leaves)
        if len(numeric):
            scale = whole.scale[numeric]
            covariance = (
                own.covariance[:, np.newaxis] * scales[:, np.newaxis, np.newaxis] * np.outer(scale, scale)
            )
            variables, means = (
                [whole.variables[j] for j in numeric],
                whole.centre[numeric] + scale * own.mean[units],
            )
            covariance = covariance.reshape(len(units), len(numeric), len(numeric))
            leaves.append(MultivariateGaussian(variables, means, covariance, count=own.rows[units]))
        if len(units) == 1 or not leaves:
            return beside + leaves
        return [*beside, Sum([product(leaves)], np.outer(own.weights, parts).ravel(), count=own.rows.sum())]


class Statistics(NamedTuple):
    """For each component: its rows, their mean, their scatter about it, and their tally of each category."""

    rows: Floats
    mean: Floats
    scatter: Floats
    tallies: Floats


class _Components(NamedTuple):
    rows: Floats
    weights: Floats
    mean: Floats
    covariance: Floats
    shares: Floats


@dataclass(frozen=True, eq=False)
class _Group:
    """The rows of one class.

    Attributes
    ----------
    numbers : (n, numeric) array
        In standard units.
    slots : (n, categorical) array
        Each cell's place among all columns' categories; ``total`` if it is missing.
    """

    numbers: Floats
    slots: Ints
    total: int
    complete: bool

    def _filled(self) -> Floats:
        if self.complete:
            return self.numbers
        missing = np.isnan(self.numbers)
        means = np.nansum(self.numbers, axis=0) / np.maximum((~missing).sum(axis=0), 1)
        return np.where(missing, means, self.numbers)

    def seeded(self, components: int, rng: np.random.Generator) -> Floats:
        """Soft memberships, (components, n), around rows drawn as in k-means++."""
        count = min(components, len(self.numbers) // _ROWS_PER_COMPONENT)
        if count <= 1:
            return np.ones((1, len(self.numbers)))
        # Clipping keeps outliers from taking all the seeds.
        cells, distances, nearest = self._filled().clip(-4, 4), [], np.ones(len(self.numbers))
        for _ in range(count):
            seed = np.searchsorted(nearest.cumsum(), rng.random() * nearest.sum()).clip(max=len(cells) - 1)
            gaps = cells - cells[seed]
            distances.append(np.einsum("nd,nd->n", gaps, gaps) + (self.slots != self.slots[seed]).sum(axis=1))
            nearest = np.min(distances, axis=0)
        memberships = np.exp(4 * (nearest - np.array(distances)) / (nearest.mean() + 1e-9))
        return np.asarray(memberships / memberships.sum(axis=0))

    def tally(self, memberships: Floats, fit: _Components | None = None) -> Statistics:
        """Expected statistics. Missing numbers follow ``fit``, or else stand at their column's mean."""
        rows, width = memberships.sum(axis=1), self.numbers.shape[1]
        mean, scatter = np.zeros((len(rows), width)), np.zeros((len(rows), width, width))
        tallies, cells = np.zeros((len(rows), self.total)), self._filled()
        for k, weights in enumerate(memberships):
            if fit is not None and not self.complete:
                cells = self.numbers - fit.mean[k]
                fill_gaps(cells, np.linalg.inv(fit.covariance[k]), weights, np.zeros(len(cells)), scatter[k])
                cells += fit.mean[k]
            mean[k] = weights @ cells / max(rows[k], 1e-300)
            gaps = (cells - mean[k]) * np.sqrt(weights)[:, np.newaxis]
            scatter[k] += gaps.T @ gaps
            if self.total:
                tallies[k] = np.bincount(
                    self.slots.ravel(), weights.repeat(self.slots.shape[1]), self.total + 1
                )[:-1]
        return Statistics(rows, mean, scatter, tallies)

    def refined(self, fit: _Components) -> tuple[Statistics, float]:
        """One pass of EM: new statistics, and the log-likelihood of the rows under ``fit``."""
        logs = np.empty((len(fit.rows), len(self.numbers)))
        precisions, log_sizes = np.linalg.inv(fit.covariance), np.linalg.slogdet(fit.covariance)[1]
        for k, precision in enumerate(precisions):
            gaps, sizes = self.numbers - fit.mean[k], np.full(len(self.numbers), log_sizes[k])
            if not self.complete:
                fill_gaps(gaps, precision, np.zeros(len(gaps)), sizes, np.zeros(precision.shape))
            logs[k] = math.log(fit.weights[k]) - (np.einsum("nd,nd->n", gaps @ precision, gaps) + sizes) / 2
            logs[k] += np.append(np.log(fit.shares[k]), 0.0)[self.slots].sum(axis=1)
        top = logs.max(axis=0)
        memberships = np.exp(np.maximum(logs - top, -300))
        totals = memberships.sum(axis=0)
        return self.tally(memberships / totals, fit), float((top + np.log(totals)).sum())


@dataclass(frozen=True, eq=False)
class MixtureTable:
    """A table prepared for EM.

    Attributes
    ----------
    everything, whole : Marginals
        Of all columns, and of the features that vary. ``numeric`` and ``categorical`` index the latter.
    constant : array
        The features with one value or none, which get a leaf beside the mixture.
    """

    everything: Marginals
    whole: Marginals
    target: int | None
    constant: Ints
    numeric: Ints
    categorical: Ints
    groups: list[_Group]

    @classmethod
    def of(cls, data: TrainingSet) -> Self:
        everything = table_marginals(data)
        features = np.arange(len(data.variables)) != data.target
        varying = np.flatnonzero(features & everything.varies)
        whole = everything.select(varying)
        numeric, categorical = (
            np.flatnonzero((np.diff(whole.offsets) > 0) == kind) for kind in (False, True)
        )
        members = [np.arange(len(data.values))]
        if data.target is not None:
            labels = data.values[:, data.target]
            members = [
                np.flatnonzero(labels == c) for c in range(len(data.variables[data.target].categories))
            ]
        groups = []
        for rows in members:
            cells = whole.standardise(data.values[np.ix_(rows, varying)])
            numbers, total = np.ascontiguousarray(cells[:, numeric]), len(whole.shares)
            slots = np.nan_to_num(cells[:, categorical] + whole.offsets[categorical], nan=total).astype(
                np.int64
            )
            groups.append(_Group(numbers, slots, total, not np.isnan(numbers).any()))
        constant = np.flatnonzero(features & ~everything.varies)
        return cls(everything, whole, data.target, constant, numeric, categorical, groups)

    @property
    def spread(self) -> Floats:
        return np.minimum(self.whole.variance[self.numeric], 1.0)
