"""The bounded search behind a classifier's ``structure="auto"``."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from credalpc.arrays import Floats
from credalpc.circuit import Circuit
from credalpc.engine.threads import parallel_map
from credalpc.learn.base import Structure
from credalpc.learn.binning import BinnedTable
from credalpc.learn.forest import CLASSIFIER_BINS, Forest, assemble, smallest_split, total_gains
from credalpc.learn.growing import Tree
from credalpc.learn.kernels import KernelForest, Neighbours
from credalpc.learn.mixture import GaussianMixture, MixtureTable
from credalpc.learn.validation import HeldOut, normalize
from credalpc.model.nodes import Node, Sum

#: Rows with cells knocked out count this much beside the rows as they are.
_MASKED_WEIGHT = 0.4
#: Trees in the final forest, and of each kind in a fold. A long table gets half as many.
_TREES, _TRIAL_TREES, _LONG = 200, 32, 100_000
_MIN_ROWS = (2, 8, 24, 72, 216)
_EXTRA_SHARES = (0.5, 1.0, 0.0)
_EXPONENTS = (0.0, 0.4)
_BANDWIDTHS = (0.03, 0.08, 0.18, 0.4)
_KERNEL_WEIGHTS = (1e-16, 1e-12, 1e-9, 1e-6, 1e-4, 1e-3, 1e-2, 0.05, 1.0)
#: Kernels slow prediction down, so they have to lower the loss by this share.
_KERNEL_MARGIN = 0.01
#: Pooling and ridge. The first two go ahead, and the others follow if one comes within the factor of the forest.
_GAUSSIANS = ((0.3, 1e-3), (math.inf, 0.03), (3.0, 0.03), (0.03, 1e-4), (3.0, 0.3), (math.inf, 1e-3))
_WITHIN_REACH = 1.25
#: Covariances cost the cube of the number of columns, and hold its square for each class.
_MOST_COVARIANCE_CELLS = 500_000
_STAGES = 4


class Choice(NamedTuple):
    """A structure, its circuit on each fold, and their loss: on the rows as they are, and in all."""

    structure: Structure
    circuits: list[Circuit]
    plain_loss: float
    loss: float


class _Trial(NamedTuple):
    loss: float
    forest: Forest
    trees: list[list[Tree]]


@dataclass(frozen=True, eq=False)
class _Search:
    held: HeldOut
    table: BinnedTable
    parts: list[BinnedTable]
    rng: np.random.Generator

    def _circuit(self, root: Node) -> Circuit:
        return Circuit(root, self.held.data.variables)

    def _forests(self, trees: list[list[Tree]], exponent: float) -> list[Circuit]:
        return [self._circuit(Sum([assemble(self.table, own, exponent)])) for own in trees]

    def report(self, stage: int) -> None:
        self.held.data.progress("Choosing a structure", stage, _STAGES)

    def _trials(self, min_rows: int) -> Iterator[_Trial]:
        """Forests of each make-up, from one set of trees."""
        halving = 1 + (len(self.table.labels) > _LONG)
        count, threads = _TRIAL_TREES // halving, self.held.data.threads
        trees = [Forest(2 * count, min_rows=min_rows).grow(part, self.rng, threads) for part in self.parts]
        kinds = [own[:count] for own in trees], [own[count:] for own in trees]
        extra, random = (normalize(self.held.log_joints(self._forests(kind, 0.0)))[0] for kind in kinds)
        for share, own in zip(_EXTRA_SHARES, (trees, *kinds), strict=True):
            forest = Forest(_TREES // halving, extra_share=share, min_rows=min_rows)
            yield _Trial(self.held.loss(share * extra + (1 - share) * random), forest, own)

    def trees(self) -> _Trial:
        """Grow ever smaller trees for as long as that helps."""
        least = smallest_split(self.table, _TREES // (1 + (len(self.table.labels) > _LONG)))
        best = min(self._trials(least), key=lambda trial: trial.loss)
        for min_rows in (size for size in _MIN_ROWS if size >= 2 * least):
            trial = min(self._trials(min_rows), key=lambda trial: trial.loss)
            if trial.loss >= best.loss:
                break
            best = trial
        return best

    def _kernels(self, neighbours: list[Neighbours]) -> Iterator[tuple[float, list[tuple[Floats, Floats]]]]:
        """For each bandwidth, the kernels' posterior and log-density on both versions of the rows."""
        features = np.arange(len(self.held.data.variables)) != self.held.data.target
        located = [[self.table.bins.locate(rows[:, features]) for rows in own] for own in self.held.versions]
        priors = [np.log(part.prior()) for part in self.parts]

        def evaluate(bandwidth: float) -> tuple[float, list[tuple[Floats, Floats]]]:
            leaves, results = [own.leaf(bandwidth) for own in neighbours], []
            for version in located:
                parts = [
                    leaf.log_ratios(codes) + prior + marginal[:, np.newaxis]
                    for leaf, prior, (codes, marginal) in zip(leaves, priors, version, strict=True)
                ]
                results.append(normalize(np.ascontiguousarray(np.vstack(parts).T)))
            return bandwidth, results

        return iter(parallel_map(evaluate, _BANDWIDTHS, self.held.data.threads))

    def _losses(self, posteriors: list[Floats]) -> tuple[float, float]:
        plain, masked = map(self.held.loss, posteriors)
        return plain, plain + _MASKED_WEIGHT * masked

    def forest(self, trial: _Trial) -> Choice:
        """Choose the exponent, and the kernels if any, together: both supply the features' dependence."""
        neighbours = [
            Neighbours.of(part, total_gains(own), self.rng)
            for part, own in zip(self.parts, trial.trees, strict=True)
        ]
        kernels, options = list(self._kernels(neighbours)), []
        self.report(2)
        for exponent in _EXPONENTS:
            forest = Forest(**{**trial.forest.get_params(), "exponent": exponent})
            circuits = self._forests(trial.trees, exponent)
            own = [normalize(self.held.log_joints(circuits, masked)) for masked in (False, True)]
            plain, loss = self._losses([posterior for posterior, _ in own])
            options.append((loss * (1 - _KERNEL_MARGIN), Choice(forest, [], plain, loss)))
            for bandwidth, results in kernels:
                for weight in _KERNEL_WEIGHTS:
                    plain, loss = self._losses(
                        [_mixed(a, b, weight) for a, b in zip(own, results, strict=True)]
                    )
                    options.append((loss, Choice(KernelForest(forest, bandwidth, weight), [], plain, loss)))
        best = min(options, key=lambda option: option[0])[1]
        return best._replace(circuits=self._assembled(best.structure, trial.trees, neighbours))

    def _assembled(
        self, structure: Structure, trees: list[list[Tree]], neighbours: list[Neighbours]
    ) -> list[Circuit]:
        forest = structure.forest if isinstance(structure, KernelForest) else structure
        assert isinstance(forest, Forest) and forest.exponent is not None
        circuits = []
        for part, own, near in zip(self.parts, trees, neighbours, strict=True):
            block = assemble(self.table, own, forest.exponent)
            if isinstance(structure, KernelForest):
                circuits.append(self._circuit(structure.joined(part, block, near)))
            else:
                circuits.append(self._circuit(Sum([block], count=len(part.labels))))
        return circuits

    def gaussian(self, rival: Choice) -> Choice:
        """One Gaussian for each class if that beats the rival, and otherwise the rival."""
        data, numbers = self.held.data, np.count_nonzero(self.table.bins.tails)
        if numbers**2 * self.table.classes > _MOST_COVARIANCE_CELLS:
            return rival
        tables = [
            MixtureTable.of(data.take(np.sort(self.rng.permutation(fold.fitted)[:_LONG])))
            for fold in self.held.folds
        ]
        statistics = [GaussianMixture(1, max_iter=2).statistics(table, self.rng) for table in tables]
        options: list[Choice] = []
        for pooling, ridge in _GAUSSIANS if numbers else _GAUSSIANS[:1]:
            if (
                len(options) == 2
                and min(own.plain_loss for own in options) > _WITHIN_REACH * rival.plain_loss
            ):
                return rival
            structure = GaussianMixture(1, pooling, ridge, heavy_tails=True)
            circuits = [self._circuit(structure.root(*own)) for own in zip(tables, statistics, strict=True)]
            options.append(
                Choice(structure, circuits, self.held.loss(normalize(self.held.log_joints(circuits))[0]), 0)
            )
        best = min(options, key=lambda option: option.plain_loss)
        masked = self.held.loss(normalize(self.held.log_joints(best.circuits, masked=True))[0])
        best = best._replace(loss=best.plain_loss + _MASKED_WEIGHT * masked)
        return best if best.loss < rival.loss else rival


def _mixed(forest: tuple[Floats, Floats], kernels: tuple[Floats, Floats], weight: float) -> Floats:
    """The posterior of a root that gives the kernels this weight."""
    if weight == 1:
        return kernels[0]
    odds = np.exp(np.clip(kernels[1] - forest[1] + math.log(weight / (1 - weight)), -80, 80))
    return np.asarray((forest[0] + odds * kernels[0]) / (1 + odds))


def choose_classifier(held: HeldOut, rng: np.random.Generator) -> Choice:
    """The forest, forest with kernels, or Gaussian model with the least loss on the held-out rows.

    All folds share the features' bins, which use no labels.
    """
    table = BinnedTable.of(held.data, CLASSIFIER_BINS)
    search = _Search(held, table, [table.take(fold.fitted) for fold in held.folds], rng)
    search.report(0)
    trial = search.trees()
    search.report(1)
    choice = search.forest(trial)
    search.report(3)
    choice = search.gaussian(choice)
    search.report(_STAGES)
    return choice
