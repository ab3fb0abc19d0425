"""The rows that structures and trainers are given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable

#: Called as ``progress(task, done, total)``.
Progress = Callable[[str, int, int], None]


def silent(task: str, done: int, total: int) -> None:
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
    image : tuple, optional
        The shape of each row, if the rows came as an array of images.
    """

    values: Floats
    variables: tuple[Variable, ...]
    target: int | None = None
    threads: int = 1
    progress: Progress = silent
    image: tuple[int, ...] | None = None

    def take(self, rows: Ints) -> Self:
        """Some of the rows, for a trial fit that reports no progress."""
        return replace(self, values=self.values[rows], progress=silent)
