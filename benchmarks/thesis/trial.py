"""One split of one table, and the thesis's three models on it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import credalpc as cp
from benchmarks import tables

MODELS = ("Tree", "CD-Tree", "CD-DAG")

# Section 5.1.2 of the thesis. Its node counts show that texture has depth 1.
_DAG = {"depth": 2, "repetitions": 1, "units": 2, "leaf_units": 1, "layer": "tucker"}
_DAG_CHANGES = {"gesture": {"units": 3, "leaf_units": 2}, "texture": {"depth": 1, "units": 1}}
_LEARNING_RATES = {"robot": 0.1}


def cross_entropy(epochs, batch_size=100, learning_rate=0.01):
    """Adam on the class alone, over all rows and epochs. A schedule that restarts at each step is constant."""
    return cp.Adam(
        epochs, batch_size, learning_rate, discriminative=1, validation=0, patience=None, restart=1
    )


@dataclass
class Trial:
    """A stratified 70/30 split. Rows are read, and models fitted, when an experiment first asks for them."""

    folder: Path
    table: str
    seed: int

    @cached_property
    def raw(self):
        """Training features and labels, then test features and labels, as they stand in the file."""
        X, y = tables.load(self.folder, self.table)
        train, test = tables.split(y, self.seed)
        return X.iloc[train], y[train], X.iloc[test], y[test]

    @cached_property
    def scaled(self):
        """The same, with every column in standard deviations of the training rows."""
        X, y, X_test, y_test = self.raw
        return (X - X.mean()) / X.std(), y, (X_test - X.mean()) / X.std(), y_test

    @cached_property
    def models(self):
        """The three classifiers at the thesis's settings, by name."""
        return self.fit_models(*self.scaled[:2], min_rows=200, batch_size=100)

    def fit_models(self, X, y, min_rows, batch_size):
        """The thesis's three structures, with these two of its settings open to change."""
        tree = cp.LearnSPN(min_rows=min_rows, split="rdc", threshold=0.3)
        dag = cp.PerClass(cp.RatSPN(**_DAG | _DAG_CHANGES.get(self.table, {})))
        adam = cross_entropy(60, batch_size, _LEARNING_RATES.get(self.table, 0.01))
        return {
            "Tree": self.fit(X, y, structure=tree),
            "CD-Tree": self.fit(X, y, structure=cp.PerClass(tree)),
            "CD-DAG": self.fit(X, y, structure=dag, training=adam),
        }

    def fit(self, X, y, **settings):
        """A classifier on one thread, without the epsilon and the novelty that no experiment reads."""
        fixed = {"epsilon": 0.0, "novelty_threshold": None, "n_jobs": 1, "random_state": self.seed}
        return cp.CredalClassifier(**fixed, **settings).fit(X, y)

    def generator(self):
        """A new stream that depends on this trial alone, so that no experiment's draws depend on another's."""
        return np.random.default_rng([self.seed, *self.table.encode()])
