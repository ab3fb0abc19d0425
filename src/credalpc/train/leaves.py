"""The leaves whose parameters are not rows of weights, while EM fits them."""

import numpy as np

from credalpc.arrays import Bools, Floats, Ints
from credalpc.data.rows import Rows
from credalpc.model.freeze import freeze
from credalpc.model.layout import Layout
from credalpc.model.leaves.base import Leaf
from credalpc.model.leaves.fitting import Exponential, Scales
from credalpc.model.nodes import Sum
from credalpc.queries.likelihood import unit_log_likelihoods
from credalpc.tiles.matrices import Reals
from credalpc.tiles.tile import NEVER
from credalpc.train.marginals import Marginals


def scales_of(whole: Marginals, columns: Ints) -> Scales:
    return Scales(whole.centre[columns], whole.scale[columns], whole.floor[columns], whole.sizes[columns])


def _means(statistics: Floats, prior: Floats, strength: float) -> tuple[Floats, Floats, Bools]:
    """Each unit's mean statistics, the share that its prior deserves, and whether any row reached it.

    A unit that none reached has the means of its prior.
    """
    reached = statistics[:, 0] > 1e-12
    totals = np.where(reached[:, np.newaxis], statistics, prior)
    return totals[:, 1:] / totals[:, :1], reached * strength / (totals[:, 0] + strength), reached


class ExponentialUnits:
    """All units of one exponential family. ``place`` is their stretch of the coefficients and statistics."""

    def __init__(
        self,
        kind: type[Exponential],
        layout: Layout,
        blocks: Ints,
        units: Ints,
        whole: Marginals,
        place: slice,
    ) -> None:
        size = layout.weights(int(blocks[0])).shape[1]
        variables = layout.links[layout.link_start[blocks]]
        self.entries = (layout.parameter_start[blocks] + units * size)[:, np.newaxis] + np.arange(size)
        self.table, self.place = layout.parameters[self.entries], place
        self.columns = np.unique(variables)
        self._scales = scales_of(whole, self.columns)
        self._family = kind(self.table, scales_of(whole, variables))
        self.prior = np.zeros((len(blocks), kind.size))
        moments = [np.ones(len(blocks)), *self._family.moments(self.table)]
        self.prior[:, : len(moments)] = np.column_stack(moments)

    def load(self, cells: Floats, features: Reals) -> None:
        """Write the features of some rows' cells in `columns`, with zeros for a missing cell."""
        seen, shaped = ~np.isnan(cells), features.reshape(len(self.columns), self._family.size, -1)
        shaped[:, :, len(cells) :] = 0
        for index, feature in enumerate([np.ones(1), *self._family.features(cells, self._scales)]):
            shaped[:, index, : len(cells)] = np.where(seen, np.maximum(feature, NEVER), 0.0).T

    def write(self, weights: Reals) -> None:
        shaped = weights[self.place].reshape(len(self.table), -1)
        for index, coefficients in enumerate(self._family.coefficients(self.table)):
            shaped[:, index] = np.maximum(coefficients, NEVER)

    def update(self, statistics: Reals, strength: float) -> None:
        moments, share, reached = _means(
            statistics[self.place].reshape(self.prior.shape), self.prior, strength
        )
        self.table = np.where(
            reached[:, np.newaxis], self._family.fitted(moments, share), self._family.initial
        )


class GivenLeaf:
    """A leaf that the query engine evaluates, and that its own `Leaf.statistics` and `Leaf.refitted` fit."""

    def __init__(self, layout: Layout, block: int, whole: Marginals, start: int) -> None:
        self.block, self.columns = block, np.array(layout.children[block])
        self.leaf = self._initial = layout.leaf(block)
        self._scales = scales_of(whole, self.columns)
        self.prior = self.leaf.moments(self._scales)
        self.place = slice(start, start + self.prior.size)
        self._alone: Layout | None = None

    def logs(self, cells: Floats) -> Floats:
        """Each unit's log-density, (n, width)."""
        if self._alone is None:
            self._alone = freeze(Sum([self.leaf]), self.leaf.variables)
        return np.maximum(unit_log_likelihoods(self._alone, 0, Rows.of(cells)), NEVER)

    def add(self, cells: Floats, flows: Floats, statistics: Reals) -> None:
        statistics[self.place] += self.leaf.statistics(cells, flows, self._scales).ravel()

    def update(self, statistics: Reals, strength: float) -> None:
        if self.prior.shape[1] > 1:
            own = statistics[self.place].reshape(self.prior.shape)
            moments, share, _ = _means(own, self.prior, strength)
            self.use(self._initial.refitted(moments, own[:, 0], share, self._scales))

    def use(self, leaf: Leaf) -> None:
        if leaf is not self.leaf:
            self.leaf, self._alone = leaf, None
