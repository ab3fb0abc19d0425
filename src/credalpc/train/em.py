"""Expectation maximisation, for any circuit."""

import math
from typing import Any

import numpy as np

from credalpc.arrays import Floats
from credalpc.circuit import Circuit
from credalpc.errors import ImpossibleEvidenceError
from credalpc.model.layout import Layout
from credalpc.partitions import is_dask_frame
from credalpc.queries.query import position
from credalpc.recipes import check_range, check_whole
from credalpc.train.base import Learner, Trainer
from credalpc.train.batches import InMemory, Source, Split, Step
from credalpc.train.branches import train_by_class
from credalpc.train.copies import held_count
from credalpc.train.data import Progress, TrainingSet, silent
from credalpc.train.marginals import table_marginals
from credalpc.train.passes import Passes

#: More validation rows would tell nothing new.
_MOST_HELD = 5000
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
        The share of the rows, up to 5,000, that is held out until the last step, each with its copies.
        An epoch without a gain on them halves the step size, three in a row at the least size end training,
        and the best is kept.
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

    def fit(
        self, circuit: Circuit | Learner, X: Any, target: str | None = None, random_state: Any = None
    ) -> Circuit:
        """As `Trainer.fit`. A circuit is fitted to a Dask frame on the workers that hold its partitions."""
        if not (is_dask_frame(X) and isinstance(circuit, Circuit)):
            return super().fit(circuit, X, target, random_state)
        from credalpc.train.cluster import Partitions

        self._check()
        if target is not None:
            position(circuit.layout, target)
        rows = Partitions(circuit.layout, X, self.smoothing, self._held, np.random.default_rng(random_state))
        return _circuit(self._fitted(rows, silent), circuit.n_jobs)

    def train(self, circuit: Circuit, data: TrainingSet, rng: np.random.Generator) -> Circuit:
        self._check()
        n_jobs = circuit.n_jobs
        if layout := train_by_class(
            circuit.layout, data, lambda part, own: self._fitted(self._rows(part, own, rng), own.progress)
        ):
            return _circuit(layout, n_jobs)
        rows = self._rows(circuit.layout, data, rng)
        # Unless the caller keeps them, the parameters in float64 are freed before the passes fill their buffers.
        del circuit
        return _circuit(self._fitted(rows, data.progress), n_jobs)

    def _check(self) -> None:
        check_whole("epochs", self.epochs)
        check_whole("batch_size", 1 if self.batch_size is None else self.batch_size)
        check_range("step_size", self.step_size, 0, 1, above=True)
        check_range("smoothing", self.smoothing, 0, 1e12)
        check_range("validation", self.validation, 0, 0.99)
        check_range("tolerance", self.tolerance, 0, math.inf)

    def _held(self, rows: int) -> int:
        return min(held_count(self.validation, rows), _MOST_HELD)

    def _steps(self, rows: int) -> int:
        return -(-rows // int(self.batch_size or rows))

    def _rows(self, layout: Layout, data: TrainingSet, rng: np.random.Generator) -> InMemory:
        split = Split(data, self._held(len(data.values)), int(rng.integers(2**62)))
        batch = -(-len(split.fitted) // self._steps(len(split.fitted)))
        passes = Passes(layout, table_marginals(data), self.smoothing, batch, data.threads)
        return InMemory(passes, np.require(data.values, np.float64, "C"), split)

    def _fitted(self, rows: Source, progress: Progress) -> Layout:
        batched = bool(rows.held) or self._steps(rows.fitted) > 1
        if batched:
            self._in_batches(rows, progress)
        rows.parameters.statistics[:] = 0
        score = rows.run("all", 1.0)
        if not score.possible:
            raise ImpossibleEvidenceError(
                "every training row is impossible under the circuit, so EM cannot start"
            )
        if batched:
            counts = rows.parameters.counts()
            rows.parameters.update(0.0)
        else:
            counts = self._in_full(rows, score.mean, progress)
        progress("Training", self.epochs, self.epochs)
        return rows.parameters.finish(counts)

    def _in_full(self, rows: Source, score: float, progress: Progress) -> Floats:
        """Steps over all rows, whose statistics are in place. Returns the rows that each unit saw."""
        parameters = rows.parameters
        for step in range(self.epochs):
            counts, before = parameters.counts(), parameters.snapshot()
            parameters.update(0.0)
            previous, score = score, rows.run("all", float(step < self.epochs - 1)).mean
            # Smoothing or rounding can make a step lose likelihood.
            if score < previous:
                parameters.restore(before)
            del before
            if score - previous < self.tolerance:
                break
            progress("Training", step, self.epochs)
        return counts

    def _in_batches(self, rows: Source, progress: Progress) -> None:
        """Stepwise EM (Cappé and Moulines 2009): running statistics, on the scale of all rows."""
        parameters, steps = rows.parameters, self._steps(rows.fitted)
        least = 1 / steps
        size = max(self.step_size, least)
        shrink = min(least / self.step_size, 1) ** (1 / max(self.epochs - 1, 1))
        parameters.assume_rows((1 - size) * rows.fitted)
        first, stale = rows.run("held", 0.0), 0
        best, kept = first.mean, parameters.snapshot() if rows.held else None
        for epoch in range(self.epochs):
            for step in range(steps):
                rows.run(Step(epoch, step, steps), size * steps)
                parameters.update(1 - size)
            progress("Training", epoch, self.epochs)
            size = max(size * shrink, least)
            if rows.held:
                held = rows.run("held", 0.0)
                score = held.mean if held.possible >= first.possible else -math.inf
                stale = 0 if score > best + self.tolerance else stale + 1
                if score > best:
                    del kept
                    best, kept = score, parameters.snapshot()
                if stale and size > least:
                    size, stale = max(size / 2, least), 0
                if stale >= _PATIENCE:
                    break
        if kept is not None:
            parameters.restore(kept)


def _circuit(layout: Layout, n_jobs: int | None) -> Circuit:
    circuit = Circuit.from_layout(layout)
    circuit.n_jobs = n_jobs
    return circuit
