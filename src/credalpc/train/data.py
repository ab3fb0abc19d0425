"""The rows that structures and trainers are given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from credalpc.arrays import Floats, Ints
from credalpc.data.schema import Schema
from credalpc.data.tables import Table
from credalpc.data.variables import Variable
from credalpc.errors import DataError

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
        The class column, or None for a density. Only a trainer can be given one with missing cells.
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

    @classmethod
    def of(cls, table: Table, schema: Schema, owner: str, threads: int, progress: Progress = silent) -> Self:
        """A table's rows, for a density. Errors name the ``owner``."""
        if not schema.variables:
            raise DataError("there is nothing to learn: every column is empty or an identifier")
        values = schema.encode(table, owner, "missing").matrix()
        return cls(values, schema.variables, None, threads, progress, schema.image)

    def take(self, rows: Ints) -> Self:
        """Some of the rows, for a trial fit that reports no progress."""
        return replace(self, values=self.values[rows], progress=silent)
