"""Held-out rows, and the loss by which classifiers are compared on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.circuit import Circuit
from credalpc.data.rows import Rows
from credalpc.queries.classes import ClassQueries
from credalpc.train.copies import distinct, originals
from credalpc.train.data import TrainingSet

_FOLDS = 5
#: No more folds are used once this many rows are held out, and no fold is larger than the second figure.
_ENOUGH_ROWS, _LARGEST_FOLD = 2_500, 5_000
#: A second copy of the held-out rows loses cells, each row at one of these rates in turn.
_KNOCKED_OUT = (*[0.3] * 7, 0.75)


class Fold(NamedTuple):
    fitted: Ints
    held: Ints


def make_folds(labels: Ints, rng: np.random.Generator) -> list[Fold]:
    """Stratified folds, of bounded size. The only row of a class is never held out."""
    order = rng.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    order = order[np.bincount(labels)[labels[order]] > 1]
    step, folds = max(_FOLDS, -(-len(order) // _LARGEST_FOLD)), list[Fold]()
    while len(folds) < min(step, len(order)) and sum(len(fold.held) for fold in folds) < _ENOUGH_ROWS:
        held = np.sort(order[len(folds) :: step])
        folds.append(Fold(np.delete(np.arange(len(labels)), held), held))
    return folds


def folds_of(data: TrainingSet, rng: np.random.Generator) -> list[Fold]:
    """`make_folds` by class, such that no fold is fitted to a copy of a row that it holds out."""
    sources = originals(data)
    rows = distinct(sources)
    labels = np.zeros_like(rows) if data.target is None else data.values[rows, data.target].astype(np.int64)
    held = [rows[fold.held] for fold in make_folds(labels, rng)]
    return [Fold(np.flatnonzero(~np.isin(sources, own)), own) for own in held]


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The held-out rows of all folds. Arrays over them have a row per class and a column per held-out row.

    Attributes
    ----------
    versions : two lists of arrays
        Each fold's rows as they are, and with cells knocked out.
    stakes : (C, 1) array
        How much an error on each class costs, relative to the mean row's.
    """

    data: TrainingSet
    folds: list[Fold]
    versions: tuple[list[Floats], list[Floats]]
    truth: Ints
    stakes: Floats

    @classmethod
    def of(cls, data: TrainingSet, folds: list[Fold], costs: Floats | None, rng: np.random.Generator) -> Self:
        assert data.target is not None
        whole = [data.values[fold.held] for fold in folds]
        masked = [
            np.where(rng.random(rows.shape) < np.resize(_KNOCKED_OUT, (len(rows), 1)), np.nan, rows)
            for rows in whole
        ]
        truth = np.concatenate([rows[:, data.target] for rows in whole]).astype(np.int64)
        stakes = np.ones(len(data.variables[data.target].categories))
        if costs is not None:
            regrets = (costs - costs.min(axis=1, keepdims=True)).sum(axis=1)
            stakes = np.maximum(regrets, 1e-3 * regrets.max() or 1.0)
        return cls(data, folds, (whole, masked), truth, (stakes / stakes[truth].mean())[:, np.newaxis])

    def log_joints(self, circuits: Sequence[Circuit], masked: bool = False) -> Floats:
        """What each fold's circuit gives its own rows with each class."""
        assert self.data.target is not None
        parts = [
            ClassQueries(circuit.layout, self.data.target, threads=self.data.threads).log_joint(Rows.of(rows))
            for circuit, rows in zip(circuits, self.versions[masked], strict=True)
        ]
        return np.ascontiguousarray(np.vstack(parts).T)

    def blind_posterior(self, circuit: Circuit) -> Floats:
        """A circuit's class probabilities for a row with no cells."""
        assert self.data.target is not None
        nothing = Rows.of(np.full((1, len(self.data.variables)), np.nan))
        return np.asarray(ClassQueries(circuit.layout, self.data.target).posterior(nothing)[0])

    def losses(self, posterior: Floats) -> Floats:
        """Each row's Brier score under a posterior, or under its square or fourth power if that is better.

        Unlike the error rate it is steady on few rows. Sharpening first keeps a forest, whose probabilities
        are timid, from losing to a bolder model that errs more. Under costs, rows and probabilities are
        weighted by what is at stake, which for two classes moves the decision to a half.
        """
        rows, losses = np.arange(len(self.truth)), []
        weights, shares = self.stakes[self.truth, 0], posterior * self.stakes
        for _ in range(3):
            shares = shares / shares.sum(axis=0)
            hit, shares = shares[self.truth, rows], shares * shares
            losses.append(weights * (shares.sum(axis=0) - 2 * hit + 1))
        return np.asarray(min(losses, key=np.sum))


def beats(challenger: Floats, incumbent: Floats, errors: float = 1.0) -> bool:
    """Whether one model's losses are lower than another's, on the same rows, by so many standard errors."""
    gains = incumbent - challenger
    return bool(gains.mean() > errors * gains.std() / np.sqrt(len(gains)) + 1e-9)


def normalize(log_joints: Floats) -> tuple[Floats, Floats]:
    """The posterior, (C, n), and the log-density of each row."""
    log_joints = np.maximum(log_joints, -1e300)
    top = log_joints.max(axis=0)
    # The floor keeps the eighth powers that `HeldOut.losses` takes from being subnormal, which is slow.
    shares = np.exp(np.maximum(log_joints - top, -80))
    totals = shares.sum(axis=0)
    return shares / totals, top + np.log(totals)
