"""A weighted mixture of structures, and the search behind a density's ``structure="auto"``."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from credalpc.arrays import Floats
from credalpc.data.rows import Rows
from credalpc.learn.base import Structure
from credalpc.learn.forest import Forest
from credalpc.learn.learnspn import LearnSPN
from credalpc.learn.mixture import GaussianMixture
from credalpc.learn.naive import NaiveBayes
from credalpc.learn.regions.hclt import HCLT
from credalpc.learn.regions.ratspn import RatSPN
from credalpc.learn.validation import folds_of, normalize
from credalpc.model.nodes import Node, Sum
from credalpc.queries.likelihood import log_likelihood
from credalpc.recipes import check_range, check_whole
from credalpc.train.data import TrainingSet

_FEWEST_ROWS, _MOST_ROWS = 20, 50_000
_COMPONENTS = (1, 3, 8, 20, 50)
#: A pass of EM takes about ``rows * components * (numbers**2 + 30 * columns)`` operations.
_MOST_OPERATIONS = 3e9
_DENSITY_TREES = 30
#: Deep circuits are tried on tables of this size. Copies of one are trained on this many cells in all.
_DEEP_ROWS, _DEEP_COLUMNS = 1000, range(10, 5000)
_MOST_COPIES, _COPY_CELLS = 8, 24_000_000
#: A member stays only if the blend loses this many nats a row without it.
_LEAST_GAIN = 0.01


class Blend(Structure):
    """Learn several structures on the same rows, and mix them.

    Parameters
    ----------
    structures : list of Structure
    weights : list of positive numbers, optional
        Equal by default.
    copies : int
        How often each structure is learned, with fresh randomness. The copies share its weight.

    Notes
    -----
    A member that needs training, such as `HCLT`, is trained on its own before it is mixed.
    """

    def __init__(
        self, structures: Sequence[Structure], weights: Sequence[float] | None = None, copies: int = 1
    ) -> None:
        self.structures = structures
        self.weights = weights
        self.copies = copies

    @property
    def pixels(self) -> Literal["auto", "levels", "numbers"] | None:
        members = self.structures if isinstance(self.structures, Sequence) else ()
        return next(filter(None, (getattr(member, "pixels", None) for member in members)), None)

    def build(self, data: TrainingSet, rng: np.random.Generator) -> Node:
        if not self.structures or not all(isinstance(member, Structure) for member in self.structures):
            raise ValueError(f"Blend needs a list of structures, not {self.structures!r}")
        given = [1.0] * len(self.structures) if self.weights is None else self.weights
        weights = np.array([check_range("a weight", weight, 0, 1e300, above=True) for weight in given])
        if len(weights) != len(self.structures):
            raise ValueError(f"Blend has {len(self.structures)} structures but {len(weights)} weights")
        copies = check_whole("copies", self.copies)
        members = [
            member.learn(data, rng, member.default_training()).root()
            for member in self.structures
            for _ in range(copies)
        ]
        return Sum(members, weights.repeat(copies) / (copies * weights.sum()), count=len(data.values))


def _blended(logs: Floats) -> tuple[Floats, float]:
    """The best weights for members with these log-likelihoods, (members, n), and the mean that they reach."""
    shares, totals = normalize(logs)
    weights = np.full(len(logs), 1 / len(logs))
    for _ in range(50):
        weights *= shares @ (1 / (weights @ shares)) / shares.shape[1]
    return weights, float(np.mean(np.log(weights @ shares) + totals))


def _trials(fitted: TrainingSet, held: Rows, rng: np.random.Generator) -> Iterator[tuple[Structure, Floats]]:
    """Each candidate, with the log-likelihoods of the held-out rows."""

    def trial(structure: Structure) -> tuple[Structure, Floats]:
        layout = structure.learn(fitted, rng, structure.default_training()).layout
        return structure, log_likelihood(layout, held, fitted.threads)

    yield trial(LearnSPN())
    yield trial(Forest(_DENSITY_TREES))
    rows, columns = fitted.values.shape
    if rows >= _DEEP_ROWS and columns in _DEEP_COLUMNS:
        yield trial(HCLT(16 if rows < 2 * _DEEP_ROWS else 32))
        yield trial(RatSPN(depth=4, repetitions=4))
    numbers, best = sum(not variable.categories for variable in fitted.variables), -np.inf
    for components in _COMPONENTS:
        if max(rows, numbers) * components * (numbers**2 + 30 * columns) > _MOST_OPERATIONS:
            return
        structure, logs = trial(GaussianMixture(components, heavy_tails=True))
        if logs.mean() <= best:
            return
        best = logs.mean()
        yield structure, logs


def _repeated(structure: Structure, data: TrainingSet) -> Structure:
    """As many copies of a hidden tree as the table's size affords. Their mixture beats any one of them."""
    copies = min(_MOST_COPIES, _COPY_CELLS // data.values.size)
    return Blend([structure], copies=copies) if isinstance(structure, HCLT) and copies > 1 else structure


def choose_density(data: TrainingSet, rng: np.random.Generator) -> Structure:
    """The structure, or blend of structures, under which held-out rows are most likely."""
    if len(data.values) < _FEWEST_ROWS:
        return NaiveBayes()
    fold, most = folds_of(data, rng)[0], len(_COMPONENTS) + 4
    fitted, members, logs = data.take(rng.permutation(fold.fitted)[:_MOST_ROWS]), [], []
    # A constant column's density is arbitrary, and differs between learners, so it must not count.
    varies = np.fmax.reduce(data.values) > np.fmin.reduce(data.values)
    for structure, own in _trials(fitted, Rows.of(np.where(varies, data.values[fold.held], np.nan)), rng):
        members.append(_repeated(structure, data))
        logs.append(own)
        data.progress("Choosing a structure", len(members) - 1, most)
    data.progress("Choosing a structure", most, most)
    while len(members) > 1:
        without = [_blended(np.delete(logs, index, axis=0))[1] for index in range(len(members))]
        weights, score = _blended(np.array(logs))
        if score - max(without) > _LEAST_GAIN:
            return Blend(members, np.maximum(weights.round(3), 1e-3).tolist())
        weakest = int(np.argmax(without))
        del members[weakest], logs[weakest]
    return members[0]
