"""Training with Adam."""

import subprocess
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest

import credalpc as cp
from credalpc.train.data import TrainingSet


def mixture(scale=1.0, offset=0.0):
    means = offset + scale * np.array([-0.5, 0.5])
    return cp.Circuit(
        cp.Sum([cp.Product([cp.Gaussian("x", means, scale), cp.Categorical("c", [[0.6, 0.4], [0.4, 0.6]])])])
    )


def mixture_rows(n=600):
    rng = np.random.default_rng(0)
    z = rng.random(n) < 0.3
    return np.column_stack([rng.normal(np.where(z, 2, -2), 0.5), rng.random(n) < np.where(z, 0.9, 0.2)])


def test_without_torch_the_error_names_the_extra():
    code = (
        "import sys, credalpc as cp; adam = cp.Adam(); assert 'torch' not in sys.modules;"
        "sys.modules['torch'] = None; adam.fit(cp.Circuit(cp.Gaussian('x')), [[0.0]])"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ".[deep]" in result.stderr.splitlines()[-1]


def test_recovers_a_mixture_and_its_counts(device):
    X = mixture_rows()
    X[::5, 0] = np.nan
    adam = cp.Adam(25, 128, 0.1, device=device, validation=0)
    root = adam.fit(mixture(), X, random_state=0).root()
    x, c = root.children[0].children
    np.testing.assert_allclose([x.mean, x.std], [[-2, 2], [0.5, 0.5]], atol=0.1)
    np.testing.assert_allclose([root.weights[0], c.table[:, 1]], [[0.7, 0.3], [0.2, 0.9]], atol=0.05)
    np.testing.assert_allclose([root.count[0], c.count.sum(), x.count.sum()], [600, 600, 480], rtol=1e-5)
    np.testing.assert_allclose(c.count / 600, root.weights[0], atol=0.01)


def test_steps_are_those_of_torchs_adam(device):
    import torch

    from credalpc.deep.optimizer import Stepper

    ours, theirs = (mixture().to_torch(device=device) for _ in range(2))
    stepper = Stepper(ours, lambda batch: -ours(batch).mean())
    optimiser = torch.optim.Adam(theirs.parameters())
    for step, batch in enumerate(ours.encode(mixture_rows()).split(64)):
        stepper.step(batch, 0.1 / (1 + step))
        optimiser.param_groups[0]["lr"] = 0.1 / (1 + step)
        optimiser.zero_grad()
        (-theirs(batch).mean()).backward()
        optimiser.step()
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0.0), (1e9, 0.0), (1.0, 1e9)])
def test_units_do_not_matter(scale, offset, device):
    X, adam = mixture_rows(200), cp.Adam(3, device=device)
    moved = X * [scale, 1] + [offset, 0]
    expected = adam.fit(mixture(), X, random_state=0).log_likelihood(X)
    found = adam.fit(mixture(scale, offset), moved, random_state=0).log_likelihood(moved)
    np.testing.assert_allclose(found + np.log(scale), expected, atol=1e-3)


def test_a_repeated_value_gives_no_spike(device):
    X = np.r_[np.zeros(60), np.arange(1, 41)][:, None]
    circuit = cp.Circuit(cp.Sum([cp.Gaussian("x", [0, 20], 5)]))
    trained = cp.Adam(30, 50, 0.5, device=device, validation=0).fit(circuit, X, random_state=0)
    assert 0.25 < trained.root().children[0].std[0] < 0.5


def test_zero_weights_stay_and_impossible_rows_are_skipped(device):
    leaves = cp.Categorical("a", [[0.5, 0.5, 0], [1, 0, 0]])
    X = np.array([[0]] * 30 + [[1]] * 10 + [[2]])
    adam = cp.Adam(40, 64, 0.1, device=device, validation=0)
    root = adam.fit(cp.Circuit(cp.Sum([leaves], [1, 0])), X, random_state=0).root()
    np.testing.assert_array_equal(root.weights, [[1, 0]])
    np.testing.assert_allclose(root.children[0].table[0], [0.75, 0.25, 0], atol=0.03)
    assert root.count == pytest.approx(40)


def test_the_loss_trades_likelihood_for_the_class(device):
    # Naive Bayes counts a repeated column several times, which only the cross-entropy corrects.
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=400)
    X = np.column_stack([*[rng.normal(y)] * 4, y])
    leaves = [cp.Gaussian(name, [0, 1]) for name in "abcd"]
    circuit = cp.Circuit(cp.Sum([cp.Product([*leaves, cp.Indicator("y", [0, 1])])]))
    entropies, likelihoods = [], []
    for share in (0, 0.5, 1):
        trained = cp.Adam(15, 100, 0.1, share, device, validation=0).fit(circuit, X, "y", random_state=0)
        entropies.append(-np.log(trained.predict_proba(X, "y")[np.arange(400), y]).mean())
        likelihoods.append(trained.log_likelihood(X).mean())
    assert entropies[0] > entropies[1] > entropies[2] and likelihoods[0] > likelihoods[1] > likelihoods[2]


def test_dropout_hides_cells_but_never_the_class(monkeypatch, device):
    batches, X = [], mixture_rows()
    monkeypatch.setattr(
        "credalpc.deep.optimizer.Stepper.step", lambda _, batch, rate: batches.append(batch.cpu())
    )
    cp.Adam(2, device=device, dropout=0.3).fit(mixture(), X, "c", random_state=0)
    np.testing.assert_allclose(np.isnan(np.vstack(batches)).mean(axis=0), [0.3, 0], rtol=0.2)
    assert not np.isnan(X).any()


def test_early_stopping_returns_the_best_epoch(device):
    # Every value is seen once, so each step can only hurt the held-out rows.
    circuit, done = cp.Circuit(cp.Categorical("a", np.full(100, 0.01))), []
    data = TrainingSet(
        np.arange(100.0)[:, None], circuit.layout.variables, progress=lambda *a: done.append(a)
    )
    trained = cp.Adam(50, 128, device=device, patience=3).train(circuit, data, np.random.default_rng(0))
    assert len(done) == 3 + 1
    np.testing.assert_allclose(trained.layout.parameters, 0.01)


def test_the_start_is_freed_while_training():
    pytest.importorskip("torch")
    circuits, alive = [mixture()], []
    start = weakref.ref(circuits[0].layout.parameters)
    data = TrainingSet(
        mixture_rows(), circuits[0].layout.variables, progress=lambda *_: alive.append(start())
    )
    cp.Adam(1).train(circuits.pop(), data, np.random.default_rng(0))
    assert alive[0] is None


def test_an_interrupted_run_resumes(tmp_path, device):
    circuit, steps = mixture(), []
    data = TrainingSet(mixture_rows(), circuit.layout.variables)
    adam = cp.Adam(4, 100, device=device, dropout=0.1)
    unbroken = adam.train(circuit, data, np.random.default_rng(0))

    def interrupt(task, done, total):
        if done == 15:
            raise KeyboardInterrupt

    adam.set_params(checkpoint=tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        adam.train(circuit, replace(data, progress=interrupt), np.random.default_rng(0))
    watched = replace(data, progress=lambda task, done, total: steps.append(done))
    resumed = adam.train(circuit, watched, np.random.default_rng(0))
    assert steps[0] == 12
    # A GPU adds in no fixed order.
    np.testing.assert_allclose(
        resumed.layout.parameters, unbroken.layout.parameters, atol=1e-4 * (device != "cpu")
    )
    with pytest.raises(cp.ModelFileError, match="another seed"):
        adam.train(circuit, data, np.random.default_rng(1))
    (path,) = (tmp_path / "run").iterdir()
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(cp.ModelFileError, match="cut short"):
        adam.train(circuit, data, np.random.default_rng(0))


def test_a_checkpoint_is_not_resumed_from_a_shifted_start(tmp_path, device):
    # In standard units the two starts have the same parameters.
    adam, X = cp.Adam(1, device=device, checkpoint=tmp_path), mixture_rows(50)
    adam.fit(mixture(), X, random_state=0)
    with pytest.raises(cp.ModelFileError, match="starting circuit"):
        adam.fit(mixture(offset=1.0), X, random_state=0)


def test_a_checkpoint_is_resumed_however_folds_are_cut(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    adam, X = cp.Adam(1, checkpoint=tmp_path), np.random.default_rng(0).normal(size=(50, 6))
    whole = adam.fit(cp.HCLT(2), X, random_state=0)
    monkeypatch.setattr("credalpc.deep.layers._FOLD_SIZE", {"cpu": 1})
    cut = adam.fit(cp.HCLT(2), X, random_state=0)
    np.testing.assert_allclose(cut.layout.parameters, whole.layout.parameters, rtol=1e-12)


def test_copies_of_a_held_out_row_are_not_trained_on(monkeypatch):
    pytest.importorskip("torch")
    batches, X = [], np.tile(mixture_rows(100), (3, 1))
    monkeypatch.setattr("credalpc.deep.optimizer.Stepper.step", lambda _, batch, rate: batches.append(batch))
    cp.Adam(1, validation=0.2).fit(mixture(), X, random_state=0)
    assert np.unique(np.vstack(batches), axis=0, return_counts=True)[1].tolist() == [3] * 80


def test_one_outlier_does_not_cost_a_column(device):
    X = np.random.default_rng(0).normal(size=(400, 3))
    y, X[5, 0] = X[:, 0] > 0, 999_999
    for training in ("auto", cp.Adam(8, device=device)):
        model = cp.CredalClassifier(cp.RatSPN(2, 2, 4), training, epsilon=0.01, novelty_threshold=None)
        assert model.set_params(random_state=0).fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize(
    "bad",
    [
        {"epochs": None},
        {"batch_size": 0},
        {"learning_rate": 0},
        {"discriminative": 1.5},
        {"discriminative": 0.5},
        {"dropout": 1},
        {"validation": -0.1},
        {"patience": 1.5},
        {"device": "tpu"},
    ],
)
def test_bad_parameters_are_named(bad):
    pytest.importorskip("torch")
    with pytest.raises(ValueError, match=next(iter(bad))):
        cp.Adam(**bad).fit(mixture(), mixture_rows())
