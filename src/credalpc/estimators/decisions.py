"""The table of decisions: a class for each row, or a deferral and its reason."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Bools
from credalpc.wrappers import unwrap

if TYPE_CHECKING:
    import pandas as pd


def decide(model: Any, X: Any, **options: Any) -> "pd.DataFrame":
    """Call `CredalClassifier.decide` inside a fitted pipeline or search, however they are nested.

    ``options`` go to that method. The table keeps the index of a pandas ``X``.
    """
    classifier, transformed = unwrap(model, X, "decide")
    table = classifier.decide(transformed, **options)
    if hasattr(X, "iloc") and len(X) == len(table):
        table.index = X.index
    return table


def label_sets(sets: Bools, labels: NDArray[np.object_]) -> NDArray[np.object_]:
    """Each row's classes as a tuple. Rows with the same set share one."""
    packed = np.packbits(sets, axis=1)
    keys = (
        packed[:, 0]
        if packed.shape[1] == 1
        else np.ascontiguousarray(packed).view(f"V{packed.shape[1]}")[:, 0]
    )
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    return np.fromiter((tuple(labels[sets[row]]) for row in first), dtype=object, count=len(first))[which]


def verdicts(sets: Bools, novel: Bools, labels: NDArray[np.object_]) -> dict[str, NDArray[np.object_]]:
    """The columns ``decision`` and ``reason``. A row that is both novel and ambiguous is called novel."""
    reason = np.where(novel, 2, sets.sum(axis=1) != 1)
    return {
        "decision": np.where(reason == 0, labels[sets.argmax(axis=1)], np.array(None)),
        "reason": np.array([None, "ambiguous", "novel"], dtype=object)[reason],
    }


def as_frame(columns: dict[str, NDArray[Any]], X: Any) -> "pd.DataFrame":
    """The columns as a frame, with the index of a pandas ``X``."""
    import pandas as pd

    # Stated types keep None as None, and spare pandas from copying every label into a text column.
    series = {name: pd.Series(cells, dtype=cells.dtype, copy=False) for name, cells in columns.items()}
    frame = pd.DataFrame(series, copy=False)
    if hasattr(X, "iloc"):
        frame.index = X.index
    return frame
