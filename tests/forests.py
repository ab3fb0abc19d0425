"""Small random forests, as a block and written out in plain nodes."""

import numpy as np

import credalpc as cp
from credalpc.data.variables import Variable
from credalpc.model.leaves.binned import Bins
from credalpc.model.leaves.forest.trees import Splits, Trees

FEATURES = (
    Variable("x"),
    Variable("colour", "category", (0, 1, 2, 3)),
    Variable("z"),
    Variable("flag", "category", (0, 1)),
)
SIZES = (6, 4, 5, 2)


def random_bins(rng):
    masses = [rng.dirichlet(np.full(size, 3.0)) for size in SIZES]
    edges = [
        np.zeros(size) if variable.categories else np.append(np.linspace(-1.5, 1.5, size - 1), 0.0)
        for variable, size in zip(FEATURES, SIZES, strict=True)
    ]
    offsets = np.cumsum([0, *SIZES])
    return Bins(FEATURES, offsets, np.concatenate(masses), np.concatenate(edges), np.array([0.7, 0, 1.3, 0]))


def random_trees(seed, classes=3, trees=3, depth=3, exponent=0.5):
    """Trees of mixed depth, the last a single cell, with pure and mixed cells that share rows."""
    rng = np.random.default_rng(seed)
    roots, nodes = [], []
    for tree in range(trees):
        roots.append(len(nodes))
        pending = [(depth * (tree < max(trees - 1, 1)), [(0, size - 1) for size in SIZES])]
        for left, box in pending:
            options = [j for j, (first, last) in enumerate(box) if first < last]
            if not left or not options or (left < depth and rng.random() < 0.2):
                nodes.append((-1, 0, rng.integers(classes + 4)))
                continue
            j = rng.choice(options)
            cut = rng.integers(*box[j])
            nodes.append((j, cut, roots[-1] + len(pending)))
            for side in ((box[j][0], cut), (cut + 1, box[j][1])):
                pending.append((left - 1, [*box[:j], side, *box[j + 1 :]]))
    splits = Splits(roots, *np.array(nodes).T, rng.integers(0, 30, len(nodes)))
    positions = [rng.permutation(4) for _ in range(trees)]
    if not classes:
        return Trees(random_bins(rng), None, splits, None, positions, exponent=exponent)
    rows = np.vstack([np.eye(classes), rng.dirichlet(np.ones(classes), 4)])
    target = Variable("y", "category", tuple(range(classes)))
    return Trees(random_bins(rng), target, splits, rows, positions, exponent=exponent)


def both(block, around=lambda units, weights: cp.Sum(units, weights, count=40)):
    """The circuit around the block, and the same around its expansion."""
    weights = np.arange(1.0, block.width + 1) / (block.width * (block.width + 1) / 2)
    first = cp.Circuit(around([block], weights))
    return first, cp.Circuit(around(block.expand(), weights), first.layout.variables)


def random_rows(seed, count=40, classes=3, missing=0.3):
    """Rows that reach into the tails; the first has no cell at all, and the next few have every one."""
    rng = np.random.default_rng(seed)
    columns = [rng.normal(0, 1.5, count), rng.integers(4, size=count), rng.normal(0, 1.5, count)]
    columns += [rng.integers(2, size=count), *[rng.integers(max(classes, 1), size=count)] * (classes > 0)]
    rows = np.column_stack(columns)
    rows[6:][rng.random(rows[6:].shape) < missing] = np.nan
    rows[0] = np.nan
    return rows
