"""Quantities to minimise over a credal circuit, each a task of the engine with its result read back."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from credalpc.arrays import Bools, Floats, Ints
from credalpc.engine.expectations import Conditional, Evaluation, conditional, evaluate
from credalpc.engine.kernel import Kernel
from credalpc.engine.program import Program
from credalpc.engine.structs import Record
from credalpc.engine.wide import BLURRED


class Objective(Protocol):
    """Lower bounds on one or more quantities, as ``(rows, quantities)`` arrays."""

    def task(self, program: Program, rows: int) -> tuple[Kernel, Record]:
        """A task with room for its results."""

    def read(self, task: Record) -> tuple[Floats, Bools]:
        """The bounds, infinite where a quantity is undefined, and which of them are attained."""

    def only(self, row: int, column: int) -> "Objective":
        """One quantity of one row."""

    @property
    def passes(self) -> int:
        """Roughly how many times the task runs the program."""


@dataclass(frozen=True)
class Ends:
    """The lower end of a program without inputs (1), or minus its upper end (-1)."""

    ends: tuple[int, ...] = (1, -1)
    passes: int = 1

    def task(self, program: Program, rows: int) -> tuple[Kernel, Record]:
        return evaluate, _evaluation(program.roots[[int(end < 0) for end in self.ends]], np.empty(0), rows)

    def read(self, task: Record) -> tuple[Floats, Bools]:
        return np.where(task.negative, -1.0, 1.0) * np.exp(task.logs) * self.ends, task.exact

    def only(self, row: int, column: int) -> "Ends":
        return Ends((self.ends[column],))


@dataclass(frozen=True, eq=False)
class Gamble:
    """A number that has the sign of the lower end for these inputs, and rises with it at any scale."""

    inputs: Floats
    passes: int = 1

    def task(self, program: Program, rows: int) -> tuple[Kernel, Record]:
        return evaluate, _evaluation(program.roots, self.inputs, rows)

    def read(self, task: Record) -> tuple[Floats, Bools]:
        sharp = (abs(task.logs) < BLURRED / 2) | np.isinf(task.logs)
        return np.where(task.negative, -1.0, sharp) * np.exp(np.arcsinh(task.logs)), task.exact & sharp

    def only(self, row: int, column: int) -> "Gamble":
        return self


def _evaluation(slots: Ints, inputs: Floats, rows: int) -> Evaluation:
    shape = (rows, len(slots))
    flags = {"negative": np.empty(shape, dtype=bool), "exact": np.empty(shape, dtype=bool)}
    return Evaluation(
        slots=slots, roots=len(slots), values=inputs, queries=1, logs=np.empty(shape), detailed=1, **flags
    )


@dataclass(frozen=True, eq=False)
class Ratios:
    """The lowest ``E[values] / E[evidence]``, where both are settings of the inputs.

    Each row has ``count`` quantities: the rows of ``values`` from its entry in ``selection`` on. ``extents``
    has, for each row of ``values``, numbers below and above its ratio.
    """

    values: Floats
    evidence: Floats
    extents: Floats
    count: int
    selection: Ints | None = None

    @classmethod
    def both_ends(
        cls, values: Floats, evidence: Floats, extents: Floats, selection: Ints | None = None
    ) -> "Ratios":
        """For each row of values, or for a selected one per row of data, its lower and minus its upper end."""
        paired = np.stack([values, -values], axis=1).reshape(-1, values.shape[1])
        extents = np.stack([extents, -extents[:, ::-1]], axis=1).reshape(-1, 2)
        if selection is None:
            return cls(paired, evidence, extents, len(paired))
        return cls(paired, evidence, extents, 2, 2 * np.asarray(selection, dtype=np.int64))

    @property
    def passes(self) -> int:
        return 2 * self.count

    def floors(self) -> Floats:
        """The bounds that hold whatever the circuit."""
        first = 0 if self.selection is None else self.selection[:, np.newaxis]
        return np.asarray(self.extents[first + np.arange(self.count), 0])

    def task(self, program: Program, rows: int) -> tuple[Kernel, Record]:
        low, high = self.extents.T
        # Without a finite extent, the size of the ratio itself has to do.
        spread = np.where((low < 0) & (high > 0) & np.isfinite(high - low), np.maximum(high, -low), 0.0)
        task = Conditional(values=self.values, evidence=self.evidence, spread=spread, queries=self.count)
        task.lower, task.exact = np.empty((rows, self.count)), np.empty((rows, self.count), dtype=bool)
        if self.selection is not None:
            task.selecting, task.selection = 1, self.selection
        return conditional, task

    def read(self, task: Record) -> tuple[Floats, Bools]:
        lower = np.maximum(task.lower, self.floors(), out=task.lower)
        lower[np.isnan(lower)] = math.inf
        return lower, task.exact

    def only(self, row: int, column: int) -> "Ratios":
        index = column + (0 if self.selection is None else self.selection[row])
        return Ratios(self.values[index : index + 1], self.evidence, self.extents[index : index + 1], 1)
