"""What every structure is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator

from credalpc.arrays import Floats, Ints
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

    def take(self, rows: Ints) -> Self:
        """Some of the rows, for a trial fit that reports no progress."""
        return replace(self, values=self.values[rows], progress=_silent)


class Structure(BaseEstimator):
    """Parameters of a way to learn a circuit, reachable by scikit-learn's searches."""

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


def check_whole(name: str, value: object, least: int = 1) -> int:
    """Return a structure's parameter, or refuse it unless it is a whole number that is large enough."""
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def check_range(name: str, value: object, low: float, high: float, above: bool = False) -> float:
    """Return a structure's parameter, or refuse it unless it is in a range; with ``above``, past its start."""
    if not isinstance(value, Real) or not low <= float(value) <= high or (above and value == low):
        raise ValueError(
            f"{name} must be a number in {'(' if above else '['}{low:g}, {high:g}], not {value!r}"
        )
    return float(value)
