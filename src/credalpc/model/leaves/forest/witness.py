"""The member of a credal forest that attains one row's lower end."""

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.structs import address_of
from credalpc.model.leaves.forest import forks as forking
from credalpc.model.leaves.forest.evidence import Evidence
from credalpc.model.leaves.forest.forks import HALF, SLOT_MASK
from credalpc.model.leaves.forest.nodes import CHILD, Weighted
from credalpc.model.leaves.forest.record import COUNTED, Forest, shares
from credalpc.model.leaves.forest.sets import around, minimizers, set_fields
from credalpc.model.leaves.nested import InnerSets, Question


def member(
    forest: Weighted, question: Question, inputs: Floats, sets: InnerSets | None, odds: tuple[float, float]
) -> tuple[Floats, Ints, Floats]:
    """The weight of each branch; then the cells that the row can reach, and their probabilities.

    The forks' kernels give the value of every slot, from which each sum's choice follows.
    """
    partition, centres, evidence = forest.partition, around(forest, sets), Evidence(forest, question)
    trees, channels = inputs.shape
    record = Forest(**forest.fields, **set_fields(forest, sets), most=len(partition.nodes) + 2)
    work = np.zeros(forking.work_size(record.most, record.features, channels))
    forks = forking.Forks(
        work=work, codes=partition.codes(question.rows)[0], stride=1, tables=evidence.address
    )
    forks.channels, forks.roots, (forks.free, forks.held) = channels, trees, odds
    words = work.view(np.int64)
    words[forking.QUEUE * record.most :][:trees] = (partition.starts[:-1] << HALF) + np.arange(trees)
    words[forking.TREES * record.most :][:trees] = np.arange(trees)
    forking.unfold.call(record.address, forks.address)

    def at(address: int, count: int) -> Floats:
        return work[(address - address_of(work)) // 8 :][:count]

    def entries(index: int, count: int) -> tuple[Ints, Ints]:
        own = words[index * record.most :][:count]
        return own >> HALF, own & SLOT_MASK

    def chosen(nodes: Ints, weights: Floats, centre: Floats, values: Floats) -> Floats:
        counts = forest.count[nodes, np.newaxis] if record.split_sets == COUNTED else 1.0
        kept, free = shares.py_func(odds[0], odds[1] * counts, float(odds[0] == 0))  # type: ignore[attr-defined]
        return np.asarray(kept * weights + free * minimizers(sets, centre, values))

    count, slots = trees + forks.open_count, trees + 2 * forks.open_count
    cells, places = entries(forking.CELL_NODES, count)
    factors = at(forks.factors, channels * count).reshape(channels, count).T
    gambles = factors * inputs[np.searchsorted(partition.starts, cells, "right") - 1] @ evidence.labels[0]
    rows = partition.nodes[cells, CHILD]
    classes = chosen(cells, forest.classes[rows], centres.classes[rows], gambles)
    values = work[forking.VALUES * record.most :: 2][:slots]
    values[places] = (classes * gambles).sum(axis=1)
    forking.fold.call(record.address, forks.address)

    (taken, places), lefts = (
        entries(forking.BRANCHES, forks.branch_count),
        entries(forking.OPENS, forks.open_count)[0],
    )
    splits = partition.parents[np.append(taken, lefts)].astype(np.int64)
    children, scales = partition.children(splits), work[forking.SCALES * record.most :][: 2 * slots]
    scaled = values * np.where(values < 0, scales[1::2], scales[::2])
    # The signs are those that `fold` goes by: a root's value may be 0 only because a branch got no weight.
    signs = np.where(values[places, np.newaxis] < 0, -1.0, 1.0)
    alone = np.where(children[: len(taken)] == taken[:, np.newaxis], signs, 0.0)
    weight = forest.weight.copy()
    sides = np.vstack([alone, scaled[trees:].reshape(-1, 2)])
    weight[children] = chosen(splits, weight[children], centres.weight[children], sides)
    return weight, cells, classes
