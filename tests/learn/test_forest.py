"""Growing forests, and converting scikit-learn's."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import ExtraTreesClassifier, GradientBoostingClassifier, RandomForestClassifier

import credalpc as cp
from credalpc.data.variables import Variable
from credalpc.learn.binning import MISSING, BinnedTable, equal_cuts
from credalpc.learn.forest import smallest_split
from credalpc.learn.growing import Grower
from credalpc.train.data import TrainingSet

LETTERS = Variable("letter", "category", tuple("abcdef"))
LABEL = Variable("y", "category", (0, 1, 2))


def training_set(rows=300, missing=0.0, seed=0):
    """The class adds up a threshold on a number and a subset of the letters; the third column is noise."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=rows), rng.integers(6, size=rows), rng.exponential(size=rows)])
    y = (X[:, 0] > 0.3).astype(int) + np.isin(X[:, 1], [0, 3, 4])
    X[rng.random(X.shape) < missing] = np.nan
    return TrainingSet(np.column_stack([X, y]), (Variable("x"), LETTERS, Variable("noise"), LABEL), 3)


def build(structure, data, seed=0):
    return cp.Circuit(structure.build(data, np.random.default_rng(seed)), data.variables)


def posterior(circuit, values):
    letters = np.array([*"abcdef", None])[np.nan_to_num(values[:, 1], nan=6).astype(int)]
    return circuit.predict_proba({"x": values[:, 0], "letter": letters, "noise": values[:, 2]}, "y")


@pytest.mark.parametrize(("rows", "thresholds", "min_rows"), [(300, 1, 2), (300, 8, 20), (5000, 8, 2)])
def test_counts_are_those_of_the_rows_that_reach_each_node(rows, thresholds, min_rows):
    table = BinnedTable.of(training_set(rows), 64)
    tree = Grower(table).grow(2, thresholds, min_rows, 1.0, np.random.default_rng(0))
    reaching = {0: np.arange(rows)}
    for node, feature in enumerate(tree.feature):
        own = reaching[node]
        assert len(own) and (np.bincount(table.labels[own], minlength=3) == tree.counts[node]).all()
        splittable = (
            len(own) >= min_rows and np.ptp(table.labels[own]) and np.ptp(table.ranks[:, own], axis=1).any()
        )
        assert (feature >= 0) == bool(splittable)
        if feature >= 0:
            left = tree.positions[table.bins.span(feature)][table.ranks[feature, own]] <= tree.threshold[node]
            reaching[tree.child[node]], reaching[tree.child[node] + 1] = own[left], own[~left]
    assert tree.gains[2] < tree.gains[:2].min()


def test_a_sampled_node_still_finds_its_few_odd_rows():
    values = np.zeros((20_000, 2))
    values[7, 0], values[:10_000, 1] = 1, 1
    table = BinnedTable.of(TrainingSet(values, (Variable("x"), LABEL), 1), 64)
    assert len(Grower(table).grow(1, 1, 2, 1.0, np.random.default_rng(0)).feature) == 3


def test_a_common_value_leaves_cuts_for_the_others():
    cuts = equal_cuts(np.concatenate([np.zeros(100_000), np.arange(1.0, 1001)]), 64)
    assert 31 <= len(cuts) < 64 and np.diff(cuts).max() < 40


def test_missing_cells_have_their_own_rank():
    data = training_set(missing=0.2)
    assert ((BinnedTable.of(data, 64).ranks == MISSING) == np.isnan(data.values[:, :3]).T).all()


@pytest.mark.parametrize("missing", [0, 0.25])
@pytest.mark.parametrize(
    "structure",
    [cp.Forest(30), cp.Forest(30, 0, 1.0, 5, 0.5), cp.Forest(30, 1, 2), cp.KernelForest(cp.Forest(30))],
    ids=repr,
)
def test_forests_learn_thresholds_and_subsets(structure, missing):
    test = training_set(seed=1).values
    predicted = posterior(build(structure, training_set(600, missing)), test).argmax(axis=1)
    assert np.mean(predicted == test[:, 3]) > 0.92


@pytest.mark.parametrize("target", [None, 2])
def test_mass_sums_to_one_over_all_states(target):
    variables = (LETTERS, Variable("bit", "category", (0, 1)), LABEL)
    data = TrainingSet(
        np.random.default_rng(0).integers([6, 2, 3], size=(80, 3)).astype(float), variables, target
    )
    states = list(itertools.product(*(variable.categories for variable in variables)))
    structures = [cp.Forest(5, min_rows=4, exponent=0.5)]
    structures += [cp.KernelForest(cp.Forest(5), 0.5, weight) for weight in (1e-3, 0.3, 1) if target]
    for structure in structures:
        assert np.exp(build(structure, data).log_likelihood(states)).sum() == pytest.approx(1)


def test_a_small_kernel_weight_is_the_weight_of_the_mixture():
    data, rows = training_set(), [[0.1, "a", 1.0, 1], [None, "d", 0.2, 2]]
    forest, kernels, mixed = (
        np.exp(build(structure, data).log_likelihood(rows))
        for structure in (cp.Forest(9), *(cp.KernelForest(cp.Forest(9), 0.1, w) for w in (1, 1e-3)))
    )
    blank = np.exp(build(cp.KernelForest(cp.Forest(9), 1e6, 1), data).log_likelihood(rows))
    inner = 1e-3 / 0.999 * 0.95
    np.testing.assert_allclose(mixed, 0.95 * forest + inner * kernels + (0.05 - inner) * blank, rtol=1e-5)


def test_a_density_forest_finds_dependence():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 1)) + 0.2 * rng.normal(size=(3000, 2))
    data = TrainingSet(X[:2000], (Variable("a"), Variable("b")))
    joint, apart = (build(cp.Forest(20, exponent=b), data).log_likelihood(X[2000:]).mean() for b in (None, 0))
    # The mutual information is 1.29 nats.
    assert 1.0 < joint - apart < 1.4


def test_long_tables_get_larger_cells():
    table = BinnedTable.of(training_set(), 64)
    assert smallest_split(table, 100) == 2
    assert 10 < smallest_split(table.take(np.zeros(1_000_000, dtype=np.int64)), 100) < 50


@pytest.mark.parametrize(
    ("structure", "name"),
    [
        (cp.Forest(n_trees=0), "n_trees"),
        (cp.Forest(extra_share=2), "extra_share"),
        (cp.Forest(max_features=1.5), "max_features"),
        (cp.Forest(max_features="sqrt"), "max_features"),
        (cp.Forest(min_rows=2.5), "min_rows"),
        (cp.Forest(exponent=np.nan), "exponent"),
        (cp.KernelForest(bandwidth=0), "bandwidth"),
        (cp.KernelForest(weight=0), "weight"),
        (cp.KernelForest(cp.NaiveBayes()), "needs a Forest"),
    ],
)
def test_bad_parameters_are_named(structure, name):
    with pytest.raises(ValueError, match=name):
        build(structure, training_set())


@pytest.mark.parametrize("kind", [RandomForestClassifier, ExtraTreesClassifier])
@pytest.mark.parametrize("missing", [0, 0.2])
def test_a_converted_forest_has_the_same_posterior(kind, missing):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3)) * [1, 1e-3, 1] + [0, 0, 1e4]
    X[rng.random(X.shape) < missing] = np.nan
    # A missing cell tells the class, so that trees split on missingness itself.
    y = np.where(np.isnan(X[:, 1]), "gap", np.where(X[:, 0] + rng.normal(size=200) > 0, "up", "down"))
    forest = kind(5, min_samples_leaf=2, class_weight="balanced", random_state=0).fit(X, y)
    rows = [np.nan_to_num(X)]
    for tree in (estimator.tree_ for estimator in forest.estimators_):
        for node in np.flatnonzero((tree.feature >= 0) & np.isfinite(tree.threshold)):
            # Within a float32 step of the threshold, the cast decides the side.
            near = np.nan_to_num(X[rng.integers(200, size=9)])
            step = float(np.spacing(np.float32(tree.threshold[node])))
            near[:, tree.feature[node]] = tree.threshold[node] + step * np.arange(-4, 5) / 4
            rows.append(near)
    rows, circuit = np.vstack(rows), cp.Forest.from_sklearn(forest, X)
    np.testing.assert_allclose(circuit.predict_proba(rows, "class"), forest.predict_proba(rows), atol=1e-9)
    assert circuit.log_likelihood([[None] * 4])[0] == pytest.approx(0, abs=1e-12)


def test_conversion_keeps_names_and_refuses_other_models():
    X = pd.DataFrame({"a": [0.0, 1, 2, 3], "flat": 7.0})
    y = pd.Series([0, 0, 1, 1], name="outcome")
    circuit = cp.Forest.from_sklearn(ExtraTreesClassifier(3, random_state=0).fit(X, y), X, y)
    assert list(circuit.variables) == ["a", "flat", "outcome"]
    assert (circuit.robustness(X, target="outcome") > 0).all()
    with pytest.raises(cp.DataError, match="only a random forest"):
        cp.Forest.from_sklearn(GradientBoostingClassifier(), X)
    with pytest.raises(ValueError, match="not fitted"):
        cp.Forest.from_sklearn(RandomForestClassifier(), X)
