"""LearnSPN, PerClass and NaiveBayes: one contract for all, then what is particular to each."""

import inspect
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import special, stats
from sklearn.base import clone

import credalpc as cp
from credalpc.data.variables import Variable
from credalpc.learn import learnspn
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import Marginals

pytestmark = pytest.mark.filterwarnings("error")

DENSITIES = [cp.LearnSPN(), cp.LearnSPN(split="gtest"), cp.LearnSPN(2, "rdc", 0.2), cp.NaiveBayes()]
CLASSIFIERS = [*DENSITIES, cp.PerClass(cp.LearnSPN())]
densities = pytest.mark.parametrize("structure", DENSITIES, ids=repr)
classifiers = pytest.mark.parametrize("structure", CLASSIFIERS, ids=repr)


def variables(sizes):
    return tuple(
        Variable(f"x{j}", "category", tuple(range(size))) if size else Variable(f"x{j}")
        for j, size in enumerate(sizes)
    )


def learn(structure, values, sizes, classify=False, **options):
    """Learn a circuit; a size of 0 marks a number, and the class is the last column."""
    target = len(sizes) - 1 if classify else None
    data = TrainingSet(np.array(values, dtype=float), variables(sizes), target, **options)
    return cp.Circuit(structure.build(data, np.random.default_rng(0)), data.variables)


def posterior(circuit, values, classes=2):
    rows = [np.column_stack([values[:, :-1], np.full(len(values), code)]) for code in range(classes)]
    return special.softmax(np.column_stack([circuit.log_likelihood(part) for part in rows]), axis=1)


MIXED = [0, 0, 0, 3, 2]


def mixed(rows=400, missing=0.1, seed=0):
    """Two numbers whose signs give the class, a count, a category, and the class."""
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1, 1], size=(rows, 2))
    label = signs[:, 0] == signs[:, 1]
    others = [rng.poisson(3 + signs[:, 0]), rng.binomial(2, 0.5 + 0.3 * signs[:, 1])]
    features = np.column_stack([3 * signs + rng.normal(size=(rows, 2)), *others])
    features[rng.random(features.shape) < missing] = np.nan
    return np.column_stack([features, label])


@classifiers
def test_states_sum_to_one(structure):
    rng = np.random.default_rng(0)
    values = (rng.integers(2, size=(300, 1)) + (rng.random((300, 4)) < 0.2)) % [2, 3, 3, 2]
    circuit = learn(structure, values, [2, 3, 4, 2], classify=True)
    scores = circuit.log_likelihood(np.array(list(itertools.product(*map(range, [2, 3, 4, 2]))), dtype=float))
    assert np.isfinite(scores).all()
    assert special.logsumexp(scores) == pytest.approx(0, abs=1e-12)


@classifiers
@pytest.mark.parametrize(("unit", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e5), (1e200, 0), (1e-200, 0)])
def test_units_and_offsets_change_nothing(structure, unit, offset):
    values = mixed()
    moved = values * [unit, 1, unit, 1, 1] + [offset, -offset, offset, 0, 0]
    plain, other = (posterior(learn(structure, table, MIXED, True), table) for table in (values, moved))
    np.testing.assert_allclose(other, plain, atol=1e-8)


@classifiers
@pytest.mark.parametrize(("fill", "size"), [(7, 0), (0, 0), (np.nan, 0), (0, 2), (0, 1), (np.nan, 3)])
def test_a_constant_or_empty_column_changes_no_prediction(structure, fill, size):
    values = mixed(200)
    wider = np.insert(values, 1, fill, axis=1)
    circuit = learn(structure, wider, [0, size, *MIXED[1:]], classify=True)
    wider[:, 1] = size - 1 if size else 1.0
    expected = posterior(learn(structure, values, MIXED, classify=True), values)
    np.testing.assert_allclose(posterior(circuit, wider), expected, atol=1e-8)


@classifiers
def test_a_tiny_class_and_a_column_constant_in_one_class(structure):
    values = np.array([[7, 1, 0], [7, 2, 0], [7, 3, 0], [7, 4, 0], [9, np.nan, 1]])
    probabilities = posterior(learn(structure, values, [0, 0, 3], classify=True), values + 0.5, classes=3)
    assert (probabilities > 0).all()


@classifiers
@pytest.mark.parametrize(("values", "sizes"), [([[1.5, 0]], [0, 1]), ([[0], [1], [1]], [2])])
def test_one_row_or_no_features(structure, values, sizes):
    assert np.isfinite(learn(structure, values, sizes, True).log_likelihood(np.array(values, float))).all()


@densities
def test_variance_does_not_collapse(structure):
    values = np.concatenate([np.zeros(60), np.arange(1, 41)])[:, None]
    scores = learn(structure, values, [0]).log_likelihood(np.array([[0], [0.5], [100]]))
    assert np.isfinite(scores).all()
    # Whole numbers are rounded ones, so no leaf is narrower than a rounding error.
    assert scores[0] <= stats.norm.logpdf(0, scale=12**-0.5)


@densities
def test_all_rows_of_three_bits_are_equally_likely(structure):
    values = np.array(list(itertools.product([0.0, 1.0], repeat=3)))
    np.testing.assert_allclose(learn(structure, values, [2, 2, 2]).log_likelihood(values), np.log(1 / 8))


def test_a_row_with_a_missing_cell_informs_its_other_columns():
    values = np.array([[2, 0], [np.nan, 40], [5, 0], [3, 0]])
    first, second = Marginals.of(values, variables([0, 0])).leaves()
    assert (first.mean[0], first.count, second.mean[0], second.count) == pytest.approx((10 / 3, 3, 10, 4))


def test_variance_survives_cancellation():
    values = np.array([[20000], [20001], [20002]], dtype=np.float32).astype(float)
    (leaf,) = Marginals.of(values, variables([0])).leaves()
    assert leaf.std[0] ** 2 == pytest.approx(2 / 3)


def test_an_outlier_does_not_blur_the_other_rows():
    values = np.append(np.random.default_rng(0).normal(size=2000), 1e6)[:, None]
    assert learn(cp.LearnSPN(), values, [0]).log_likelihood(values[:-1]).mean() > -1.7


@pytest.mark.parametrize("structure", [cp.LearnSPN(), cp.PerClass(cp.LearnSPN())], ids=repr)
def test_trees_learn_what_naive_bayes_cannot(structure):
    train, test = mixed(1000), mixed(missing=0, seed=1)
    tree, naive = (learn(each, train, MIXED, classify=True) for each in (structure, cp.NaiveBayes()))
    assert np.mean(posterior(tree, test).argmax(axis=1) == test[:, -1]) > 0.97
    assert tree.log_likelihood(test).mean() > naive.log_likelihood(test).mean() + 1.5


def test_a_weak_link_to_the_class_is_kept():
    rng = np.random.default_rng(0)
    label, noise, other = rng.integers(2, size=2000), rng.normal(size=2000), rng.normal(size=2000)
    values = np.column_stack([label + noise, label + noise + 0.1 * other, label])
    circuit = learn(cp.LearnSPN(), values, [0, 0, 2], classify=True)
    assert np.mean(posterior(circuit, values).argmax(axis=1) == label) > 0.65


def test_independent_columns_and_few_rows_give_a_product_of_leaves():
    noise = np.random.default_rng(0).normal(size=(1000, 4))
    assert len(learn(cp.LearnSPN(), noise, [0] * 4).layout.nodes()) == 5
    assert len(learn(cp.LearnSPN(min_rows=401), mixed(400), MIXED).layout.nodes()) == 6


@classifiers
def test_sums_know_their_rows(structure):
    nodes = learn(structure, mixed(400), MIXED, classify=True).layout.nodes()
    counts = [node.count[0] for node in nodes if isinstance(node, cp.Sum)]
    assert min(counts) >= 1
    assert max(counts) == 400


def test_a_trees_class_distribution_is_imprecise():
    # The only sum is the class's. Its shares are 0.75 and 0.25, less some smoothing.
    circuit = learn(cp.LearnSPN(), [[0], [0], [0], [1]] * 250, [2], classify=True)
    assert circuit.robustness(np.zeros((1, 1)), target="x0")[0] == pytest.approx(1 / 3, abs=1e-3)


def test_per_class_is_a_sum_of_indicated_branches():
    values = mixed()
    root = learn(cp.PerClass(cp.LearnSPN()), values, MIXED, classify=True).layout.nodes()[-1]
    np.testing.assert_allclose(root.weights[0], np.bincount(values[:, -1].astype(int)) / len(values))
    assert [type(branch.children[0]) for branch in root.children] == [cp.Indicator] * 2


def test_naive_bayes_agrees_with_scikit_learn_on_many_rows():
    from sklearn.naive_bayes import GaussianNB

    rng = np.random.default_rng(0)
    label = rng.integers(2, size=20_000)
    values = np.column_stack([rng.normal(label[:, None], 1 + label[:, None], (20_000, 3)), label])
    expected = GaussianNB().fit(values[:, :-1], label).predict_proba(values[:200, :-1])
    circuit = learn(cp.NaiveBayes(), values, [0, 0, 0, 2], classify=True)
    # The prior weighs as much as three rows.
    np.testing.assert_allclose(posterior(circuit, values[:200]), expected, atol=2e-3)


def test_threads_change_nothing(monkeypatch):
    monkeypatch.setattr(learnspn, "_CELLS_FOR_THREADS", 0)
    one, two = (learn(cp.LearnSPN(), mixed(3000), MIXED, threads=threads).layout for threads in (1, 2))
    np.testing.assert_equal(one.arrays(), two.arrays())


def test_the_hash_seed_changes_nothing(tmp_path):
    script = (
        "import runpy, sys; t = runpy.run_path(sys.argv[1]); cp = t['cp'];"
        "t['learn'](cp.PerClass(cp.LearnSPN()), t['mixed'](), t['MIXED'], True).save(sys.argv[2])"
    )
    learn(cp.PerClass(cp.LearnSPN()), mixed(), MIXED, True).save(tmp_path / "here")
    command = [sys.executable, "-c", script, __file__, tmp_path / "there"]
    subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": "123"}, check=True)
    assert (tmp_path / "here").read_bytes() == (tmp_path / "there").read_bytes()


def test_a_tree_may_be_deeper_than_the_recursion_limit(monkeypatch):
    monkeypatch.setattr(learnspn._Grower, "_groups", lambda self, part, marginals: [part.columns[1:]])
    monkeypatch.setattr(
        learnspn._Grower,
        "_clusters",
        lambda self, part, columns, marginals: [part.rows[:1], part.rows[1:]] if len(part.rows) > 1 else [],
    )
    values = np.random.default_rng(0).normal(size=(150, 150))
    data, limit = TrainingSet(values, variables([0] * 150)), sys.getrecursionlimit()
    cp.NaiveBayes().build(data, np.random.default_rng(0))
    sys.setrecursionlimit(len(inspect.stack(0)) + 60)
    try:
        root = cp.LearnSPN().build(data, np.random.default_rng(0))
    finally:
        sys.setrecursionlimit(limit)
    assert np.isfinite(cp.Circuit(root, data.variables).log_likelihood(values[:2])).all()


@pytest.mark.parametrize("structure", [cp.LearnSPN(), cp.PerClass(cp.LearnSPN())], ids=repr)
def test_progress_rises_to_its_total(structure):
    shares = []
    learn(structure, mixed(), MIXED, True, progress=lambda task, done, total: shares.append(done / total))
    assert shares == sorted(shares)
    assert shares[-1] == 1


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        (cp.LearnSPN(min_rows=0), "min_rows"),
        (cp.LearnSPN(min_rows=0.5), "min_rows"),
        (cp.LearnSPN(split="kmeans"), "split"),
        (cp.LearnSPN(threshold=1.5), "threshold"),
        (cp.LearnSPN(threshold="high"), "threshold"),
        (cp.PerClass("auto"), "needs a structure"),
        (cp.PerClass(cp.LearnSPN()), "needs a class"),
    ],
)
def test_bad_parameters_are_named(structure, message):
    with pytest.raises(ValueError, match=message):
        learn(structure, mixed(20), MIXED)


def test_searches_reach_the_inner_structure():
    assert clone(cp.PerClass(cp.LearnSPN()).set_params(structure__min_rows=40)).structure.min_rows == 40


def test_a_classifier_names_a_bad_inner_structure():
    with pytest.raises(ValueError, match="needs a structure"):
        cp.CredalClassifier(cp.PerClass("auto")).fit(mixed(20)[:, :-1], [0, 1] * 10)
