"""Scoring and EM over a Dask frame, against the same in one process."""

import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import credalpc as cp

distributed = pytest.importorskip("distributed")
dd = pytest.importorskip("dask.dataframe")


def table(rows=600):
    rng = np.random.default_rng(0)
    z = rng.integers(3, size=rows)
    frame = pd.DataFrame(
        {
            "x": 1e6 + rng.normal(2 * z),
            "y": rng.normal(z) * 1e-6,
            "word": np.array(["a", "b", "c"])[(z + (rng.random(rows) < 0.2)) % 3],
        },
        index=np.arange(rows) * 2,
    )
    return frame.mask(rng.random(frame.shape) < 0.1), np.array(["low", "mid", "high"], dtype=object)[z]


X, Y = table()


@pytest.fixture
def frame():
    """Eleven partitions, of which the first is empty."""
    parts = dd.from_pandas(pd.concat([X[:60].set_axis(range(-60, 0)), X]), npartitions=11)
    return parts.map_partitions(lambda part: part[part.index >= 0])


@pytest.fixture(scope="module")
def classifier():
    return cp.CredalClassifier(cp.NaiveBayes(), epsilon=0.1, random_state=0).fit(X, Y)


@pytest.fixture(scope="module")
def start():
    return cp.HCLT(3).circuit(X, random_state=0)


def assert_same_circuit(found, expected):
    assert_allclose(found.layout.parameters, expected.layout.parameters, rtol=1e-7)
    assert_allclose(found.layout.counts, expected.layout.counts, rtol=1e-7)


def assert_same_decisions(found, expected):
    expected = expected.assign(set=["|".join(map(str, members)) for members in expected["set"]])
    assert expected.decision.isna().any()
    assert found.astype(object).where(found.notna(), None).to_dict() == expected.to_dict()


def test_answers_are_lazy_and_have_the_types_that_they_promise(classifier, frame):
    density = cp.CircuitDensity(cp.NaiveBayes()).fit(X)
    methods = [classifier.predict, classifier.robustness, classifier.novelty, classifier.is_novel]
    methods += [classifier.predict_proba, classifier.predict_set]
    for method in [*methods, density.score_samples, density.circuit_.log_likelihood]:
        lazy = method(frame)
        found = dd.utils.assert_eq(lazy, lazy) and lazy.compute()
        assert_array_equal(found.index, X.index)
        pd.testing.assert_frame_equal(pd.DataFrame(np.asarray(found)), pd.DataFrame(np.asarray(method(X))))
    assert list(classifier.predict_proba(X=frame).columns) == ["high", "low", "mid"]
    assert density.score(frame) == pytest.approx(density.score(X))


@pytest.mark.parametrize("labels", [Y, Y == "low", (Y == "low") * 7], ids=["text", "flags", "numbers"])
def test_decisions_can_be_written(frame, labels, tmp_path):
    model = cp.CredalClassifier(cp.NaiveBayes(), epsilon=0.3).fit(X, labels)
    dd.utils.assert_eq(lazy := model.decide(frame), cp.decide(model, frame))
    lazy.to_parquet(tmp_path)
    assert_same_decisions(pd.read_parquet(tmp_path), model.decide(X))


def test_bounds_become_columns_and_options_reach_the_partitions(classifier, start, frame):
    soft = {"x": cp.Window(3.0)}
    found = classifier.predict_bounds(frame, 0.3, soft=soft).compute()
    assert_array_equal(found["upper_mid"], classifier.predict_bounds(X, 0.3, soft=soft).upper[:, 2])
    credal = start.credal(cp.Contamination(0.1))
    found = credal.log_likelihood(frame).compute()
    assert_array_equal(found[["lower", "upper"]].T, list(credal.log_likelihood(X)))


def test_mistakes_are_refused_by_name(classifier, start, frame):
    with pytest.raises(cp.DataError, match="lacks the column"):
        classifier.decide(frame[["x", "y"]])
    for fit in (cp.CircuitDensity().fit, cp.HCLT().circuit, lambda rows: cp.EM().fit(cp.HCLT(), rows)):
        with pytest.raises(cp.DataError, match="Dask frame"):
            fit(frame)
    with pytest.raises(cp.DataError, match="no rows"):
        cp.EM().fit(start, frame.partitions[0])
    with pytest.warns(cp.UnseenCategoryWarning), pytest.raises(cp.DataError, match="'word' lacks"):
        cp.EM().fit(start, frame.assign(word="d"))


def test_batches_and_early_stopping(start, frame):
    trainer = cp.EM(3, batch_size=200, validation=0.1)
    alone = trainer.fit(start, X, random_state=0)
    assert_same_circuit(trainer.fit(start, dd.from_pandas(X, npartitions=1), random_state=0), alone)
    spread = trainer.fit(start, frame, random_state=0)
    assert spread.log_likelihood(X).mean() == pytest.approx(alone.log_likelihood(X).mean(), abs=0.05)
    assert spread.root().count[0] == pytest.approx(len(X))


def test_columns_are_measured_on_a_part_of_a_large_table(start, frame, monkeypatch):
    monkeypatch.setattr("credalpc.train.cluster._MEASURED_CELLS", 200)
    found, expected = (cp.EM(2).fit(start, rows).log_likelihood(X) for rows in (frame, X))
    assert_allclose(found, expected, atol=0.05)


def test_two_workers_of_which_one_is_killed(classifier, start, frame, tmp_path, monkeypatch):
    from credalpc.train.cluster import Partitions

    decided, trained = classifier.decide(X), cp.EM(4).fit(start, X)
    steps, run, marker = [], Partitions.run, str(tmp_path / "killed")

    def run_and_kill(self, *arguments):
        steps.append(run(self, *arguments))
        if len(steps) == 2:
            held = client.has_what()
            os.kill(client.run(os.getpid)[max(held, key=lambda worker: len(held[worker]))], signal.SIGTERM)
        return steps[-1]

    def die_once(part):
        if 600 in part.index and not Path(marker).exists():
            Path(marker).touch()
            os._exit(1)
        return part

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options, silence_logs=50) as cluster, cluster.get_client() as client:
        assert_same_decisions(classifier.decide(frame).compute(), decided)
        assert_same_circuit(cp.EM(4).fit(start, frame), trained)

        fragile = frame.map_partitions(die_once, meta=frame)
        assert_same_decisions(classifier.decide(fragile).compute(), decided)
        assert Path(marker).exists()
        monkeypatch.setattr(Partitions, "run", run_and_kill)
        assert_same_circuit(cp.EM(4).fit(start, frame), trained)
        assert len(steps) == 5
