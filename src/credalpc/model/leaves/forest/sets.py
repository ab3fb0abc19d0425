"""A forest's local sets, as its kernels read them and as Python searches them."""

from typing import Any

import numpy as np

from credalpc.arrays import Floats
from credalpc.model.leaves.forest import record
from credalpc.model.leaves.forest.nodes import Weighted
from credalpc.model.leaves.nested import InnerSets
from credalpc.model.sets import ImpreciseDirichlet, TotalVariation


def around(forest: Weighted, sets: InnerSets | None) -> Weighted:
    """The weights that the sets lie around. The forest's own are a member of them."""
    arrays: Weighted = forest if sets is None else sets.around.arrays  # type: ignore[attr-defined]
    return arrays


def split_kind(sets: InnerSets | None) -> int:
    if sets is None:
        return record.WHOLE
    return record.COUNTED if type(sets.local_set) is ImpreciseDirichlet else record.LISTED


def minimizers(sets: InnerSets | None, weights: Floats, values: Floats) -> Floats:
    """For each line, the member of the set around its weights that gives its values the least mean."""
    if sets is None or split_kind(sets) == record.COUNTED or weights.shape[1] == 1 or not len(weights):
        return np.asarray(np.eye(weights.shape[1])[values.argmin(axis=1)])
    return sets.minimizers(weights, values)


def _ends(sets: InnerSets, weights: Floats) -> Floats:
    """For sums of two terms, the members with the most of the first and of the second, (sums, 2, 2)."""
    return np.stack(
        [minimizers(sets, weights, np.tile(own, (len(weights), 1))) for own in 1 - np.eye(2)], axis=1
    )


def set_fields(forest: Weighted, sets: InnerSets | None) -> dict[str, Any]:
    """The fields of a `record.Forest` that describe the sets."""
    partition, kind, classes = forest.partition, split_kind(sets), forest.classes.shape[1]
    # The spare row lets a kernel read as many columns as any kind has.
    links = np.zeros((len(partition.nodes) + 1, 2 + kind))
    integers, roots = links.view(np.int32), partition.starts[:-1]
    integers[:-1, 0], integers[:-1, 1], links[:-1, 1] = (
        partition.parents,
        partition.survey.depths,
        forest.weight,
    )
    integers[roots, 0], links[roots, 1] = roots, -1.0
    fields = {"split_sets": kind, "links": links, "link_size": 2 + kind, "parents": partition.parents}
    if kind == record.COUNTED:
        links[:-1, 2] = forest.count[integers[:-1, 0]]
    if sets is None or kind == record.COUNTED:
        return fields
    children = partition.children(partition.splits)
    ends = _ends(sets, around(forest, sets).weight[children])
    links[children, 2], links[children, 3] = ends.min(axis=1), ends.max(axis=1)
    if classes == 1:
        return fields
    if classes == 2:
        return fields | {"cell_sets": record.PAIRED, "ends": _ends(sets, around(forest, sets).classes)}
    if type(sets.local_set) is TotalVariation:
        return fields | {"cell_sets": record.MOVED, "delta": sets.local_set.delta}
    return fields | {"cell_sets": record.FOREIGN}
