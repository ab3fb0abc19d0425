"""Class labels of any type, and their positions among the classes."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints
from credalpc.data import cells
from credalpc.data.rows import listed
from credalpc.data.schema import sort_key
from credalpc.data.tables import Coded, as_array, factorize
from credalpc.errors import DataError

MAX_CLASSES = 4_096


def label_array(y: Any) -> NDArray[Any]:
    """Labels as a one-dimensional array."""
    labels = as_array(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    if labels.ndim != 1:
        raise DataError(f"y should be a 1d array with a label for each row, not of shape {labels.shape}")
    return labels


def _coded(labels: NDArray[Any]) -> Coded:
    coded = factorize(labels, "y")
    unlabelled = np.flatnonzero(coded.codes < 0)
    if len(unlabelled):
        raise DataError(
            f"y is missing (NaN) in {len(unlabelled):,} row(s), first in row {unlabelled[0]}: drop those rows"
        )
    return coded


def find_classes(y: Any) -> tuple[NDArray[Any], Ints]:
    """The sorted classes, in the labels' own dtype, and each label's position among them."""
    labels = label_array(y)
    codes, levels = _coded(labels)
    values = [cells.plain(level) for level in levels]
    for value in values:
        if isinstance(value, float) and not value.is_integer():
            raise DataError(
                f"Unknown label type: continuous. y holds {value}; give classes as whole numbers or text"
            )
    if len(values) > MAX_CLASSES:
        raise DataError(f"y has {len(values):,} classes; the limit is {MAX_CLASSES:,}")
    order = sorted(range(len(values)), key=lambda index: sort_key(values[index]))
    classes = np.fromiter((values[index] for index in order), dtype=object)
    # scikit-learn's metrics take numbers only from a numeric array.
    numeric = labels.dtype == object and all(isinstance(value, int | float) for value in values)
    return np.array(classes.tolist()) if numeric else classes.astype(labels.dtype), np.argsort(order)[codes]


def _positions(classes: Sequence[Any] | NDArray[Any]) -> dict[Any, int]:
    return {cells.category_key(label): position for position, label in enumerate(classes)}


def label_codes(y: Any, classes: Sequence[Any] | NDArray[Any]) -> Ints:
    """Each label's position in ``classes``, or -1 if it is not there."""
    codes, levels = _coded(label_array(y))
    positions = _positions(classes)
    return np.array([positions.get(cells.category_key(v), -1) for v in levels], dtype=np.int64)[codes]


def cost_matrix(costs: Any, classes: Sequence[Any] | NDArray[Any]) -> Floats:
    """``{(true, decided): cost}`` as a matrix [true, decided], in which other errors cost 1."""
    if not isinstance(costs, Mapping):
        raise ValueError(f"costs must be a dict {{(true, decided): cost}}, not {costs!r}")
    positions, matrix = _positions(classes), 1 - np.eye(len(classes))
    for pair, cost in costs.items():
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise ValueError(f"each key of costs must be a pair (true, decided), not {pair!r}")
        for label in pair:
            if cells.category_key(label) not in positions:
                known = listed([cells.plain(label) for label in classes])
                raise DataError(f"costs names the class {label!r}, but the classes are {known}")
        if not isinstance(cost, Real) or not 0 <= float(cost) < np.inf:
            raise ValueError(f"the cost of {pair!r} must be a finite number of at least 0, not {cost!r}")
        true, decided = (positions[cells.category_key(label)] for label in pair)
        matrix[true, decided] = cost
    return matrix
