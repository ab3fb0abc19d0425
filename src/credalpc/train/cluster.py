"""The E-step over the partitions of a Dask frame. Importing this module imports Dask.

Rows stay on the workers. A step sends each of them the parameters, and brings back one sum of statistics. No
task keeps any state, so Dask can run again whatever a lost worker held.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from dask import compute, delayed, persist

from credalpc.arrays import Floats
from credalpc.errors import DataError
from credalpc.model.layout import Layout
from credalpc.partitions import sent_once
from credalpc.train.base import encoded
from credalpc.train.batches import Batch, InMemory, Score, Split
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import Marginals
from credalpc.train.parameters import Snapshot
from credalpc.train.passes import Passes

#: The columns' scales are measured on about this many cells, evenly spaced through their sorted values.
_MEASURED_CELLS = 4_000_000
_ADDED_AT_ONCE = 8

Result = tuple[Score, Any]


class Partitions:
    """The `Source` of a Dask frame. ``held_of`` says how many of so many rows are held out."""

    def __init__(
        self,
        layout: Layout,
        frame: Any,
        smoothing: float,
        held_of: Callable[[int], int],
        rng: np.random.Generator,
    ) -> None:
        shared, self._smoothing = sent_once(layout), smoothing
        self._layout, *tables = persist(
            shared, *(delayed(encoded)(shared, part) for part in frame.to_delayed())
        )
        sizes = np.array(compute(*map(delayed(len), tables)))
        if not (total := int(sizes.sum())):
            raise DataError("there are no rows to train on")
        stride = 1 + total * len(layout.variables) // _MEASURED_CELLS
        whole = delayed(_measured)(self._layout, [delayed(_quantiles)(table, stride) for table in tables])
        shares = np.diff(held_of(total) * sizes.cumsum() // total, prepend=0).tolist()
        splits = [
            delayed(_split)(self._layout, table, share, int(rng.integers(2**62)))
            for table, share in zip(tables, shares, strict=True)
        ]
        self._whole, *splits = persist(whole, *splits)
        self._parts = list(zip(tables, splits, strict=True))
        self.fitted, self.held = np.sum(compute(*map(delayed(_sizes), splits)), axis=0).tolist()
        self.parameters = Passes(layout, self._whole.compute(), smoothing, 1).parameters

    def run(self, batch: Batch, weight: float) -> Score:
        model = self._layout, self._whole, self._smoothing, sent_once(self.parameters.snapshot())
        task = delayed(_run)
        results = [task(*model, *part, sent_once(batch), weight) for part in self._parts]
        while len(results) > 1:
            starts = range(0, len(results), _ADDED_AT_ONCE)
            results = [delayed(_added)(results[start : start + _ADDED_AT_ONCE]) for start in starts]
        score: Score
        score, statistics = results[0].compute()
        self.parameters.statistics += statistics
        return score


def _quantiles(table: Floats, stride: int) -> Floats:
    """Cells that stand for each column. Missing ones sort last, so a column that has any value keeps one."""
    return np.sort(table, axis=0)[::stride].copy()


def _measured(layout: Layout, quantiles: list[Floats]) -> Marginals:
    return Marginals.of(np.concatenate(quantiles), layout.variables)


def _split(layout: Layout, table: Floats, held: int, seed: int) -> Split:
    return Split(TrainingSet(table, layout.variables), held, seed)


def _sizes(split: Split) -> tuple[int, int]:
    return len(split.fitted), len(split.held)


def _run(
    layout: Layout,
    whole: Marginals,
    smoothing: float,
    snapshot: Snapshot,
    table: Floats,
    split: Split,
    batch: Batch,
    weight: float,
) -> Result:
    passes = Passes(layout, whole, smoothing, max(len(split.rows(batch)), 1))
    passes.parameters.restore(snapshot)
    return InMemory(passes, table, split).run(batch, weight), passes.parameters.statistics if weight else 0.0


def _added(results: list[Result]) -> Result:
    scores, statistics = zip(*results, strict=True)
    total, possible = map(sum, zip(*scores, strict=True))
    return Score(total, possible), sum(statistics)
