"""The table of decisions: a class for each row, or a deferral and its reason."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Bools, Floats, Ints
from credalpc.data.cells import plain
from credalpc.data.tables import Coded, Column
from credalpc.partitions import partitionwise
from credalpc.wrappers import unwrap

if TYPE_CHECKING:
    import pandas as pd

#: Some rows of the table: which they are, and their columns.
Part = tuple[slice, dict[str, Column]]

_FEW_CLASSES = 16


@partitionwise
def decide(model: Any, X: Any, **options: Any) -> "pd.DataFrame":
    """Call `CredalClassifier.decide` inside a fitted pipeline or search, however they are nested.

    ``options`` go to that method. The table keeps the index of a pandas ``X``.
    """
    classifier, transformed = unwrap(model, X, "decide")
    table = classifier.decide(transformed, **options)
    if hasattr(X, "iloc") and len(X) == len(table):
        table.index = X.index
    return table


class Findings(NamedTuple):
    """What a classifier found for some rows. The probability and its bounds are those of the ``best`` class."""

    best: Ints
    probability: Floats
    lower: Floats
    upper: Floats
    sets: Bools
    robustness: Floats
    exact: Bools
    novel: Bools


def columns(found: Findings, classes: NDArray[Any]) -> dict[str, Column]:
    """The table's columns. A row that is both novel and ambiguous is called novel."""
    labels = [plain(label) for label in classes]
    sets = _coded_sets(found.sets, labels)
    ambiguous = np.array([len(members) != 1 for members in sets.levels], dtype=bool)[sets.codes]
    reason = np.maximum(ambiguous, 2 * found.novel) - 1
    return {
        "prediction": classes[found.best] if classes.dtype.kind in "biuf" else Coded(found.best, labels),
        "probability": found.probability,
        "lower": found.lower,
        "upper": found.upper,
        "set": sets,
        "robustness": found.robustness,
        "exact": found.exact,
        # A set always holds the best class.
        "decision": Coded(np.where(reason < 0, found.best, -1), labels),
        "reason": Coded(reason, ["ambiguous", "novel"]),
    }


def _coded_sets(sets: Bools, labels: list[Any]) -> Coded:
    """Each row's classes as a tuple."""
    if len(labels) <= _FEW_CLASSES:
        # A set's bits are then a small number, which can be counted where others must be sorted.
        keys = sets @ (1 << np.arange(len(labels)))
        seen = np.bincount(keys, minlength=1) > 0
        codes = (np.cumsum(seen) - 1)[keys]
        distinct = (np.flatnonzero(seen)[:, None] >> np.arange(len(labels)) & 1).astype(bool)
    else:
        packed = np.ascontiguousarray(np.packbits(sets, axis=1))
        _, first, codes = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], True, True)
        distinct = sets[first]
    return Coded(codes, [tuple(labels[at] for at in np.flatnonzero(row)) for row in distinct])


def as_frame(parts: Iterable[Part], rows: int, X: Any) -> "pd.DataFrame":
    """Consecutive parts of the table as one frame, with the index of a pandas ``X``."""
    import pandas as pd

    whole: dict[str, NDArray[Any]] = {}
    for part, some in parts:
        for name, cells in some.items():
            if isinstance(cells, Coded):
                cells = np.fromiter([*cells.levels, None], dtype=object)[cells.codes]
            if name not in whole:
                whole[name] = np.empty(rows, dtype=cells.dtype)
            whole[name][part] = cells
    # Stated types keep None as None, and spare pandas from copying every label into a text column.
    series = {name: pd.Series(cells, dtype=cells.dtype, copy=False) for name, cells in whole.items()}
    table = pd.DataFrame(series, copy=False)
    if hasattr(X, "iloc"):
        table.index = X.index
    return table
