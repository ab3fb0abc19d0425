"""Chow-Liu trees, written as circuits."""

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.learn.base import Structure
from credalpc.learn.spanning import category_states, dependence_tree, states_of
from credalpc.model.leaves.categorical import Categorical, Indicator
from credalpc.model.leaves.gaussian import Gaussian
from credalpc.model.nodes import Node, Sum
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import VARIANCE_STRENGTH, Marginals, product, table_marginals

#: Beyond this many, the categories of a column share states.
_MOST_CATEGORIES = 32
#: The rows' worth of belief that each conditional distribution gives to the marginal.
_STRENGTH = 2.0


class ChowLiu(Structure):
    """The best Bayesian network in which each column has one parent (Chow and Liu 1968).

    Each conditional table is a block of sums, so it is imprecise in credal queries. A number is cut into bins
    of equal counts, with a Gaussian for each. A class column is a node like any other; `PerClass` gives each
    class a tree of its own.
    """

    def build(self, data: TrainingSet, rng: np.random.Generator) -> Node:
        whole = table_marginals(data)
        tree = chow_liu(data.values, whole, np.flatnonzero(whole.varies), data.target)
        return product([*tree, *whole.leaves(np.flatnonzero(~whole.varies))])


def chow_liu(values: Floats, prior: Marginals, columns: Ints, target: int | None) -> list[Node]:
    """The root of a tree over some columns of the encoded rows, in a list that is empty if the columns are."""
    if not len(columns):
        return []
    states, leaves, shares = zip(
        *(_column(values[:, j], prior, j, j == target) for j in columns), strict=True
    )

    def conditional(node: int, parents: Ints, width: int) -> Node:
        seen, size = (parents >= 0) & (states[node] >= 0), len(shares[node])
        counts = np.bincount(parents[seen] * size + states[node][seen], minlength=width * size).reshape(
            width, size
        )
        totals = counts.sum(axis=1)
        weights = (counts + _STRENGTH * shares[node]) / (totals[:, np.newaxis] + _STRENGTH)
        return Sum([blocks[node]], weights, count=totals)

    blocks: dict[int, Node] = {}
    for node, children in dependence_tree(states):
        below = [conditional(child, states[node], leaves[node].width) for child in children]
        blocks[node] = product([leaves[node], *below])
    return [conditional(node, np.zeros(len(values), dtype=np.int64), 1)]


def _column(cells: Floats, prior: Marginals, column: int, is_class: bool) -> tuple[Ints, Node, Floats]:
    """Each row's state, a leaf with a unit for each state, and the states' prior probabilities."""
    variable = prior.variables[column]
    if not variable.categories:
        return _number(cells, prior, column)
    most = len(variable.categories) if is_class else _MOST_CATEGORIES
    states, shares = states_of(cells, variable, most), prior.shares_of(column)
    if len(shares) <= most:
        return states, Indicator(variable, list(variable.categories)), shares
    groups = category_states(cells[states >= 0].astype(np.int64), variable, most)
    table = (groups == np.arange(groups.max() + 1)[:, np.newaxis]) * shares
    totals = table.sum(axis=1)
    return states, Categorical(variable, table / totals[:, np.newaxis], count=totals * len(cells)), totals


def _number(cells: Floats, prior: Marginals, column: int) -> tuple[Ints, Node, Floats]:
    variable, centre, scale = prior.variables[column], prior.centre[column], prior.scale[column]
    states = states_of(cells, variable, int(np.clip(len(cells) ** (1 / 3), 2, 16)))
    seen, standard = states[states >= 0], (cells[states >= 0] - centre) / scale
    counts = np.bincount(seen, minlength=1)
    means = np.bincount(seen, standard, minlength=1) / np.maximum(counts, 1)
    squares = np.bincount(seen, (standard - means[seen]) ** 2, minlength=1)
    variances = (squares + VARIANCE_STRENGTH * prior.variance[column]) / (counts + VARIANCE_STRENGTH)
    stds = scale * np.sqrt(np.maximum(variances, prior.floor[column]))
    return (
        states,
        Gaussian(variable, centre + scale * means, stds, count=counts),
        (counts + 1) / (counts + 1).sum(),
    )
