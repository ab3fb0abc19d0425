"""What all laid-out structures share."""

from dataclasses import replace
from functools import cache
from typing import ClassVar, get_args

import numpy as np

from credalpc.arrays import Ints
from credalpc.errors import CircuitError
from credalpc.learn.base import Structure
from credalpc.learn.regions.graph import RegionGraph
from credalpc.learn.regions.inputs import Inputs, Leaves
from credalpc.learn.regions.layers import Layer, Layers, Slabs
from credalpc.model.leaves.categorical import Indicator
from credalpc.model.nodes import Node, Product, Sum
from credalpc.recipes import check_whole
from credalpc.train.data import TrainingSet
from credalpc.train.em import EM
from credalpc.train.marginals import table_marginals

#: Eight gigabytes in float64, and twice that while the circuit is built.
MOST_PARAMETERS = 1_000_000_000


def check_size(parameters: int) -> None:
    """Refuse a circuit that is too large, before any of it is allocated."""
    if parameters > MOST_PARAMETERS:
        raise CircuitError(
            f"the circuit would have about {parameters:,} parameters; the limit is {MOST_PARAMETERS:,}"
        )


def feature_columns(data: TrainingSet) -> Ints:
    """Every column but the class."""
    return np.flatnonzero(np.arange(len(data.variables)) != data.target)


class RegionStructure(Structure):
    """A circuit with a block of ``units`` units for each region of a graph, and parameters yet to be trained.

    Given a class column, all classes share one trunk: the top block has a unit for each class.
    """

    units: int
    layer: Layer
    leaves: Leaves
    #: Whether each class has sums of its own over the shared leaves, and not just a unit at the top.
    sums_per_class: ClassVar[bool] = False

    def graph(self, data: TrainingSet, rng: np.random.Generator) -> RegionGraph:
        """The regions over `feature_columns`."""
        raise NotImplementedError

    def input_units(self) -> int:
        """The units of a region that is not split."""
        return check_whole("units", self.units)

    def default_training(self) -> EM:
        return EM(epochs=40, batch_size=256, validation=0.1, tolerance=1e-4)

    def build(self, data: TrainingSet, rng: np.random.Generator) -> Node:
        for name, allowed in (("layer", get_args(Layer)), ("leaves", get_args(Leaves))):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}")
        data = self.prepare(data)
        inputs = Inputs(
            self.leaves, data.values, table_marginals(data), self.pixels is not None, rng, data.target
        )
        units, slabs = check_whole("units", self.units), Slabs()

        def leaf(column: int, width: int) -> Node:
            return slabs.keep(inputs.leaf(column, width))

        layers = Layers(self.layer, units, self.input_units(), leaf, rng, slabs)
        if data.target is None:
            return layers.over(self._checked_graph(data, layers, 1), 1)
        target, labels = data.variables[data.target], data.values[:, data.target].astype(np.int64)
        classes = list(target.categories)
        terms: list[Node] = [Indicator(target, classes)]
        if len(data.variables) > 1 and self.sums_per_class:
            graph, layers = self._checked_graph(data, layers, len(classes)), replace(layers, leaf=cache(leaf))
            terms = [Product([Indicator(target, label), layers.over(graph, 1)]) for label in classes]
        elif len(data.variables) > 1:
            terms = [Product([*terms, layers.over(self._checked_graph(data, layers, 1), len(classes))])]
        counts = np.maximum(np.bincount(labels, minlength=len(classes)), 0.5)
        return Sum(terms, counts / counts.sum(), count=len(data.values))

    def _checked_graph(self, data: TrainingSet, layers: Layers, copies: int) -> RegionGraph:
        graph = self.graph(data, layers.rng)
        sizes = [1 if self.leaves == "binomial" else len(v.categories) or 2 for v in data.variables]
        leaves = sum(sizes[column] for region in graph.regions for column in region.columns)
        check_size(layers.leaf_units * leaves + copies * layers.weight_count(graph))
        return graph
