"""What every trainer offers."""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from credalpc.arrays import Floats
from credalpc.circuit import Circuit
from credalpc.engine.threads import thread_count
from credalpc.errors import DataError
from credalpc.model.layout import Layout
from credalpc.queries.asking import rows_of
from credalpc.queries.query import position
from credalpc.recipes import Recipe
from credalpc.train.data import TrainingSet


@runtime_checkable
class Learner(Protocol):
    """A structure, as far as a trainer needs one."""

    def read(self, X: Any) -> TrainingSet: ...

    def learn(self, data: TrainingSet, rng: np.random.Generator, trainer: Any) -> Circuit: ...


def encoded(layout: Layout, X: Any) -> Floats:
    """A table as training rows over a circuit's variables."""
    values = rows_of(layout, X).matrix()
    for column, variable in enumerate(layout.variables):
        if variable.categories and (outside := values[:, column] < 0).any():
            raise DataError(f"row {outside.argmax()} has a category that {variable.name!r} lacks")
    return values


class Trainer(Recipe):
    """Parameters of a way to fit a circuit's weights and leaves, reachable by scikit-learn's searches."""

    def train(self, circuit: Circuit, data: TrainingSet, rng: np.random.Generator) -> Circuit:
        """Return a circuit of the same structure, fitted to rows over the same variables in the same order."""
        raise NotImplementedError

    def fit(
        self, circuit: Circuit | Learner, X: Any, target: str | None = None, random_state: Any = None
    ) -> Circuit:
        """Return a circuit with its parameters fitted to a table, in which cells may be missing.

        Parameters
        ----------
        circuit : Circuit or structure
            A circuit is left as it is. A structure, such as ``QuadTree()``, is first laid out over the table.
        target : str, optional
            A circuit's class column, for a trainer that treats it apart.
        """
        if isinstance(circuit, Learner):
            if target is not None:
                raise ValueError("a structure is fitted as a density here; for classes use CredalClassifier")
            return circuit.learn(circuit.read(X), np.random.default_rng(random_state), self)
        if not isinstance(circuit, Circuit):
            raise ValueError(f"only a precise Circuit or a structure can be trained, not {circuit!r}")
        layout = circuit.layout
        values = encoded(layout, X)
        if not len(values):
            raise DataError("there are no rows to train on")
        column_of_target = None if target is None else position(layout, target)
        data = TrainingSet(values, layout.variables, column_of_target, thread_count(circuit.n_jobs))
        return self.train(circuit, data, np.random.default_rng(random_state))
