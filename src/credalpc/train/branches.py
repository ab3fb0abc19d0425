"""Training a class-discriminative circuit one class at a time, so that no row visits the other classes."""

from collections.abc import Callable

import numpy as np

from credalpc.arrays import Bools
from credalpc.model.freeze import freeze
from credalpc.model.layout import LEAF, Layout
from credalpc.model.leaves.base import Leaf
from credalpc.model.leaves.categorical import Indicator
from credalpc.model.nodes import Node, Product, Sum, in_order
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import Subset, table_marginals


def _branches(root: Node, target: str) -> tuple[Sum, list[tuple[int, Node]]] | None:
    """The sum over classes, and each child's class and circuit, if that is all and no node is shared."""
    factors = root.children if isinstance(root, Product) else [root]
    inner = [node for node in factors if not isinstance(node, Leaf)]
    if len(inner) != 1 or not isinstance(classes := inner[0], Sum):
        return None
    branches = []
    for child in classes.children:
        if not (isinstance(child, Product) and len(child.children) == 2 and child.width == 1):
            return None
        label, circuit = child.children
        if not (isinstance(label, Indicator) and label.variables[0].name == target):
            return None
        branches.append((int(label.parameters.argmax()), circuit))
    separate = sum(len(in_order(child)) for child in classes.children) == len(in_order(classes)) - 1
    return (classes, branches) if separate and len(dict(branches)) == len(branches) else None


def train_by_class(
    layout: Layout, data: TrainingSet, train: Callable[[Layout, TrainingSet], Layout]
) -> Layout | None:
    """Apply ``train`` to each class's circuit and rows, or return None if the classes share anything."""
    if data.target is None or layout.objects or layout.kind_list[-1] >= LEAF:
        return None
    root, labels = layout.nodes()[-1], data.values[:, data.target]
    found = _branches(root, layout.variables[data.target].name)
    if found is None or np.isnan(labels).any():
        return None
    (classes, branches), whole = found, table_marginals(data)

    def fit(node: Node, rows: Bools, done: int) -> None:
        nodes = in_order(node)
        names = {variable.name for leaf in nodes if isinstance(leaf, Leaf) for variable in leaf.variables}
        columns = np.sort([layout.index[name] for name in names])
        own, parts = whole.select(columns), len(branches) + 1

        def progress(task: str, step: int, steps: int) -> None:
            data.progress(task, done * steps + step, parts * steps)

        subset = Subset(
            data.values[np.ix_(rows, columns)], own.variables, None, data.threads, progress, whole=own
        )
        trained = train(freeze(node, own.variables), subset) if rows.any() else None
        for block, old in enumerate(nodes):
            old.count = 0.0 if trained is None else trained.counts[trained.units(block)]
            old.parameters = old.parameters if trained is None else trained.own_parameters(block)

    for done, (code, circuit) in enumerate(branches):
        fit(circuit, labels == code, done)
    if beside := [leaf for leaf in root.children if root is not classes and leaf is not classes]:
        fit(Product(beside), labels == labels, len(branches))
    data.progress("Training", 1, 1)
    counts = np.array([np.count_nonzero(labels == code) for code, _ in branches])
    # One row's worth of the old weights keeps possible a class that these rows lack.
    classes.parameters, classes.count = (
        (counts + classes.parameters) / (counts.sum() + 1),
        float(counts.sum()),
    )
    return freeze(root, layout.variables)
