"""What every structure offers."""

from typing import Any, Literal

import numpy as np

from credalpc.circuit import Circuit
from credalpc.data.pixels import pixel_schema
from credalpc.data.schema import infer_schema
from credalpc.data.tables import as_table
from credalpc.engine.threads import thread_count
from credalpc.model.nodes import Node
from credalpc.recipes import Recipe
from credalpc.train.data import TrainingSet


class Structure(Recipe):
    """Parameters of a way to learn a circuit, reachable by scikit-learn's searches."""

    def circuit(self, X: Any, random_state: Any = None) -> Circuit:
        """Return a circuit over the columns of a table, or the pixels of images, before any training."""
        return self.learn(self.read(X), np.random.default_rng(random_state), None)

    def read(self, X: Any) -> TrainingSet:
        """Return a table as training rows for a density."""
        table = as_table(X)
        schema = pixel_schema(table, self.pixels) if self.pixels else infer_schema(table)
        return TrainingSet.of(table, schema, type(self).__name__, thread_count(None))

    def learn(self, data: TrainingSet, rng: np.random.Generator, trainer: Any) -> Circuit:
        """Return the circuit that `build` gives, trained by ``trainer`` unless that is None."""
        data = self.prepare(data)
        if trainer is None:
            return Circuit(self.build(data, rng), data.variables)
        # The untrained circuit has no name here, so that the trainer can free it once it has its own copy.
        trained: Circuit = trainer.train(Circuit(self.build(data, rng), data.variables), data, rng)
        return trained

    def for_each_class(self) -> "Structure | None":
        """Return what `PerClass` of this structure should learn instead, if `build` cannot serve it."""
        return None

    def build(self, data: TrainingSet, rng: np.random.Generator) -> Node:
        """Return the root of a circuit over all of ``data.variables``."""
        raise NotImplementedError

    @property
    def pixels(self) -> Literal["auto", "levels", "numbers"] | None:
        """For a structure over images, how their pixels are read. Every column is then kept."""
        return None

    def prepare(self, data: TrainingSet) -> TrainingSet:
        """Return the rows as this structure, and whatever trains it, should see them."""
        return data

    def default_training(self) -> Any:
        """Return the trainer that ``training="auto"`` stands for, or None if `build` is enough."""
        return None
