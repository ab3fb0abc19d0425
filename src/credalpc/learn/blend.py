"""A weighted mixture of structures, and the search behind a density's ``structure="auto"``."""

from collections.abc import Iterator, Sequence

import numpy as np

from credalpc.arrays import Floats
from credalpc.circuit import Circuit
from credalpc.data.rows import Rows
from credalpc.learn.base import Structure, TrainingSet, check_range
from credalpc.learn.forest import Forest
from credalpc.learn.learnspn import LearnSPN
from credalpc.learn.mixture import GaussianMixture
from credalpc.learn.naive import NaiveBayes
from credalpc.learn.validation import make_folds, normalize
from credalpc.model.nodes import Node, Sum
from credalpc.queries.likelihood import log_likelihood

_FEWEST_ROWS, _MOST_ROWS = 20, 50_000
_COMPONENTS = (1, 3, 8, 20, 50)
#: A pass of EM takes about ``rows * components * (numbers**2 + 30 * columns)`` operations.
_MOST_OPERATIONS = 3e9
_DENSITY_TREES = 30
#: A member stays only if the blend loses this many nats a row without it.
_LEAST_GAIN = 0.01


class Blend(Structure):
    """Learn several structures on the same rows, and mix them.

    Parameters
    ----------
    structures : list of Structure
    weights : list of positive numbers, optional
        Equal by default.
    """

    def __init__(self, structures: Sequence[Structure], weights: Sequence[float] | None = None) -> None:
        self.structures = structures
        self.weights = weights

    def build(self, data: TrainingSet, rng: np.random.Generator) -> Node:
        if not self.structures or not all(isinstance(member, Structure) for member in self.structures):
            raise ValueError(f"Blend needs a list of structures, not {self.structures!r}")
        given = [1.0] * len(self.structures) if self.weights is None else self.weights
        weights = np.array([check_range("a weight", weight, 0, 1e300, above=True) for weight in given])
        if len(weights) != len(self.structures):
            raise ValueError(f"Blend has {len(self.structures)} structures but {len(weights)} weights")
        members = [member.build(data, rng) for member in self.structures]
        return Sum(members, weights / weights.sum(), count=len(data.values))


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
        layout = Circuit(structure.build(fitted, rng), fitted.variables).layout
        return structure, log_likelihood(layout, held, fitted.threads)

    yield trial(LearnSPN())
    yield trial(Forest(_DENSITY_TREES))
    rows, columns = fitted.values.shape
    numbers, best = sum(not variable.categories for variable in fitted.variables), -np.inf
    for components in _COMPONENTS:
        if max(rows, numbers) * components * (numbers**2 + 30 * columns) > _MOST_OPERATIONS:
            return
        structure, logs = trial(GaussianMixture(components, heavy_tails=True))
        if logs.mean() <= best:
            return
        best = logs.mean()
        yield structure, logs


def choose_density(data: TrainingSet, rng: np.random.Generator) -> Structure:
    """The structure, or blend of structures, under which held-out rows are most likely."""
    if len(data.values) < _FEWEST_ROWS:
        return NaiveBayes()
    fold, most = make_folds(np.zeros(len(data.values), dtype=np.int64), rng)[0], len(_COMPONENTS) + 2
    fitted, members, logs = data.take(rng.permutation(fold.fitted)[:_MOST_ROWS]), [], []
    for structure, own in _trials(fitted, Rows.of(data.values[fold.held]), rng):
        members.append(structure)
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
