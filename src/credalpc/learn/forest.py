"""Generative forests: randomised trees whose cells hold the table's own marginals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from credalpc.arrays import Floats
from credalpc.circuit import Circuit
from credalpc.engine.threads import parallel_map
from credalpc.learn.base import Structure
from credalpc.learn.binning import BinnedTable
from credalpc.learn.conversion import convert_forest
from credalpc.learn.growing import Grower, Tree
from credalpc.model.leaves.forest.nodes import shuffled_sizes
from credalpc.model.leaves.forest.trees import Splits, Trees
from credalpc.model.nodes import Node, Sum
from credalpc.recipes import check_range, check_whole
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import Marginals

#: Bins for each number. A classifier wants fine cuts; a density wants several rows in every bin.
CLASSIFIER_BINS = 1024
_DENSITY_BINS_PER_ROOT = 1.0
#: A random tree sees this share of the rows, and tries this many thresholds on each feature.
_BAG, _THRESHOLDS = 0.7, 8
#: By default the forest's cells take about this many numbers at most, however long the table is.
_MOST_NUMBERS = 120_000_000
_DENSITY_MIN_ROWS = 30
_TREES_AT_ONCE = 20


class Forest(Structure):
    """A mixture of random and extremely randomised trees, each of them a circuit (Correia et al. 2020).

    A cell holds a class distribution times each feature's marginal cut to the cell. A branch has the weight
    ``share**exponent * mass**(1 - exponent)``, normalised, where ``share`` is its part of the node's rows and
    ``mass`` its part of the node's marginal probability. Missing cells are marginalised, and class queries
    are exact. Without a class, the trees learn to tell the rows from a copy whose columns are shuffled apart.

    Parameters
    ----------
    n_trees : int
    extra_share : float in [0, 1]
        The share of extra trees, which see every row and try one random threshold on each feature. The others
        see 70% of the rows and take the best of eight.
    max_features : int, or float in (0, 1], optional
        The number or share of features tried at a node. By default twice the square root of their number in
        an extra tree, and three times in the others.
    min_rows : int, optional
        A node with fewer rows is not split. By default 2, or 30 for a density, and more where a long table
        would make the forest too large.
    exponent : float in [0, 1], optional
        At 0, the default for a classifier, the posterior of a complete row is the trees' average, and the
        features' density is the product of their marginals. At 1, the default for a density, each tree
        follows the rows' joint distribution.
    """

    def __init__(
        self,
        n_trees: int = 100,
        extra_share: float = 0.5,
        max_features: int | float | None = None,
        min_rows: int | None = None,
        exponent: float | None = None,
    ) -> None:
        self.n_trees = n_trees
        self.extra_share = extra_share
        self.max_features = max_features
        self.min_rows = min_rows
        self.exponent = exponent

    @staticmethod
    def from_sklearn(forest: Any, X: Any, y: Any = None, *, exponent: float = 0.0) -> Circuit:
        """Convert a fitted scikit-learn random forest or extra trees classifier.

        With an ``exponent`` of 0, the circuit's posterior on a complete row is the forest's ``predict_proba``.

        Parameters
        ----------
        X : array or data frame
            The rows that the forest was fitted on, which give the features' marginals.
        y : optional
            Only its name is used, for the class variable; without one that is called "class".
        """
        return convert_forest(forest, X, getattr(y, "name", None), check_range("exponent", exponent, 0, 1))

    def build(self, data: TrainingSet, rng: np.random.Generator) -> Node:
        if data.target is not None and len(data.variables) == 1:
            return Marginals.of(data.values, data.variables).leaves()[0]
        rows = len(data.values)
        bins = (
            max(4, round(_DENSITY_BINS_PER_ROOT * math.sqrt(rows)))
            if data.target is None
            else CLASSIFIER_BINS
        )
        return Sum([self.grown(BinnedTable.of(data, bins), data, rng)[0]], count=rows)

    def grown(self, table: BinnedTable, data: TrainingSet, rng: np.random.Generator) -> tuple[Trees, Floats]:
        """The trees as one block, and the information that each feature gave them."""
        exponent = float(table.target is None) if self.exponent is None else self.exponent
        check_range("exponent", exponent, 0, 1)
        trees = self.grow(table, rng, data.threads, data.progress)
        return assemble(table, trees, exponent), total_gains(trees)

    def grow(
        self,
        table: BinnedTable,
        rng: np.random.Generator,
        threads: int,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> list[Tree]:
        """The trees, extra ones first."""
        count = check_whole("n_trees", self.n_trees)
        extra = round(count * check_range("extra_share", self.extra_share, 0, 1))
        least = (
            smallest_split(table, count) if self.min_rows is None else check_whole("min_rows", self.min_rows)
        )
        features = [self._features(len(table.ranks), factor) for factor in (2, 3)]
        seeds, shared = rng.integers(2**63, size=count), Grower(table)

        def grow(index: int) -> Tree:
            own = np.random.default_rng(seeds[index])
            grower = shared if table.target else Grower(_against_shuffled(table, own))
            if index < extra:
                return grower.grow(features[0], 1, least, 1.0, own)
            return grower.grow(features[1], _THRESHOLDS, least, _BAG, own)

        trees: list[Tree] = []
        step = max(_TREES_AT_ONCE, 4 * threads) if progress else count
        for start in range(0, count, step):
            trees += parallel_map(grow, range(start, min(start + step, count)), threads)
            if progress:
                progress("Growing trees", len(trees), count)
        return trees

    def _features(self, width: int, factor: float) -> int:
        if self.max_features is None:
            return min(width, round(factor * math.sqrt(width)))
        if isinstance(self.max_features, (float, np.floating)):
            return max(1, round(width * check_range("max_features", self.max_features, 0, 1, above=True)))
        return min(width, check_whole("max_features", self.max_features))


def smallest_split(table: BinnedTable, n_trees: int) -> int:
    """The default ``min_rows``. A tree has about ``2 * rows / min_rows`` cells if the classes never separate."""
    numbers_per_cell = 10 + table.classes
    bounded = math.ceil(2 * len(table.labels) * n_trees * numbers_per_cell / _MOST_NUMBERS)
    return max(2 if table.target else _DENSITY_MIN_ROWS, bounded)


def total_gains(trees: Sequence[Tree]) -> Floats:
    return np.asarray(np.sum([tree.gains for tree in trees], axis=0))


def _against_shuffled(table: BinnedTable, rng: np.random.Generator) -> BinnedTable:
    """The rows as class 0, and a sample of the product of their marginals as class 1."""
    ranks = np.hstack([table.ranks, rng.permuted(table.ranks, axis=1)])
    return replace(table, ranks=ranks, labels=np.arange(2).repeat(len(table.labels)), classes=2)


def assemble(table: BinnedTable, trees: Sequence[Tree], exponent: float) -> Trees:
    """Join trees that were grown on a table, or on some of its rows, into a block."""
    sizes = [len(tree.feature) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    feature = np.concatenate([tree.feature for tree in trees])
    child = np.concatenate([tree.child + np.int32(root) for tree, root in zip(trees, roots, strict=True)])
    counts = np.concatenate([tree.counts for tree in trees])
    count, classes = counts[:, 0], None
    if table.target:
        count, cells = np.einsum("nc->n", counts), np.flatnonzero(feature < 0)
        # Pure cells, which are most, share the rows of an identity matrix.
        child[cells] = tops = counts[cells].argmax(axis=1)
        mixed = cells[counts[cells, tops] < count[cells]]
        child[mixed] = table.classes + np.arange(len(mixed))
        classes = np.vstack([np.eye(table.classes), counts[mixed] / count[mixed, np.newaxis]])
    shuffled = np.repeat(shuffled_sizes(table.bins) > 0, table.bins.sizes)
    positions = [tree.positions[shuffled] for tree in trees]
    splits = Splits(roots, feature, np.concatenate([tree.threshold for tree in trees]), child, count)
    return Trees(table.bins, table.target, splits, classes, positions, exponent=exponent)
