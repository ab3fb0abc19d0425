"""From a fitted scikit-learn forest to a circuit with the same posterior."""

from typing import Any

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.circuit import Circuit
from credalpc.data.rows import encode
from credalpc.data.variables import Variable
from credalpc.errors import DataError
from credalpc.learn.binning import join_bins, number_bins, observed
from credalpc.model.leaves.forest.trees import Splits, Trees
from credalpc.model.nodes import Sum


def convert_forest(forest: Any, X: Any, target_name: object, exponent: float) -> Circuit:
    """See `Forest.from_sklearn`."""
    from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
    from sklearn.utils.validation import check_is_fitted

    if not isinstance(forest, (RandomForestClassifier, ExtraTreesClassifier)):
        raise DataError(f"only a random forest or extra trees classifier can be converted, not {forest!r}")
    check_is_fitted(forest)
    if forest.n_outputs_ != 1:
        raise DataError(f"the forest predicts {forest.n_outputs_} targets; only one can be converted")
    names = getattr(forest, "feature_names_in_", [f"x{j}" for j in range(forest.n_features_in_)])
    features = tuple(Variable(str(name)) for name in names)
    name = target_name if isinstance(target_name, str) else "class"
    while name in list(names):
        name += "_"
    target = Variable(name, "category", tuple(forest.classes_.tolist()))
    values = encode(X, features).matrix()

    trees = [_reachable(estimator.tree_) for estimator in forest.estimators_]
    roots = np.cumsum([0, *(len(tree[0]) for tree in trees[:-1])])
    feature, cut, child, count, classes = (np.concatenate(part) for part in zip(*trees, strict=True))
    child += np.repeat(roots, np.diff(roots, append=len(feature)))
    cells = feature < 0
    child[cells] = np.arange(cells.sum())
    threshold, parts = np.zeros(len(feature), dtype=np.int64), []
    for j in range(len(features)):
        cuts, places = np.unique(cut[feature == j], return_inverse=True)
        # The lower tail is bin 0.
        threshold[feature == j] = places + 1
        parts.append(number_bins(observed(values[:, j]), cuts))
    shares = classes[cells] / classes[cells].sum(axis=1, keepdims=True)
    splits = Splits(roots, feature, threshold, child, count)
    block = Trees(join_bins(features, parts), target, splits, shares, exponent=exponent)
    return Circuit(Sum([block], count=len(values)), [*features, target])


def _cuts(thresholds: Floats) -> Floats:
    """The largest numbers that are at most the thresholds once cast to float32, as scikit-learn casts rows."""
    with np.errstate(over="ignore", invalid="ignore"):
        below = thresholds.astype(np.float32)
        below = np.where(below > thresholds, np.nextafter(below, np.float32(-np.inf)), below)
        middle = (below.astype(np.float64) + np.nextafter(below, np.float32(np.inf))) / 2
        return np.where(middle.astype(np.float32) <= below, middle, np.nextafter(middle, -np.inf))


def _reachable(tree: Any) -> tuple[Ints, Floats, Ints, Floats, Floats]:
    """The feature, cut, left child, rows and class weights of the nodes that complete rows can reach.

    A split on whether a cell is missing sends every number one way, and gives way to that child.
    """
    left, right, feature = tree.children_left.tolist(), tree.children_right.tolist(), tree.feature.tolist()
    cuts = _cuts(tree.threshold)
    cut = cuts.tolist()
    whole = (-np.inf, np.inf)
    order, child, boxes = [0], list[int](), [dict[int, tuple[float, float]]()]
    while len(child) < len(order):
        node, box = order[len(child)], boxes[len(child)]
        low, high = box.get(feature[node], whole)
        if left[node] < 0:
            child.append(0)
        elif not low < cut[node] < high:
            order[len(child)] = left[node] if cut[node] >= high else right[node]
        else:
            child.append(len(order))
            order += [left[node], right[node]]
            boxes += [{**box, feature[node]: (low, cut[node])}, {**box, feature[node]: (cut[node], high)}]
    kept = np.where(tree.children_left[order] < 0, -1, tree.feature[order])
    return kept, cuts[order], np.array(child), tree.weighted_n_node_samples[order], tree.value[order, 0]
