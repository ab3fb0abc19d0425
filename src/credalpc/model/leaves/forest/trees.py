"""The forest block: a generative tree for each unit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable
from credalpc.engine.program import Value
from credalpc.model.leaves.base import Site, Terms
from credalpc.model.leaves.binned import Bins
from credalpc.model.leaves.forest.completion import Completion
from credalpc.model.leaves.forest.expansion import expand
from credalpc.model.leaves.forest.guessing import Guessing
from credalpc.model.leaves.forest.nodes import CHILD, FEATURE, Partition, Weighted, shuffled_sizes
from credalpc.model.leaves.forest.steps import ForestSteps
from credalpc.model.leaves.forest.witness import member
from credalpc.model.leaves.nested import Asking, InnerSets, Nested, Question
from credalpc.model.nodes import Node
from credalpc.model.sets import TOLERANCE, are_weights

# The rows' worth of weight that each branch gets besides its own.
_PRIOR_ROWS = 0.5


@dataclass(frozen=True, eq=False)
class Splits:
    """The nodes of all trees, tree after tree, with parents before children.

    Attributes
    ----------
    roots : (trees,) integers
    feature : (nodes,) integers
        -1 at a cell.
    threshold : (nodes,) integers
        The last position that goes left.
    child : (nodes,) integers
        The left child, which the right one follows. At a cell, its row of class probabilities.
    count : (nodes,) array
        The training rows that reached the node.
    """

    roots: ArrayLike
    feature: ArrayLike
    threshold: ArrayLike
    child: ArrayLike
    count: ArrayLike


class Trees(Nested):
    """Decision trees as distributions over their features and class, one for each unit.

    A split is a sum of its two branches. A cell is the product of a sum over the class's indicators and of
    each feature's marginal, cut to the cell and renormalised. Those sums are imprecise whenever the circuit's
    are, each on its own; the marginals are always precise, even with ``leaves=True``.

    Parameters
    ----------
    bins : Bins
        The features and their marginals.
    target : Variable or None
    splits : Splits
    classes : (rows, classes) array
        The class probabilities of the cells, which may share rows. Only with a target.
    positions : (trees, categories) integers, optional
        Each tree's own order for the categories of the features that have more than two, feature by feature.
    exponent : float
        A branch's weight is proportional to ``share ** exponent * mass ** (1 - exponent)``, from its share of
        the rows and of the marginal mass. At 0, a complete row's class probabilities are those of its cell.
    weight : (nodes,) array, optional
        The weight of each split's left branch, in place of that rule.
    """

    def __init__(
        self,
        bins: Bins,
        target: Variable | None,
        splits: Splits,
        classes: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        *,
        exponent: float = 0.0,
        weight: ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__([*bins.variables, *([target] if target else [])], np.size(splits.roots), None, name)
        count, sizes = np.size(splits.feature), shuffled_sizes(bins)
        columns = splits.feature, splits.threshold, splits.child, splits.count
        self._require(all(np.shape(column) == (count,) for column in columns), "one of each value per node")
        self._require((classes is None) == (target is None), "class probabilities just if it has a target")
        if positions is None:
            positions = np.tile(np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes), self.width)
        nodes = np.empty((count, 3), dtype=np.int32)
        nodes[:, 0], nodes[:, 1], nodes[:, 2] = columns[:3]
        if target is None:
            nodes[nodes[:, FEATURE] < 0, CHILD] = 0
        reals, integers = bins.pack()
        parts = [len(bins.variables), count], integers, splits.roots, positions, nodes
        self.structure = np.concatenate([np.ravel(part) for part in parts], dtype=np.int32, casting="unsafe")
        rows = np.ravel(1.0 if classes is None else classes)
        self.parameters = np.concatenate([reals, np.ones(count), splits.count, rows], dtype=np.float64)
        self._weigh(exponent, weight)
        del self.arrays

    def _weigh(self, exponent: float, weight: ArrayLike | None) -> None:
        arrays = self.arrays
        arrays.partition.bins.check()
        gain, nodes = arrays.partition.survey.gain, arrays.partition.nodes
        splits = nodes[:, FEATURE] >= 0
        left = nodes[splits, CHILD]
        if weight is None:
            a, b = (1 / gain[side] for side in (left, left + 1))
            if exponent:
                a = a ** (1 - exponent) * (arrays.count[left] + _PRIOR_ROWS) ** exponent
                b = b ** (1 - exponent) * (arrays.count[left + 1] + _PRIOR_ROWS) ** exponent
        else:
            a = np.broadcast_to(np.asarray(weight, dtype=np.float64), splits.shape)[splits]
            b = 1 - a
        arrays.weight[left], arrays.weight[left + 1] = a / (a + b), b / (a + b)

    @cached_property
    def arrays(self) -> Weighted:
        """Views of the flat arrays."""
        features, count = self.structure[:2].tolist() if len(self.structure) > 2 else (0, 0)
        extra = self.variables[max(features, 0) :]
        fits = features > 0 and count > 0 and len(self.variables) - features in (0, 1)
        self._require(
            fits and all(v.categories for v in extra), "features, and perhaps a class with categories"
        )
        bins, reals, integers = Bins.unpack(self.variables[:features], self.parameters, self.structure[2:])
        shuffled, classes = int(shuffled_sizes(bins).sum()), len(extra[0].categories) if extra else 1
        fits = len(integers) == self.width * (1 + shuffled) + 3 * count and len(reals) > 2 * count
        self._require(fits and (len(reals) - 2 * count) % classes == 0, "arrays whose sizes fit together")
        roots, positions, nodes = np.split(integers, [self.width, self.width * (1 + shuffled)])
        starts = np.append(roots, count).astype(np.int64)
        partition = Partition(bins, starts, nodes.reshape(count, 3), positions.reshape(self.width, shuffled))
        weight, counts, rows = np.split(reals, [count, 2 * count])
        return Weighted(partition, weight, counts, rows.reshape(-1, classes))

    @property
    def keyed(self) -> int | None:
        features = len(self.arrays.partition.bins.variables)
        return features if features < len(self.variables) else None

    def check(self) -> None:
        arrays, partition = self.arrays, self.arrays.partition
        partition.bins.check()
        assert partition.survey
        splits, weight = partition.nodes[:, FEATURE] >= 0, arrays.weight
        left, rows = partition.nodes[splits, CHILD], partition.nodes[~splits, CHILD]
        valid = ((weight >= 0) & (weight <= 1 + TOLERANCE)).all()
        valid = valid and (abs(weight[left] + weight[left + 1] - 1) <= TOLERANCE).all()
        self._require(valid, "weights that are non-negative and sum to 1 at each split")
        self._require(((arrays.count >= 0) & (arrays.count < 1e100)).all(), "a finite count for each node")
        valid = ((rows >= 0) & (rows < len(arrays.classes))).all() and are_weights(arrays.classes).all()
        self._require(valid, "class probabilities that are non-negative and sum to 1 in each cell")

    def expand(self) -> list[Node]:
        """Each tree written out in plain nodes, which give the same answers far more slowly."""
        return expand(self.arrays, None if self.keyed is None else self.variables[-1])

    @cached_property
    def _steps(self) -> ForestSteps:
        return ForestSteps(self.arrays)

    def emit(self, site: Site) -> Value:
        return self._steps.emit(site)

    def emit_question(self, site: Site, asking: Asking) -> Value:
        return self._steps.emit_question(site, asking)

    def pick(self, sets: InnerSets, request: Floats) -> Floats:
        # A lane that holds no cell, or whose search has ended, may hold anything.
        values, rows = np.where(np.isfinite(request), request, 0.0)[:, :-1], request[:, -1].astype(np.int64)
        return np.column_stack([sets.minimizers(self.arrays.classes[rows], values), rows])

    def attaining_inputs(
        self, question: Question, inputs: Floats, sets: InnerSets | None, odds: tuple[float, float]
    ) -> Self:
        weight, cells, classes = member(self.arrays, question, inputs, sets, odds)
        moved = self.restore(
            self.variables, self.width, np.append(self.parameters, classes), self.structure.copy()
        )
        moved.arrays.weight[:], moved.name = weight, self.name
        # Cells may share a row of probabilities, so each one that moves gets its own.
        moved.arrays.partition.nodes[cells, CHILD] = len(self.arrays.classes) + np.arange(len(cells))
        return moved

    def outer_cuts(self, column: int) -> Floats:
        bins = self.arrays.partition.bins
        return bins.edges[bins.span(column)][[0, -2]]

    def sum_sizes(self) -> set[int]:
        return {2 if len(self.arrays.weight) > self.width else 1, self.arrays.classes.shape[1]} - {1}

    def reweighted(self, change: Callable[[Floats], Floats]) -> Floats:
        copy = self.restore(self.variables, self.width, self.parameters.copy(), self.structure)
        arrays, partition = copy.arrays, copy.arrays.partition
        if len(children := partition.children(partition.splits)):
            arrays.weight[children] = change(arrays.weight[children])
        if arrays.classes.shape[1] > 1:
            arrays.classes[:] = change(arrays.classes)
        return copy.parameters

    def plain_counts(self) -> dict[str, int]:
        bins, splits = self.arrays.partition.bins, (len(self.arrays.weight) - self.width) // 2
        cells, classes = splits + self.width, 0 if self.keyed is None else self.arrays.classes.shape[1]
        weights = 2 * splits + classes * cells
        return {
            "sums": splits + cells * (classes > 0),
            "products": cells,
            "leaves": cells * len(bins.variables) + classes,
            "edges": weights + cells * len(self.variables),
            "parameters": weights + len(bins.masses),
        }

    @cached_property
    def _completion(self) -> Completion:
        return Completion(self.arrays)

    def sample(self, units: Ints, rows: Floats, terms: Terms, rng: np.random.Generator) -> Floats:
        return self._completion.sample(units, rows, terms, rng)

    def mode(self, units: Ints, rows: Floats) -> tuple[Floats, Floats]:
        return self._completion.mode(units, rows)

    @cached_property
    def _guessing(self) -> Guessing:
        return Guessing(self.arrays, self._completion)

    def guesses(self, rows: Floats, flows: Floats) -> list[Floats]:
        return self._guessing(rows, flows)
