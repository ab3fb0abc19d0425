"""Random balanced splits of the columns."""

import numpy as np

from credalpc.arrays import Ints
from credalpc.learn.regions.base import RegionStructure, check_size, feature_columns
from credalpc.learn.regions.graph import RegionGraph
from credalpc.learn.regions.inputs import Leaves
from credalpc.learn.regions.layers import Layer
from credalpc.recipes import check_whole
from credalpc.train.data import TrainingSet

_MOST_REPETITIONS = 10_000


class RatSPN(RegionStructure):
    """A random and tensorised sum-product network (Peharz et al. 2019): a mixture of random binary trees.

    Parameters
    ----------
    depth : int
        How often the columns are halved. A single column is split no further, so any number of them works.
    repetitions : int
        The number of trees, each over its own permutation of the columns.
    units : int
        Sum units in each region.
    leaf_units : int, optional
        Fully factorised distributions in each region that is not split. By default ``units``.
    layer : {"cp", "cp-t", "tucker"}
        How two regions are merged: a sum over each and then their product unit by unit; that product and then
        a sum; or a sum over the products of all pairs of units, as in the paper.
    leaves : {"auto", "categorical", "binomial", "gaussian"}
        "auto" is categorical for categories and Gaussian for numbers.
    """

    def __init__(
        self,
        depth: int = 3,
        repetitions: int = 8,
        units: int = 16,
        leaf_units: int | None = None,
        layer: Layer = "cp",
        leaves: Leaves = "auto",
    ) -> None:
        self.depth = depth
        self.repetitions = repetitions
        self.units = units
        self.leaf_units = leaf_units
        self.layer = layer
        self.leaves = leaves

    def input_units(self) -> int:
        return (
            super().input_units() if self.leaf_units is None else check_whole("leaf_units", self.leaf_units)
        )

    def graph(self, data: TrainingSet, rng: np.random.Generator) -> RegionGraph:
        graph = RegionGraph()

        def halves(columns: Ints, depth: int) -> list[int]:
            parts = np.array_split(columns, min(2, len(columns)))
            return [
                graph.join(halves(part, depth - 1))
                if depth > 1 and len(part) > 1
                else graph.add(np.sort(part))
                for part in parts
            ]

        depth = check_whole("depth", self.depth)
        repetitions = check_whole("repetitions", self.repetitions, most=_MOST_REPETITIONS)
        check_size(repetitions * len(data.variables) * self.input_units())
        graph.join(*(halves(rng.permutation(feature_columns(data)), depth) for _ in range(repetitions)))
        return graph
