"""What all laid-out structures share."""

from typing import get_args

import numpy as np

from credalpc.arrays import Ints
from credalpc.data.variables import Variable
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
            return layers.over(self.graph(data, rng), 1)
        target = data.variables[data.target]
        labels = data.values[:, data.target].astype(np.int64)
        counts = np.maximum(np.bincount(labels, minlength=len(target.categories)), 0.5)
        terms: list[Node] = [Indicator(target, list(target.categories))]
        if len(data.variables) > 1:
            terms = self.class_terms(layers, self.graph(data, rng), target)
        return Sum(terms, counts / counts.sum(), count=len(data.values))

    def class_terms(self, layers: Layers, graph: RegionGraph, target: Variable) -> list[Node]:
        """Blocks that together have a unit for each class: its indicator times its distribution."""
        classes = list(target.categories)
        return [Product([Indicator(target, classes), layers.over(graph, len(classes))])]
