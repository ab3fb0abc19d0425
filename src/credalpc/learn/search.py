"""The bounded search behind a classifier's ``structure="auto"``."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from typing import NamedTuple, TypeVar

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
from credalpc.learn.validation import HeldOut, beats, normalize
from credalpc.model.nodes import Node, Sum

#: Rows with cells knocked out count this much beside the rows as they are.
_MASKED_WEIGHT = 0.3
#: Trees in the final forest. A long table gets half as many.
_TREES, _LONG = 200, 100_000
#: The trees of each kind in a fold: as many as see this many rows in all, within these limits.
_TRIAL_ROWS, _TRIAL_TREES = 200_000, (16, 32)
_MIN_ROWS = (8, 24, 72, 216)
_EXPONENTS = (0.0, 0.4, 1.0)
#: The drift that is free, and the loss charged for each unit beyond it.
_MOST_DRIFT, _DRIFT_PRICE = 0.02, 0.1
#: The standard errors by which a larger drift has to win, and so do kernels, being the best of many settings.
_STRICT = 2.0
_BANDWIDTHS = (0.01, 0.03, 0.07, 0.15, 0.27, 0.45, 0.8)
_KERNEL_WEIGHTS = (1e-10, 1e-7, 1e-5, 1e-3, 0.05, 0.3, 0.8, 0.95, 1.0)
#: Pooling and ridge. The first two go ahead, and the others follow if one comes within the factor of the forest.
_GAUSSIANS = ((0.3, 1e-3), (math.inf, 0.03), (3.0, 0.3), (3.0, 0.03), (0.03, 1e-4), (math.inf, 1e-3))
_WITHIN_REACH = 1.3
#: Covariances cost the cube of the number of columns, and hold its square for each class.
_MOST_COVARIANCE_CELLS = 500_000
#: With more such numbers than this for each row, three settings take as long as the whole forest search.
_CELLS_PER_ROW = 25
_STAGES = 3

# A posterior, (C, n), and each row's log-density.
_Answers = tuple[Floats, Floats]


class Choice(NamedTuple):
    """A structure, its circuit on each fold, and each held-out row's loss: as it is, and in all.

    ``drift`` is the total variation between the classes' shares and the posterior of a row with no cells. A
    forest drifts as far as its features' density is from the rows', and then errs when few cells are seen.
    """

    structure: Structure
    circuits: list[Circuit]
    plain: Floats
    losses: Floats
    drift: float = 0.0


class _Trial(NamedTuple):
    forest: Forest
    trees: list[list[Tree]]
    losses: Floats


_Option = TypeVar("_Option", Choice, _Trial)


def _mean_loss(option: Choice | _Trial) -> float:
    return float(option.losses.mean())


def _kept(incumbent: _Option, challenger: _Option) -> _Option:
    return challenger if beats(challenger.losses, incumbent.losses) else incumbent


def _simplest(groups: list[list[Choice]]) -> Choice:
    """Prefer an earlier group, and within one a forest alone, unless another option is clearly better."""
    winners = []
    for group in filter(None, groups):
        best = min(group, key=_mean_loss)
        plain = isinstance(group[0].structure, Forest) and not beats(best.losses, group[0].losses, _STRICT)
        winners.append(group[0] if plain else best)
    return reduce(_kept, winners)


def _faithful(incumbent: Choice, drifting: Choice) -> Choice:
    """Accept a model whose class marginal drifts only if it is clearly better on the rows as they are."""
    charged = drifting.plain + _DRIFT_PRICE * (drifting.drift - _MOST_DRIFT)
    better = beats(charged, incumbent.plain, _STRICT) and beats(drifting.losses, incumbent.losses)
    return drifting if better else incumbent


@dataclass(frozen=True, eq=False)
class _Search:
    held: HeldOut
    table: BinnedTable
    parts: list[BinnedTable]
    rng: np.random.Generator

    def _circuits(self, roots: Iterable[Node]) -> list[Circuit]:
        return [Circuit(root, self.held.data.variables) for root in roots]

    def _forests(self, trees: list[list[Tree]], exponent: float) -> list[Circuit]:
        return self._circuits(
            Sum([assemble(self.table, own, exponent)], count=len(part.labels))
            for part, own in zip(self.parts, trees, strict=True)
        )

    def _answers(self, circuits: list[Circuit], masked: bool = False) -> _Answers:
        return normalize(self.held.log_joints(circuits, masked))

    def _choice(
        self, structure: Structure, circuits: list[Circuit], posteriors: Iterable[Floats], drift: float
    ) -> Choice:
        plain, masked = map(self.held.losses, posteriors)
        return Choice(structure, circuits, plain, plain + _MASKED_WEIGHT * masked, drift)

    def _trial(self, n_trees: int, min_rows: int) -> _Trial:
        """Both kinds of tree together, unless one of them alone is clearly better."""
        count, threads = (
            int(np.clip(_TRIAL_ROWS // len(self.table.labels), *_TRIAL_TREES)),
            self.held.data.threads,
        )
        trees = [Forest(2 * count, min_rows=min_rows).grow(part, self.rng, threads) for part in self.parts]
        kinds = [own[:count] for own in trees], [own[count:] for own in trees]
        extra, random = (self._answers(self._forests(kind, 0.0))[0] for kind in kinds)
        both, *alone = (
            _Trial(
                Forest(n_trees, share, min_rows=min_rows),
                own,
                self.held.losses(share * extra + (1 - share) * random),
            )
            for share, own in zip((0.5, 1.0, 0.0), (trees, *kinds), strict=True)
        )
        return _kept(both, min(alone, key=_mean_loss))

    def trees(self) -> _Trial:
        """Grow ever smaller trees for as long as that helps."""
        n_trees = _TREES // (1 + (len(self.table.labels) > _LONG))
        least = smallest_split(self.table, n_trees)
        best = self._trial(n_trees, least)
        for min_rows in (size for size in _MIN_ROWS if size >= 2 * least):
            trial = self._trial(n_trees, min_rows)
            if _mean_loss(trial) >= _mean_loss(best):
                break
            best = trial
        return best

    def _kernels(self, neighbours: list[Neighbours]) -> list[list[_Answers]]:
        """For each bandwidth, the kernels' answers on both versions of the rows."""
        features = np.arange(len(self.held.data.variables)) != self.held.data.target
        located = [[self.table.bins.locate(rows[:, features]) for rows in own] for own in self.held.versions]
        priors = [np.log(part.prior()) for part in self.parts]

        def evaluate(bandwidth: float) -> list[_Answers]:
            leaves, answers = [own.leaf(bandwidth) for own in neighbours], []
            for version in located:
                parts = [
                    leaf.log_ratios(codes) + prior + marginal[:, np.newaxis]
                    for leaf, prior, (codes, marginal) in zip(leaves, priors, version, strict=True)
                ]
                answers.append(normalize(np.ascontiguousarray(np.vstack(parts).T)))
            return answers

        return parallel_map(evaluate, _BANDWIDTHS, self.held.data.threads)

    def _with_exponent(self, trial: _Trial, exponent: float, kernels: list[list[_Answers]]) -> list[Choice]:
        """The forest alone, then with each setting of the kernels but as yet no circuits."""
        forest = Forest(**{**trial.forest.get_params(), "exponent": exponent})
        circuits = self._forests(trial.trees, exponent)
        answers = [self._answers(circuits, masked) for masked in (False, True)]
        drift = float(abs(self.held.blind_posterior(circuits[0]) - self.parts[0].prior()).sum() / 2)
        options = [self._choice(forest, circuits, (posterior for posterior, _ in answers), drift)]
        # A forest that follows the rows' joint distribution has no need of kernels.
        settings = product(zip(_BANDWIDTHS, kernels, strict=True), _KERNEL_WEIGHTS) if exponent < 1 else ()
        for (bandwidth, near), weight in settings:
            posteriors = (_mixed(*both, weight) for both in zip(answers, near, strict=True))
            options.append(
                self._choice(KernelForest(forest, bandwidth, weight), [], posteriors, drift * (1 - weight))
            )
        return options

    def forest(self, trial: _Trial) -> Choice:
        """Choose the exponent, and the kernels if any, together: both supply the features' dependence."""
        pairs = list(zip(self.parts, trial.trees, strict=True))
        neighbours = [Neighbours.of(part, total_gains(own), self.rng) for part, own in pairs]
        kernels = self._kernels(neighbours)
        groups = [self._with_exponent(trial, exponent, kernels) for exponent in _EXPONENTS]
        best = _simplest(groups)
        faithful = [[option for option in group if option.drift <= _MOST_DRIFT] for group in groups]
        best = best if best.drift <= _MOST_DRIFT else _faithful(_simplest(faithful), best)
        if not isinstance(chosen := best.structure, KernelForest):
            return best
        assert chosen.forest and chosen.forest.exponent is not None
        roots = [
            chosen.joined(part, assemble(self.table, own, chosen.forest.exponent), near)
            for (part, own), near in zip(pairs, neighbours, strict=True)
        ]
        return best._replace(circuits=self._circuits(roots))

    def gaussian(self, rival: Choice) -> Choice:
        """One Gaussian for each class if that is clearly better than the rival, and otherwise the rival."""
        data, numbers = self.held.data, np.count_nonzero(self.table.bins.tails)
        if (cells := numbers**2 * self.table.classes) > _MOST_COVARIANCE_CELLS:
            return rival
        settings = _GAUSSIANS[:3] if cells > _CELLS_PER_ROW * len(data.values) else _GAUSSIANS
        samples = (np.sort(self.rng.permutation(fold.fitted)[:_LONG]) for fold in self.held.folds)
        tables = [MixtureTable.of(data.take(rows)) for rows in samples]
        statistics = [GaussianMixture(1, max_iter=2).statistics(table, self.rng) for table in tables]
        options: list[Choice] = []
        for pooling, ridge in settings if numbers else settings[:1]:
            if len(options) == 2 and min(map(_mean_loss, options)) > _WITHIN_REACH * rival.plain.mean():
                return rival
            structure = GaussianMixture(1, pooling, ridge, heavy_tails=True)
            circuits = self._circuits(map(structure.root, tables, statistics))
            plain = self.held.losses(self._answers(circuits)[0])
            options.append(Choice(structure, circuits, plain, plain))
        best = min(options, key=_mean_loss)
        masked = self.held.losses(self._answers(best.circuits, masked=True)[0])
        return _kept(rival, best._replace(losses=best.plain + _MASKED_WEIGHT * masked))


def _mixed(forest: _Answers, kernels: _Answers, weight: float) -> Floats:
    """The posterior of a root that gives the kernels this weight."""
    if weight == 1:
        return kernels[0]
    odds = np.exp(np.clip(kernels[1] - forest[1] + math.log(weight / (1 - weight)), -80, 80))
    return np.asarray((forest[0] + odds * kernels[0]) / (1 + odds))


def choose_classifier(held: HeldOut, rng: np.random.Generator) -> Choice:
    """The forest, forest with kernels, or Gaussian model that does best on the held-out rows.

    All folds share the features' bins, which use no labels.
    """
    report = partial(held.data.progress, "Choosing a structure")
    report(0, _STAGES)
    table = BinnedTable.of(held.data, CLASSIFIER_BINS)
    search = _Search(held, table, [table.take(fold.fitted) for fold in held.folds], rng)
    trial = search.trees()
    report(1, _STAGES)
    choice = search.forest(trial)
    report(2, _STAGES)
    choice = search.gaussian(choice)
    report(3, _STAGES)
    return choice
