"""A forest written out in plain nodes: what the block stands for."""

import numpy as np

from credalpc.arrays import Bools, Floats, Ints
from credalpc.data.variables import Variable
from credalpc.model.leaves.base import Leaf, LeafBounds, Terms, draw
from credalpc.model.leaves.binned import Bins
from credalpc.model.leaves.categorical import Indicator
from credalpc.model.leaves.forest.nodes import CHILD, FEATURE, Weighted
from credalpc.model.nodes import Node, Product, Sum


class CutMarginal(Leaf):
    """One feature's marginal, cut to some of its bins and renormalised."""

    imprecise_with = "never"

    def __init__(self, bins: Bins, column: int, inside: Bools) -> None:
        super().__init__([bins.variables[column]])
        span = bins.span(column)
        offsets, tails = np.array([0, len(inside)]), bins.tails[column : column + 1]
        self.bins = Bins(self.variables, offsets, bins.masses[span], bins.edges[span], tails)
        self.gains = inside / self.bins.masses[inside].sum()

    def expectation(self, rows: Floats, terms: Terms, epsilon: Floats) -> LeafBounds:
        if terms:
            values, log_scale = self.bins.expectations(0, terms[0])
            value = (values @ (self.gains * self.bins.masses))[:, np.newaxis]
            return LeafBounds(value, value, log_scale)
        codes, logs = self.bins.locate(rows)
        value = np.where(codes < 0, 1.0, self.gains[codes])
        return LeafBounds(value, value, logs[:, np.newaxis])

    def sample(self, units: Ints, rows: Floats, terms: Terms, rng: np.random.Generator) -> Floats:
        weights = self.gains * self.bins.masses * (self.bins.expectations(0, terms[0])[0] if terms else 1.0)
        chosen = draw(np.broadcast_to(weights, (len(rows), len(self.gains))), rng)
        return self.bins.draw(0, chosen, terms.get(0), rng)[:, np.newaxis]

    def mode(self, units: Ints, rows: Floats) -> tuple[Floats, Floats]:
        best = np.where(self.gains > 0, self.bins.log_densities, -np.inf).argmax()
        log = self.bins.log_densities[best] + np.log(self.gains[best])
        return np.full((len(rows), 1), self.bins.peaks[best]), np.full(len(rows), log)


def expand(forest: Weighted, target: Variable | None) -> list[Node]:
    """The root of each tree."""
    partition, bins = forest.partition, forest.partition.bins
    cells = np.flatnonzero(partition.nodes[:, FEATURE] < 0)
    indicators = [] if target is None else [Indicator(target, value) for value in target.categories]
    orders = [partition.order(column) for column in range(len(bins.variables))]
    built: dict[int, Node] = {}

    for cell, first, last in zip(cells.tolist(), *partition.boxes(cells), strict=True):
        tree = np.searchsorted(partition.starts, cell, "right") - 1
        places = [order[tree % len(order)] for order in orders]
        parts: list[Node] = [
            CutMarginal(bins, j, (first[j] <= own) & (own <= last[j])) for j, own in enumerate(places)
        ]
        if indicators:
            parts.append(Sum(indicators, forest.classes[partition.nodes[cell, CHILD]], forest.count[cell]))
        built[cell] = Product(parts)
    for node, (feature, _, left) in reversed(list(enumerate(partition.nodes.tolist()))):
        if feature >= 0:
            built[node] = Sum(
                [built[left], built[left + 1]], forest.weight[left : left + 2], forest.count[node]
            )
    return [built[root] for root in partition.starts[:-1].tolist()]
