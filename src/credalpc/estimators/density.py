"""The density estimator."""

import os
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import DensityMixin, clone

from credalpc.arrays import Floats
from credalpc.data.filling import fill, filling
from credalpc.data.grids import Grids
from credalpc.data.rows import Rows, decode, decode_column
from credalpc.data.tables import as_table
from credalpc.data.variables import Variable
from credalpc.engine.threads import thread_count
from credalpc.engine.wide import TOO_FAR
from credalpc.errors import DataError, ImpossibleEvidenceError
from credalpc.estimators import files
from credalpc.estimators.base import CircuitEstimator, generator
from credalpc.estimators.imputation import best_guesses
from credalpc.formats.modelfile import ModelFile
from credalpc.learn.auto import learn_density
from credalpc.partitions import is_dask_frame, partitionwise
from credalpc.queries import sampling
from credalpc.queries.likelihood import log_likelihood
from credalpc.queries.query import NO_QUERY
from credalpc.train.data import Progress, TrainingSet, silent

Method = Literal["mean", "most_probable", "sample"]


class CircuitDensity(DensityMixin, CircuitEstimator):
    """The joint distribution of a table's columns, for scoring, sampling and imputation.

    Parameters
    ----------
    structure : "auto" or Structure
        How the circuit is learned. ``"auto"`` chooses from held-out likelihoods.
    training : "auto", None or trainer
        Further training of the circuit's parameters.
    categorical_features : "auto", "all" or list
        Which numeric columns are categories: those of zeros and ones, all, or those listed by name, position
        or mask. Text, boolean and category columns always are.
    n_jobs : int, optional
        Threads; None is every core that this process is allowed. It never changes an answer.
    random_state : int, RandomState or Generator, optional

    Attributes
    ----------
    circuit_ : Circuit
        Over every column but identifiers and those without a single value.
    structure_ : Structure
    description_ : str
        What was chosen, in one line.
    columns_ : tuple of ColumnInfo
        How each column was read.
    """

    def __init__(
        self,
        structure: Any = "auto",
        training: Any = "auto",
        categorical_features: Any = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.structure = structure
        self.training = training
        self.categorical_features = categorical_features
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, progress: Progress | None = None) -> Self:
        """Learn the circuit. ``y`` is ignored; ``progress(task, done, total)`` is called as work advances."""
        self._start_fit()
        table, rng = as_table(X), generator(self.random_state)
        schema = self._infer_schema(table)
        data = TrainingSet.of(
            table, schema, type(self).__name__, thread_count(self.n_jobs), progress or silent
        )
        self._adopt(learn_density(clone(self.structure, safe=False), data, rng, training=self.training))
        self._grids, self._schema = Grids.of(data.values, schema.variables), schema
        return self

    @partitionwise
    def score_samples(self, X: Any) -> Floats:
        """The log-density of each row's observed cells. A category not seen in training gives ``-inf``."""
        rows = self._fitted_schema().encode(X, type(self).__name__, "outside")
        return log_likelihood(self.circuit_.layout, rows, thread_count(self.n_jobs))

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        mean = self.score_samples(X).mean()
        return float(mean.compute() if is_dask_frame(X) else mean)

    def sample(self, n: int = 1, random_state: Any = None) -> Any:
        """Draw rows: a pandas frame if the training columns had names, and otherwise an array.

        A column that held only whole numbers, counts, whole days or one value keeps to those. Columns that were
        set aside are missing, dates are in UTC and durations in seconds. Without a ``random_state``, the
        estimator's own is used.
        """
        schema = self._fitted_schema()
        if not isinstance(n, Integral) or n < 0:
            raise ValueError(f"n must be a whole number of at least 0, not {n!r}")
        used = [column.set_aside is None for column in schema.columns]
        nothing = Rows.of(np.empty((n, 0)), np.full(len(schema.variables), -1))
        values, steps = np.full((n, len(used)), np.nan), np.zeros(len(used))
        values[:, used] = self._grids.snap(self._draw(nothing, self._generator(random_state)))
        steps[used] = self._grids.step
        variables = [Variable(column.name, column.kind, column.categories) for column in schema.columns]
        if not schema.named:
            return decode(values, variables).reshape(n, *schema.image or [len(used)])
        import pandas as pd

        columns = zip(variables, values.T, steps, strict=True)
        return pd.DataFrame({v.name: _typed(cells, v, step == 1) for v, cells, step in columns})

    def _generator(self, random_state: Any) -> np.random.Generator:
        return generator(self.random_state if random_state is None else random_state)

    def _draw(self, rows: Rows, rng: np.random.Generator) -> Floats:
        return sampling.sample(self.circuit_.layout, rows, NO_QUERY, rng, thread_count(self.n_jobs))

    def impute(self, X: Any, method: Method = "mean", random_state: Any = None) -> Any:
        """A copy of ``X``, of the same type, with its missing cells filled in from the rest of each row.

        Parameters
        ----------
        method : {"mean", "most_probable", "sample"}
            ``"mean"`` makes each cell's expected error least: a number gets its conditional mean, and a
            category its most probable value; a pixel gets its mean level. ``"most_probable"`` completes all of
            a row's cells together, and ``"sample"`` draws them together.
        random_state : optional
            For ``"sample"``; by default the estimator's own. A seed repeats its draws, so give each table of a
            multiple imputation another.

        As in `sample`, whole numbers stay whole. Observed cells never change,
        and columns that were set aside are left as they are.
        """
        if method not in ("mean", "most_probable", "sample"):
            raise ValueError(f"method must be 'mean', 'most_probable' or 'sample', not {method!r}")
        schema, owner = self._fitted_schema(), type(self).__name__
        table = schema.align(X, owner)
        values = schema.encode(table, owner, "marked").matrix()
        missing = np.isnan(values)
        incomplete = np.flatnonzero(missing.any(axis=1))
        values, missing = values[incomplete], missing[incomplete]
        # An unknown category says nothing about the other cells, but it is not ours to replace.
        values[(values < 0) & [variable.kind == "category" for variable in schema.variables]] = np.nan
        logs = log_likelihood(self.circuit_.layout, Rows.of(values), thread_count(self.n_jobs))
        if (impossible := logs == -np.inf).any():
            row = incomplete[impossible.argmax()]
            raise ImpossibleEvidenceError(f"row {row} has probability zero, so it cannot be completed")
        if (far := logs < TOO_FAR).any():
            raise DataError(
                f"row {incomplete[far.argmax()]} is too far from the training rows to be completed. "
                "If it holds a code for a missing cell, such as 999999, replace that by NaN"
            )
        completed = self._grids.snap(self._complete(values, logs, method, random_state))
        position = {name: index for index, name in enumerate(table.names or ())}
        fillings = [
            filling(table, position[variable.name], variable, incomplete[gaps], cells[gaps])
            for variable, cells, gaps in zip(schema.variables, completed.T, missing.T, strict=True)
            if gaps.any()
        ]
        return fill(X, fillings)

    def _complete(self, values: Floats, logs: Floats, method: Method, random_state: Any) -> Floats:
        layout, threads = self.circuit_.layout, thread_count(self.n_jobs)
        if method == "sample":
            return self._draw(Rows.of(values), self._generator(random_state))
        if method == "most_probable":
            return sampling.most_probable(layout, Rows.of(values), threads)[0]
        # A model file keeps only the name of a user's own structure.
        return best_guesses(
            layout, values, logs, threads, levels=bool(getattr(self.structure_, "pixels", None))
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `credalpc.load` reads without running code."""
        header = files.describe_common(self)
        files.write_estimator(path, "density", self, header, {}, {})

    @classmethod
    def from_file(cls, file: ModelFile) -> Self:
        """Rebuild a saved density, checking its header against its circuit."""
        model, schema = files.restore_common(cls, file)
        if schema.variables != model.circuit_.layout.variables:
            raise ValueError("the columns are not those of the circuit")
        model._schema = schema
        return model


def _typed(cells: Floats, variable: Variable, whole: bool) -> Any:
    """A drawn column, in which whole numbers and booleans keep their type."""
    if whole and (abs(cells) < 2**63).all():
        return cells.astype(np.int64)
    kinds = set(map(type, variable.categories))
    column = decode_column(cells, variable)
    return np.array(variable.categories)[cells.astype(np.int64)] if kinds in ({int}, {bool}) else column
