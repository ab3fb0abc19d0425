"""Kernel densities whose distance weighs each feature by how much a forest used it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.learn.base import Structure
from credalpc.learn.binning import MISSING, BinnedTable
from credalpc.learn.forest import CLASSIFIER_BINS, Forest
from credalpc.model.leaves.binned import Bins, Codes
from credalpc.model.leaves.categorical import Indicator
from credalpc.model.leaves.forest.trees import Trees
from credalpc.model.leaves.kernel import LONGEST, KernelDensity
from credalpc.model.nodes import Node, Product, Sum
from credalpc.recipes import check_range
from credalpc.train.data import TrainingSet

#: Prediction takes time in proportion to the kernels' cells, so a larger table is sampled.
_MOST_KERNELS = 32_000
_MOST_CELLS = 1_000_000
_MOST_FEATURES = 256
#: The distance between two categories, in standard deviations of a number of equal weight.
_MISMATCH = 2.0
#: Every feature weighs at least this much of the mean weight.
_LEAST_WEIGHT = 0.01
#: The root gives the kernels at least this weight, and a smaller one is made up within the leaf. Contamination
#: would swamp a tiny weight, and rows that the kernels decide would all have a robustness near 0.
_LEAST_ROOT_WEIGHT = 0.05


class KernelForest(Structure):
    """A forest mixed with a kernel density for each class, in the distance that the forest suggests.

    Both tilt the same marginals, so the kernels decide the rows that lie close to a training row, and the
    forest decides the rest. The kernels also carry the features' dependence, which the forest lacks when it
    marginalises a missing cell. Distance adds up the gaps between normal scores, each weighted by the
    information that its feature gave the trees. The circuit holds up to 32,000 training rows, as bins.

    Parameters
    ----------
    forest : Forest, optional
    bandwidth : float
        The scale of the Laplace kernel, in standard deviations of a feature of mean weight.
    weight : float in (0, 1]
        The kernels' part of the mixture. At 1 the forest only weighs the features.
    """

    def __init__(self, forest: Forest | None = None, bandwidth: float = 0.1, weight: float = 0.01) -> None:
        self.forest = forest
        self.bandwidth = bandwidth
        self.weight = weight

    def build(self, data: TrainingSet, rng: np.random.Generator) -> Node:
        forest: object = Forest() if self.forest is None else self.forest
        if not isinstance(forest, Forest):
            raise ValueError(f"KernelForest needs a Forest, not {forest!r}")
        if data.target is None:
            raise ValueError(
                "KernelForest needs a class column; for a density, or within PerClass, use Forest"
            )
        check_range("bandwidth", self.bandwidth, 1e-6, 1e6)
        check_range("weight", self.weight, 0, 1, above=True)
        if len(data.variables) == 1:
            return forest.build(data, rng)
        table = BinnedTable.of(data, CLASSIFIER_BINS)
        trees, gains = forest.grown(table, data, rng)
        return self.joined(table, trees, Neighbours.of(table, gains, rng))

    def joined(self, table: BinnedTable, trees: Trees, neighbours: "Neighbours") -> Node:
        """The root over a table's trees and kernels."""
        assert table.target is not None
        outer = max(self.weight, _LEAST_ROOT_WEIGHT)
        # The forest has 1 - outer, so this keeps the odds of kernels to forest as they were asked for.
        inner = 1.0 if outer == self.weight else self.weight / (1 - self.weight) * (1 - outer) / outer
        labels = Indicator(table.target, list(table.target.categories))
        kernels = Product([labels, neighbours.leaf(self.bandwidth, inner)])
        if outer == 1:
            return Sum([kernels], table.prior(), count=len(table.labels))
        # Beside heavy kernels each tree would weigh so little that contamination hands the root to the worst.
        forest = Sum([trees], count=len(table.labels)) if outer > 0.5 else trees
        weights = np.concatenate([np.full(forest.width, (1 - outer) / forest.width), outer * table.prior()])
        return Sum([forest, kernels], weights, count=len(table.labels))


@dataclass(frozen=True, eq=False)
class Neighbours:
    """The remembered rows and the distance between rows, as `KernelDensity` takes them.

    ``step`` is the length of one position, in standard deviations of a feature of mean weight.
    """

    bins: Bins
    positions: Ints
    step: float
    centres: Codes
    weights: Floats
    sizes: Ints

    @classmethod
    def of(cls, table: BinnedTable, gains: Floats, rng: np.random.Generator) -> Self:
        lengths = _lengths(table.bins, gains)
        reaches = lengths[table.bins.offsets[1:] - 1]
        step = float(reaches.sum() or 1.0) / (LONGEST - _MOST_FEATURES)
        most = min(_MOST_KERNELS, _MOST_CELLS // max(1, int(np.count_nonzero(reaches))))
        rows = np.sort(rng.permutation(len(table.labels))[:most])
        ranks = table.ranks.take(rows, axis=1).T
        centres = np.where((ranks == MISSING) | (reaches == 0), -1, ranks.astype(np.int32))
        groups = [_distinct(centres[table.labels[rows] == label]) for label in range(table.classes)]
        return cls(
            table.bins,
            np.rint(lengths / step).astype(np.int64),
            step,
            np.vstack([own for own, _ in groups]),
            np.concatenate([counts / counts.sum() for _, counts in groups]),
            np.array([len(counts) for _, counts in groups]),
        )

    def leaf(self, bandwidth: float, share: float = 1.0) -> KernelDensity:
        """A unit for each class."""
        rate = self.step / bandwidth
        return KernelDensity(self.bins, self.positions, self.centres, self.weights, self.sizes, rate, share)


def _lengths(bins: Bins, gains: Floats) -> Floats:
    """Each bin's distance from its feature's first: in normal scores, times the feature's weight."""
    from scipy.special import ndtri

    used = (gains > 0) & (bins.sizes <= LONGEST)
    used[np.argsort(-gains, kind="stable")[_MOST_FEATURES:]] = False
    lengths = np.zeros(len(bins.masses))
    mean = gains[used].mean() if used.any() else 1.0
    for column in np.flatnonzero(used).tolist():
        span = bins.span(column)
        masses, weight = bins.masses[span], gains[column] / mean + _LEAST_WEIGHT
        scores = ndtri(masses.cumsum() - masses / 2)
        spread = np.sqrt(masses @ (scores - masses @ scores) ** 2)
        lengths[span] = weight * ((scores - scores[0]) / spread if bins.tails[column] else _MISMATCH)
    return lengths


def _distinct(centres: Codes) -> tuple[Codes, Ints]:
    """The distinct rows and how often each occurs. With none, one kernel that keeps the marginals."""
    if not len(centres):
        return np.full((1, centres.shape[1]), -1, dtype=np.int32), np.ones(1, dtype=np.int64)
    packed = np.ascontiguousarray(centres).view(f"V{centres.itemsize * centres.shape[1]}").ravel()
    _, first, counts = np.unique(packed, return_index=True, return_counts=True)
    return centres[first], counts
