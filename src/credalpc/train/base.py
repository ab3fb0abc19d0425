"""What every trainer offers."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from credalpc.circuit import Circuit
from credalpc.engine.threads import thread_count
from credalpc.errors import DataError
from credalpc.learn.base import TrainingSet
from credalpc.queries.asking import rows_of
from credalpc.queries.query import position


class Trainer(BaseEstimator):
    """Parameters of a way to fit a circuit's weights and leaves, reachable by scikit-learn's searches."""

    def train(self, circuit: Circuit, data: TrainingSet, rng: np.random.Generator) -> Circuit:
        """Return a circuit of the same structure, fitted to rows over the same variables in the same order."""
        raise NotImplementedError

    def fit(self, circuit: Circuit, X: Any, target: str | None = None, random_state: Any = None) -> Circuit:
        """Return a copy of any circuit with its parameters fitted to a table, in which cells may be missing.

        ``target`` names the class column, for a trainer that treats it apart.
        """
        if not isinstance(circuit, Circuit):
            raise ValueError(f"only a precise Circuit can be trained, not {circuit!r}")
        layout = circuit.layout
        values = rows_of(layout, X).matrix()
        if not len(values):
            raise DataError("there are no rows to train on")
        for column, variable in enumerate(layout.variables):
            if variable.categories and (outside := values[:, column] < 0).any():
                raise DataError(f"row {outside.argmax()} has a category that {variable.name!r} lacks")
        column_of_target = None if target is None else position(layout, target)
        data = TrainingSet(values, layout.variables, column_of_target, thread_count(circuit.n_jobs))
        return self.train(circuit, data, np.random.default_rng(random_state))
