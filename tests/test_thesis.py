"""The thesis's experiments run from end to end on generated data, and their own pieces give known values."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import credalpc as cp
from benchmarks.thesis import measures, summaries, windows
from benchmarks.thesis.__main__ import PARTS, main
from benchmarks.thesis.trial import Trial


@pytest.fixture
def folder(tmp_path):
    """Small stand-ins for a table of numbers, one of categories, and MNIST."""
    pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=160)
    X = pd.DataFrame(rng.normal(size=(160, 5)).cumsum(axis=1) + 2 * y[:, np.newaxis], columns=list("abcde"))
    (tmp_path / "tables").mkdir()
    X.assign(y=y).to_csv(tmp_path / "tables" / "diabetes.csv", index=False)
    X.map(lambda x: "high" if x > 1 else "low").assign(y=y).to_csv(
        tmp_path / "tables" / "dna.csv", index=False
    )
    images = rng.integers(192 + 64 * y[:, np.newaxis, np.newaxis], size=(160, 8, 8))
    np.savez(
        tmp_path / "mnist.npz", x_train=images[:120], y_train=y[:120], x_test=images[120:], y_test=y[120:]
    )
    return tmp_path


def test_the_command_runs_every_part_and_redraws(folder, capsys):
    files = ["--results", str(folder / "results.json"), "--figures", str(folder / "figures")]
    main([str(folder), "--tables", "diabetes", "dna", "mnist", "--seeds", "1", "--jobs", "1", *files])
    printed = capsys.readouterr().out
    results = {
        name: pd.DataFrame(rows) for name, rows in json.loads((folder / "results.json").read_text()).items()
    }
    assert all(len(results[name]) for name in PARTS)
    assert len(list((folder / "figures").glob("*.png"))) == 5

    dag = results["sizes"].set_index("model").loc["CD-DAG"]
    assert (dag.sums, dag.weights) == (11, 18)  # as in the thesis's table, for two classes
    assert results["filters"].query("model != 'Tree'").accuracy.min() > 0.6
    assert results["signed"].query("model == 'tree'").exact.all()
    published = results["windows"].query("reading == @windows.AS_PUBLISHED")
    assert (published.near_zero >= published.changed).all()

    main(["--redraw", "--parts", "discrete", *files])
    assert capsys.readouterr().out.partition("Figures are")[0] in printed


def test_the_thesis_dag_is_naive_bayes(folder):
    trial = Trial(folder, "diabetes", 0)
    X = trial.scaled[2]
    classifier = trial.models["CD-DAG"]
    circuit, target = classifier.circuit_, classifier.target_
    prior = circuit.predict_proba({}, target)[0]
    # Each cell multiplies the odds by itself, and only the classes' shares feel epsilon.
    ratios = np.prod(
        [circuit.predict_proba(X[[name]].reindex(columns=X.columns), target) / prior for name in X], axis=0
    )
    joint = ratios * prior
    np.testing.assert_allclose(classifier.predict_proba(X), joint / joint.sum(axis=1, keepdims=True))
    margin, rival = np.ptp(joint, axis=1), ratios[np.arange(len(X)), joint.argmin(axis=1)]
    np.testing.assert_allclose(classifier.robustness(X), margin / (margin + rival), rtol=2e-4)


def test_a_window_for_each_leaf_is_the_library_s_where_deviations_are_equal():
    def branch(label, means):
        x = cp.Sum([cp.Gaussian("x", mean, 2) for mean in means], [0.3, 0.7])
        return cp.Product(
            [cp.Indicator("y", label), x, cp.Gaussian("u", label, 2), cp.Gaussian("v", -label, 2)]
        )

    circuit = cp.Circuit(cp.Sum([branch(0, [-1, 2]), branch(1, [0, 5])]), ["x", "u", "v", "y"])
    rows = np.array([[0.5, 1, -2, 0], [4, np.nan, 0, 1], [40, 3, 3, 1]])
    soft = dict.fromkeys("xuv", cp.Window(3 * 2))
    windowed = windows.with_leaf_windows(circuit, lambda z: windows.log_window(z, 3))
    np.testing.assert_allclose(windowed.log_likelihood(rows), circuit.log_likelihood(rows, soft=soft))
    np.testing.assert_allclose(
        windowed.robustness(rows, "y"), circuit.robustness(rows, "y", soft=soft), rtol=2e-4
    )


def test_only_the_difference_of_cdfs_loses_the_upper_tail():
    z = np.array([-12.0, 0.5, 12.0])
    true = np.log(norm.sf(abs(z) - 1) - norm.sf(abs(z) + 1))
    np.testing.assert_allclose(windows.log_window(z, 2), true)
    np.testing.assert_allclose(windows.cdf_difference(z, 2), [*true[:2], -np.inf])


def test_measures():
    correct = np.array([True, False, True, True])
    # The surer half is the first row and a third of each of the three that tie.
    assert measures.accuracy_of_surer_half(correct, [0.9, 0.2, 0.2, 0.2]) == pytest.approx(5 / 6)
    curves = measures.threshold_curves(correct, np.array([0.305, 0.005, 0.105, 0.105]))
    assert [curves["kept_curve"][step] for step in (0, 10, 30, 31)] == [1, 0.75, 0.25, 0]
    assert [curves["accuracy_curve"][step] for step in (0, 10, 31)] == [0.75, 1, None]
    assert np.diff(measures.top_probability(np.array([[1, 1e-20], [1e-30, 1]]))) > 0


def test_an_interval_is_over_the_seeds_means():
    records = pd.DataFrame({"model": "a", "seed": [0, 0, 1, 1, 2, 2], "value": [0, 2, -8, 12, 3, 3]})
    found = summaries.over_seeds(records, ["model"], "value").loc["a"]
    assert list(found) == pytest.approx([2, 4.302653 / 3**0.5])
