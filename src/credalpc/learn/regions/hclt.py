"""A Chow-Liu tree with a hidden variable behind each column."""

import numpy as np

from credalpc.learn.regions.base import RegionStructure, feature_columns
from credalpc.learn.regions.graph import RegionGraph
from credalpc.learn.regions.inputs import Leaves
from credalpc.learn.regions.layers import Layer
from credalpc.learn.spanning import dependence_tree, states_of
from credalpc.train.data import TrainingSet

#: Enough to rank the dependences, which is all that the tree needs.
_STATES, _MOST_ROWS = 4, 20_000


class HCLT(RegionStructure):
    """A hidden Chow-Liu tree (Liu and Van den Broeck 2021).

    The tree links the columns that share most information. Each column then depends only on a hidden variable
    of its own, and the hidden variables on each other along the tree. Classes share the tree and the leaves,
    and each has its own tables between the hidden variables.

    Parameters
    ----------
    units : int
        The states of each hidden variable.
    layer, leaves
        As for `RatSPN`.
    """

    # At the top alone, the class would reach one hidden variable, and fade within a few links of it.
    sums_per_class = True

    def __init__(self, units: int = 16, layer: Layer = "cp", leaves: Leaves = "auto") -> None:
        self.units = units
        self.layer = layer
        self.leaves = leaves

    def graph(self, data: TrainingSet, rng: np.random.Generator) -> RegionGraph:
        columns, rows = feature_columns(data), rng.permutation(len(data.values))[:_MOST_ROWS]
        states = [states_of(data.values[rows, j], data.variables[j], _STATES) for j in columns]
        graph, regions = RegionGraph(), dict[int, int]()
        for node, children in dependence_tree(states):
            below = [[regions[child] for child in children]] if children else []
            regions[node] = graph.add([columns[node]], below)
        return graph
