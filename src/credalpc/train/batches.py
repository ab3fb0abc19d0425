"""The rows that a step of EM reads, wherever they are kept."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.train.copies import hold_out
from credalpc.train.data import TrainingSet
from credalpc.train.parameters import Parameters
from credalpc.train.passes import Passes


class Step(NamedTuple):
    """One of the equal batches into which an epoch deals the rows that are not held out."""

    epoch: int
    number: int
    steps: int


Batch = Literal["all", "held"] | Step


class Score(NamedTuple):
    """The total log-likelihood of the rows that are possible, and their number."""

    total: float
    possible: int

    @property
    def mean(self) -> float:
        return self.total / self.possible if self.possible else -math.inf


class Split:
    """Holds out about ``held`` rows, each with its copies, and deals the rest. A batch is always the same rows."""

    def __init__(self, data: TrainingSet, held: int, seed: int) -> None:
        self.held, rest = hold_out(data, held, seed)
        self.fitted = np.sort(rest)
        self._count, self._seed, self._dealt = len(data.values), seed, (-1, self.fitted)

    def rows(self, batch: Batch) -> Ints:
        if not isinstance(batch, Step):
            return self.held if batch == "held" else np.arange(self._count)
        epoch, order = self._dealt
        if epoch != batch.epoch:
            order = np.random.default_rng([self._seed, batch.epoch]).permutation(self.fitted)
            self._dealt = batch.epoch, order
        # The seed keeps small partitions of a table from all filling the first batches.
        return order[(batch.number + self._seed) % batch.steps :: batch.steps].copy()


class Source(Protocol):
    """Rows, of which ``fitted`` are dealt into batches and ``held`` held out, and the parameters fitted to them."""

    @property
    def parameters(self) -> Parameters: ...

    @property
    def fitted(self) -> int: ...

    @property
    def held(self) -> int: ...

    def run(self, batch: Batch, weight: float) -> Score:
        """Score a batch under the parameters, and add its statistics to theirs, times the weight."""


@dataclass(frozen=True)
class InMemory:
    """The `Source` of a C-ordered table in this process."""

    passes: Passes
    table: Floats
    split: Split

    @property
    def parameters(self) -> Parameters:
        return self.passes.parameters

    @property
    def fitted(self) -> int:
        return len(self.split.fitted)

    @property
    def held(self) -> int:
        return len(self.split.held)

    def run(self, batch: Batch, weight: float) -> Score:
        logs = self.passes.run(self.table, self.split.rows(batch), weight)
        possible = logs[logs > -math.inf]
        return Score(float(possible.sum()), len(possible))
