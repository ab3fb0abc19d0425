import numpy as np
import pandas as pd
import pytest
from estimators.samples import blobs

import credalpc as cp


def fit(X, **parameters):
    model = cp.CredalClassifier(cp.NaiveBayes(), epsilon=0.1, random_state=0, **parameters)
    return model.fit(X, np.arange(len(X)) % 2)


def people(rows, seed):
    """Two related numbers and two related words, among thirty columns of noise."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 30))).add_prefix("noise")
    frame["height"] = rng.normal(170, 10, rows)
    frame["span"] = frame.height + rng.normal(0, 2, rows)
    frame["age"] = rng.choice(["child", "adult"], rows)
    frame["work"] = np.where(frame.age == "child", "school", rng.choice(["job", "retired"], rows))
    frame["income"] = rng.lognormal(0, 1.5, rows)
    return frame


@pytest.fixture(scope="module")
def model():
    return fit(people(2000, 0))


def knock_out(frame, share):
    return frame.mask(np.random.default_rng(5).random(frame.shape) < share)


@pytest.mark.parametrize("share", [0, 0.2, 0.5, 0.8])
def test_ordinary_rows_have_the_same_novelty_whatever_is_missing(model, share):
    novelty = model.novelty(knock_out(people(3000, 1), share))
    assert np.median(novelty) == pytest.approx(np.log10(2), abs=0.12)
    assert np.mean(novelty > 1) == pytest.approx(0.1, abs=0.05)
    assert np.mean(novelty > model.novelty_threshold) < 0.012


@pytest.mark.parametrize("share", [0, 0.6])
@pytest.mark.parametrize(
    "cells",
    [{"height": 155, "span": 185}, {"age": "child", "work": "retired"}, {"noise3": 12}, {"income": 1e4}],
    ids=str,
)
def test_one_odd_cell_or_combination_is_deferred(model, cells, share):
    table = model.decide(knock_out(people(100, 1), share).assign(**cells))
    assert (table.reason == "novel").mean() > 0.95


def test_novelty_keeps_rising_with_distance(model):
    rows = people(1, 1).iloc[[0] * 5].assign(noise0=[5, 10, 1e3, 1e9, 1e300])
    assert (np.diff(model.novelty(rows)) > 0).all()


def test_the_gap_between_two_clusters_is_novel():
    rng = np.random.default_rng(0)
    model = fit(rng.normal(size=(600, 2)) + rng.choice([-8, 8], (600, 1)))
    assert model.is_novel([[8, 8], [-8, np.nan], [0, 0], [8, -8]]).tolist() == [False, False, True, True]


def test_a_later_date_is_not_novel():
    X = pd.DataFrame({"x": blobs(365)[0][:, 0], "day": pd.date_range("2020-01-01", periods=365)})
    assert fit(X).is_novel({"x": [0, 0], "day": ["2022-06-01", "1900-01-01"]}).tolist() == [False, True]


@pytest.mark.parametrize("rows", [10, 40, 150])
def test_a_small_table_flags_few_ordinary_rows_and_all_far_ones(rows):
    model, new = fit(blobs(rows)[0]), blobs(1000, 1)[0]
    assert model.is_novel(new).mean() < 0.03
    assert model.is_novel(new + np.array([0, 40, 0])).all()


def test_novelty_can_be_left_out():
    model = fit(blobs(50)[0], novelty_threshold=None)
    assert model.decide([[1e6, 0, 0]]).reason[0] != "novel"
    with pytest.raises(ValueError, match="novelty_threshold=None"):
        model.novelty([[0, 0, 0]])
