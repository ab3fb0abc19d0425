"""What every structure is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.base import BaseEstimator

from credalpc.arrays import Floats
from credalpc.data.variables import Variable
from credalpc.model.nodes import Node


def _silent(task: str, done: int, total: int) -> None:
    """Ignore progress."""


@dataclass(frozen=True)
class TrainingSet:
    """Encoded training rows.

    Attributes
    ----------
    values : (n, d) array
        A column per variable, encoded as `Variable` describes.
    target : int or None
        The class column, which has no missing cells, or None for a density.
    threads : int
        How many threads a learner may use. The result must not depend on it.
    progress : callable
        Called as ``progress(task, done, total)``.
    """

    values: Floats
    variables: tuple[Variable, ...]
    target: int | None = None
    threads: int = 1
    progress: Callable[[str, int, int], None] = _silent


class Structure(BaseEstimator):
    """Parameters of a way to learn a circuit, reachable by scikit-learn's searches."""

    def build(self, data: TrainingSet, rng: np.random.Generator) -> Node:
        """Return the root of a circuit over all of ``data.variables``."""
        raise NotImplementedError
