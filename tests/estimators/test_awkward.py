"""Inputs that trip similar libraries, for every structure."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from estimators.samples import blobs
from numpy.testing import assert_allclose, assert_array_equal

import credalpc as cp
from credalpc.data.schema import IdentifierWarning

pytestmark = pytest.mark.filterwarnings("error")

STRUCTURES = {
    "LearnSPN": cp.LearnSPN(min_rows=30),
    "PerClass": cp.PerClass(cp.LearnSPN(min_rows=30)),
    "NaiveBayes": cp.NaiveBayes(),
    "Forest": cp.Forest(n_trees=10),
    "GaussianMixture": cp.GaussianMixture(components=2),
    "auto": "auto",
}


@pytest.fixture(params=STRUCTURES)
def classifier(request):
    def fit(X, y, **parameters):
        return cp.CredalClassifier(STRUCTURES[request.param], random_state=0, **parameters).fit(X, y)

    return fit


@pytest.fixture(params=[name for name in STRUCTURES if name != "PerClass"])
def density(request):
    def fit(X, **parameters):
        return cp.CircuitDensity(STRUCTURES[request.param], random_state=0, **parameters).fit(X)

    return fit


def assert_same(one, other):
    """Two decision tables, with robustness to the precision of its search."""
    for column in "prediction", "set", "reason":
        assert one[column].tolist() == other[column].tolist()
    assert_allclose(one.probability, other.probability, rtol=1e-6)
    assert_allclose(one.robustness, other.robustness, rtol=3e-4, atol=1e-9)


def assert_sound(model, X):
    probabilities = model.predict_proba(X)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert np.isfinite(model.decide(X)[["lower", "upper", "robustness"]].to_numpy()).all()
    assert np.isfinite(model.novelty(X)).all()


COLLAPSED = np.append(np.zeros(60), np.arange(1, 41))[:, None]
GAPS = pd.DataFrame({"x": [2, np.nan, 5, 3], "none": np.nan, "word": ["a", "rare", "a", "a"]})


def test_collapsed_variance_in_a_class(classifier):
    assert_sound(classifier(COLLAPSED, COLLAPSED[:, 0] > 0), COLLAPSED)


def test_the_variance_floor_follows_the_scale(density):
    X = COLLAPSED
    scores = density(X).score_samples(X)
    assert np.isfinite(scores).all()
    assert_allclose(density(X * 1e6).score_samples(X * 1e6), scores - np.log(1e6), rtol=1e-6)


def test_a_constant_column_changes_no_prediction(classifier):
    X, y = blobs(90)
    widened = classifier(np.insert(X, 1, 7, axis=1), y)
    assert_same(widened.decide(np.insert(X, 1, 8, axis=1)), classifier(X, y).decide(X))


def test_a_column_constant_in_one_class(classifier):
    X, y = blobs(90)
    X[y == 0, 0] = 7
    assert_sound(classifier(X, y), X)


def test_a_constant_column_in_a_density(density):
    X = np.insert(blobs(90)[0], 1, 7, axis=1)
    assert np.isfinite(density(X).score_samples(X)).all()


def test_zero_dependence(density):
    bits = np.unpackbits(np.arange(8, dtype=np.uint8)[:, None], axis=1)[:, 5:]
    model = density(bits)
    assert len(model.circuit_.variables) == 3
    assert_allclose(np.exp(model.score_samples(bits)), 1 / 8, rtol=0.05)


def test_missing_cells_in_training(classifier):
    assert_sound(classifier(GAPS, [0, 1, 0, 1]), GAPS)


def test_missing_cells_in_training_a_density(density):
    assert np.isfinite(density(GAPS).score_samples(GAPS)).all()


def test_a_row_with_a_missing_cell_still_informs_its_other_columns(classifier):
    X, y = blobs(120, classes=2, spread=6)
    X[::2, 2], X[1::2, 0] = np.nan, np.nan
    assert classifier(X, y).score(*blobs(100, seed=1, classes=2, spread=6)) > 0.9


@pytest.mark.parametrize("y", ["aaaab", "ab", "aaa", "a"])
def test_tiny_classes(classifier, y):
    X = np.arange(len(y))[:, None] * 1.5
    model = classifier(X, list(y))
    assert model.classes_.tolist() == sorted(set(y))
    assert_sound(model, X)


def test_no_column_in_use(classifier):
    model = classifier(np.full((40, 2), [7, np.nan]), [0, 0, 0, 1] * 10)
    assert_allclose(model.predict_proba([[1, 2]]), [[0.75, 0.25]], atol=0.02)
    assert_sound(model, [[1, 2]])


def compass_table():
    numbers, y = blobs(100)
    X = pd.DataFrame({"x": numbers[:, 0], "side": np.where(numbers[:, 1] > 0.5, "north", "south")})
    odd, missing = X.copy(), X.copy()
    odd.loc[5, "side"], missing.loc[5, "side"] = "east", None
    return X, y, odd, missing


def test_an_unseen_category_is_missing_to_a_classifier(classifier):
    X, y, odd, missing = compass_table()
    model = classifier(X, y)
    with pytest.warns(cp.UnseenCategoryWarning, match="'east'") as caught:
        assert_same(model.decide(odd), model.decide(missing))
    assert len(caught) == 1


def test_an_unseen_category_is_impossible_to_a_density(density):
    X, _, odd, _ = compass_table()
    scorer = density(X)
    with pytest.warns(cp.UnseenCategoryWarning, match="'east'"):
        assert_array_equal(
            scorer.score_samples(odd), np.where(X.index == 5, -np.inf, scorer.score_samples(X))
        )


def coded_table():
    numbers, y = blobs(90)
    return np.digitize(numbers, [0, 1]), y


def test_a_value_is_not_an_index(classifier):
    codes, y = coded_table()
    values = [(10, 20, 30), (1, 2, 3), (-1, 0, 1)]
    letters, numbers = np.array(list("abc"))[codes], np.array(values)[range(3), codes]
    by_number = classifier(numbers, y, categorical_features="all")
    assert_same(by_number.decide(numbers), classifier(letters, y).decide(letters))


def test_integer_width(classifier):
    codes, y = coded_table()
    codes *= 60
    expected = classifier(codes, y, categorical_features=[0])
    narrow = classifier(codes.astype(np.int8), y.astype(np.uint8), categorical_features=[0])
    for dtype in np.int8, np.int32, np.uint8:
        assert_same(narrow.decide(codes.astype(dtype)), expected.decide(codes))


def test_a_class_absent_from_a_split(classifier):
    model = classifier(*blobs(90))
    X, y = blobs(60, seed=1, classes=2)
    sets = model.calibrated(X, y, cp.Coverage(0.8)).predict_set(X)
    assert sets.shape == (60, 3)
    assert cp.metrics.coverage(y, sets, model.classes_) >= 0.8
    assert 0 < cp.metrics.scorer("u65")(model, X, y) <= 1


def test_units(classifier):
    def table(seed):
        X, y = blobs(120, seed)
        return np.column_stack([X, X[:, 0] + X[:, 1] > 1]), y

    (X, y), (new, _) = table(0), table(1)
    expected = classifier(X, y).decide(new)
    for unit, offset in (1e-9, 0), (1e9, 0), ([1e-3, 1, 50, 7], 1e4):
        assert_same(classifier(X * unit + offset, y).decide(new * unit + offset), expected)


def test_cancellation(density):
    near_zero = np.tile(np.float32([[0], [1], [2]]), (10, 1))
    far = near_zero + np.float32(20000)
    assert_allclose(density(far).score_samples(far), density(near_zero).score_samples(near_zero), rtol=1e-6)


def test_underflow():
    bits = np.random.default_rng(0).integers(2, size=(10, 2000))
    bits = np.vstack([bits, 1 - bits])
    assert_allclose(cp.CircuitDensity(cp.NaiveBayes()).fit(bits).score_samples(bits), -1386.294, atol=1e-3)
    assert_sound(cp.CredalClassifier(cp.NaiveBayes()).fit(bits, np.arange(20) % 2), bits)


def test_a_density_above_one(density):
    X = np.random.default_rng(0).normal(0, 0.01, (400, 1))
    assert density(X).score_samples([[0.0]])[0] == pytest.approx(3.686, abs=0.7)


def test_no_evidence_gives_the_prior(classifier):
    X, y = blobs(150)
    y[:50] = 0
    model, nothing = classifier(X, y), np.full((1, 3), np.nan)
    assert_allclose(model.predict_proba(nothing)[0], np.bincount(y) / 150, atol=0.04)
    assert model.novelty(nothing)[0] == pytest.approx(0, abs=1e-9)


def test_no_evidence_has_probability_one(density):
    assert density(blobs(150)[0]).score_samples([[np.nan] * 3])[0] == pytest.approx(0, abs=1e-12)


def test_far_rows_are_deferred_however_robust_they_look(classifier):
    model = classifier(*blobs(150))
    far = np.array([[1e3, 0, 0], [0, -1e9, np.nan], [1e200, -1e200, 1e200]])
    assert_sound(model, far)
    assert model.decide(far).reason.tolist() == ["novel"] * 3


def test_types_after_loading(classifier, tmp_path):
    words = ["007", "7", "7.0", "True"]
    X = pd.DataFrame({"code": words * 20})
    classifier(X, X.code).save(tmp_path / "model")
    loaded = cp.load(tmp_path / "model")
    assert loaded.columns_[0].categories == tuple(words)
    assert loaded.predict(X[:4]).tolist() == words


def test_identifier_columns(classifier):
    numbers, y = blobs(90)
    X = pd.DataFrame(numbers, columns=list("abc"))
    with pytest.warns(IdentifierWarning, match="'id'"):
        model = classifier(X.assign(id=[f"row {row}" for row in range(90)]), y)
    assert_same(model.decide(X.assign(id="new")), classifier(X, y).decide(X))


def test_the_thread_count_changes_nothing(classifier):
    X, y = blobs(200)
    new = blobs(1500, seed=1)[0]
    one, two = (classifier(X, y, n_jobs=n_jobs).decide(new) for n_jobs in (1, 2))
    pd.testing.assert_frame_equal(one, two, check_exact=True)


def test_the_hash_seed_changes_nothing(tmp_path):
    script = (
        "import sys, credalpc as cp; from estimators.samples import mixed; "
        "cp.CredalClassifier(random_state=0).fit(*mixed(100)).save(sys.argv[1])"
    )
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, "-c", script, tmp_path / seed], env=environment, check=True)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
