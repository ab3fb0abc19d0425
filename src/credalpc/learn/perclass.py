"""Class-discriminative circuits: one circuit over the features for each class."""

from functools import partial
from typing import Any, Literal

import numpy as np

from credalpc.circuit import Circuit
from credalpc.learn.base import Structure
from credalpc.model.leaves.categorical import Indicator
from credalpc.model.nodes import Node, Sum
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import Marginals, Subset, product


class PerClass(Structure):
    """Learn a structure on the rows of each class, and mix the results by the classes' shares.

    The circuit is ``sum over c of P(c) * [class = c] * circuit_c(features)``. No imprecise node is shared
    between classes, so every class query is exact in one pass. A column with one value, or none, says nothing
    about the class: it gets a single leaf beside that sum.

    Parameters
    ----------
    structure : Structure
        What to learn for each class. Its variance floors and priors come from the whole table, so a tiny
        class or a column that is constant in one class gives no spike.
    """

    def __init__(self, structure: Structure) -> None:
        self.structure = structure

    @property
    def pixels(self) -> Literal["auto", "levels", "numbers"] | None:
        return getattr(self.structure, "pixels", None)

    def _inner(self) -> Structure:
        if not isinstance(self.structure, Structure):
            raise ValueError(f"PerClass needs a structure such as LearnSPN(), not {self.structure!r}")
        return self.structure

    def prepare(self, data: TrainingSet) -> TrainingSet:
        return self._inner().prepare(data)

    def default_training(self) -> Any:
        return self._inner().default_training()

    def learn(self, data: TrainingSet, rng: np.random.Generator, trainer: Any) -> Circuit:
        if (instead := self._inner().for_each_class()) is not None:
            return instead.learn(data, rng, trainer)
        return super().learn(data, rng, trainer)

    def build(self, data: TrainingSet, rng: np.random.Generator) -> Node:
        inner = self._inner()
        if data.target is None:
            raise ValueError(f"PerClass needs a class column; for a density use {self.structure!r} itself")
        table = Marginals.of(data.values, data.variables)
        features = np.arange(len(data.variables)) != data.target
        kept = table.varies | (self.pixels is not None)
        informative = np.flatnonzero(features & kept)
        whole = table.select(informative)
        target, labels = data.variables[data.target], data.values[:, data.target]
        counts = np.bincount(labels.astype(np.int64), minlength=len(target.categories))
        branches = []
        for code, seed in enumerate(rng.integers(2**63, size=len(counts))):
            factors: list[Node] = [Indicator(target, target.categories[code])]
            if counts[code] and len(informative):
                values = data.values[np.ix_(np.flatnonzero(labels == code), informative)]
                progress = partial(_report, data, int(counts[:code].sum()), len(values))
                rows = Subset(values, whole.variables, None, data.threads, progress, data.image, whole=whole)
                factors.append(inner.build(rows, np.random.default_rng(seed)))
            else:
                factors += whole.leaves()
            branches.append(product(factors))
        # A class that this split lacks stays possible.
        weights = np.maximum(counts, 0.5)
        classes = Sum(branches, weights / weights.sum(), count=len(labels))
        return product([classes, *table.leaves(np.flatnonzero(features & ~kept))])


def _report(data: TrainingSet, before: int, rows: int, task: str, done: int, total: int) -> None:
    """Show one class's progress as part of the whole."""
    data.progress(task, before + rows * done // max(total, 1), len(data.values))
