"""Expectation maximisation, for any circuit."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.circuit import Circuit
from credalpc.errors import ImpossibleEvidenceError
from credalpc.model.layout import Layout
from credalpc.recipes import check_range, check_whole
from credalpc.train.base import Trainer
from credalpc.train.branches import train_by_class
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import table_marginals
from credalpc.train.passes import Passes

#: With fewer validation rows, stopping on them would be chance; more would tell nothing new.
_FEWEST_HELD, _MOST_HELD = 10, 5000
#: Training stops after this many epochs in a row without a gain on the validation rows.
_PATIENCE = 3


class EM(Trainer):
    """Fit a circuit's weights and leaves by expectation maximisation. Missing cells are marginalised.

    The last step is always one over all rows, and records the rows that each unit saw, for
    `ImpreciseDirichlet`. A weight of zero stays zero, and a unit that no row reaches keeps its parameters.

    Parameters
    ----------
    epochs : int
        The most passes over the rows.
    batch_size : int, optional
        Rows for each step. By default all of them: the likelihood then never falls, and training ends when
        it stops rising.
    step_size : float in (0, 1]
        At first, a batch replaces this share of the running statistics. The share shrinks from epoch to
        epoch, down to the batch's own share of the rows.
    smoothing : float
        Each unit's weights or variance are fitted to its rows and to this many rows' worth of those that it
        had before training. Means are not smoothed.
    validation : float in [0, 1)
        The share of the rows, up to 5,000, that is held out until the last step. An epoch without a
        gain on them halves the step size, three in a row at the least size end training, and the best is kept.
    tolerance : float
        A gain in the mean log-likelihood below this does not count.
    """

    def __init__(
        self,
        epochs: int = 100,
        batch_size: int | None = None,
        step_size: float = 0.7,
        smoothing: float = 0.5,
        validation: float = 0.0,
        tolerance: float = 1e-6,
    ) -> None:
        self.epochs = epochs
        self.batch_size = batch_size
        self.step_size = step_size
        self.smoothing = smoothing
        self.validation = validation
        self.tolerance = tolerance

    def train(self, circuit: Circuit, data: TrainingSet, rng: np.random.Generator) -> Circuit:
        check_whole("epochs", self.epochs)
        check_whole("batch_size", 1 if self.batch_size is None else self.batch_size)
        check_range("step_size", self.step_size, 0, 1, above=True)
        check_range("smoothing", self.smoothing, 0, 1e12)
        check_range("validation", self.validation, 0, 0.99)
        check_range("tolerance", self.tolerance, 0, math.inf)
        trained = Circuit.from_layout(train_by_class(circuit.layout, data, partial(self._train, rng=rng)))
        trained.n_jobs = circuit.n_jobs
        return trained

    def _train(self, layout: Layout, data: TrainingSet, rng: np.random.Generator) -> Layout:
        table, order = np.require(data.values, np.float64, "C"), rng.permutation(len(data.values))
        held = min(int(self.validation * len(table)), _MOST_HELD)
        held *= held >= _FEWEST_HELD
        batch = min(self.batch_size or len(table), len(table) - held)
        passes = Passes(layout, table_marginals(data), self.smoothing, batch, data.threads)
        if held or batch < len(table):
            self._in_batches(passes, table, order[held:], order[:held], batch, data, rng)
            parameters, counts = self._in_full(passes, table, 1, data, monotone=False)
        else:
            parameters, counts = self._in_full(passes, table, self.epochs, data, monotone=True)
        data.progress("Training", self.epochs, self.epochs)
        del passes
        return replace(layout, parameters=parameters, counts=counts).checked()

    def _in_full(
        self, passes: Passes, table: Floats, steps: int, data: TrainingSet, monotone: bool
    ) -> tuple[Floats, Floats]:
        """Steps over all rows. Smoothing or rounding can make one lose likelihood; if monotone, it is undone."""
        parameters, rows = passes.parameters, np.arange(len(table))
        parameters.statistics[:] = 0
        score = _score(passes.accumulate(table, rows), refuse=True)
        for step in range(steps):
            counts, before = parameters.counts(), parameters.snapshot() if monotone else None
            parameters.update(0.0, data.threads)
            if before is None:
                break
            last = step == steps - 1
            previous, score = (
                score,
                _score((passes.log_likelihood if last else passes.accumulate)(table, rows)),
            )
            if score < previous:
                parameters.restore(before)
            if score - previous < self.tolerance:
                break
            data.progress("Training", step, steps)
        return parameters.flat(), counts

    def _in_batches(
        self,
        passes: Passes,
        table: Floats,
        rows: Ints,
        held: Ints,
        batch: int,
        data: TrainingSet,
        rng: np.random.Generator,
    ) -> None:
        """Stepwise EM (Cappé and Moulines 2009): running statistics, on the scale of all rows."""
        parameters, steps = passes.parameters, -(-len(rows) // batch)
        least = 1 / steps
        size, shrink = (
            max(self.step_size, least),
            min(least / self.step_size, 1) ** (1 / max(self.epochs - 1, 1)),
        )
        parameters.assume_rows((1 - size) * len(rows))
        best, kept, stale = -math.inf, None, 0
        if len(held):
            logs = passes.log_likelihood(table, held)
            best, kept, held = _score(logs), parameters.snapshot(), held[logs > -math.inf]
        for epoch in range(self.epochs):
            for own in np.array_split(rng.permutation(rows), steps):
                passes.accumulate(table, own, size * len(rows) / len(own))
                parameters.update(1 - size, data.threads)
            data.progress("Training", epoch, self.epochs)
            size = max(size * shrink, least)
            if len(held):
                score = float(passes.log_likelihood(table, held).mean())
                stale = 0 if score > best + self.tolerance else stale + 1
                if score > best:
                    best, kept = score, parameters.snapshot()
                if stale and size > least:
                    size, stale = max(size / 2, least), 0
                if stale >= _PATIENCE:
                    break
        if kept is not None:
            parameters.restore(kept)


def _score(logs: Floats, refuse: bool = False) -> float:
    """The mean log-likelihood of the rows that are possible."""
    possible = logs[logs > -math.inf]
    if refuse and not len(possible):
        raise ImpossibleEvidenceError(
            "every training row is impossible under the circuit, so EM cannot start"
        )
    return float(possible.mean()) if len(possible) else -math.inf
