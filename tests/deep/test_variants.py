"""Every laid-out structure with every layer and kind of leaf, on odd grey and colour images."""

import itertools
import subprocess
import sys
import weakref

import numpy as np
import pytest
from deep.test_structures import plain
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import credalpc as cp

KINDS = [cp.RatSPN(2, 2), cp.HCLT(), cp.QuadTree(), cp.QuadGraph(), cp.PoonDomingos(pieces=2), cp.ConvSPN()]
LAYERS, LEAVES, SHAPES = (
    ["cp", "cp-t", "tucker"],
    ["categorical", "binomial", "gaussian"],
    [(3, 3), (3, 1, 3)],
)
# The shapes alternate, so that each meets every layer and every kind of leaf.
VARIANTS = [
    (clone(kind).set_params(units=2, layer=layer, leaves=leaves), SHAPES[index % 2])
    for kind in KINDS
    for index, (layer, leaves) in enumerate(itertools.product(LAYERS, LEAVES))
]


def images(shape, rows=60):
    rng = np.random.default_rng(0)
    return (rng.integers(2, size=(rows, *[1] * len(shape))) + rng.integers(2, size=(rows, *shape))).astype(
        float
    )


@pytest.fixture(scope="module", params=VARIANTS, ids=repr)
def fitted(request):
    structure, shape = request.param
    X = images(shape)
    X[::5, 0] = np.nan
    features = [] if structure.leaves == "gaussian" else "all"
    return cp.CircuitDensity(structure, cp.EM(2), features, random_state=0).fit(X), X[:6]


def test_the_mass_is_one(fitted):
    model, _ = fitted
    if model.columns_[0].categories:
        assert np.exp(model.score_samples(np.indices([3] * 9).reshape(9, -1).T)).sum() == pytest.approx(1)
    else:
        rows, step = np.full((100**2, 9), np.nan), 0.15
        rows[:, [1, 8]] = np.indices((100, 100)).reshape(2, -1).T * step - 6.5
        assert np.exp(model.score_samples(rows)).sum() * step**2 == pytest.approx(1)


def test_plain_nodes_and_a_saved_copy_agree(fitted, tmp_path):
    model, X = fitted
    model.save(tmp_path / "model")
    circuits = model.circuit_, cp.load(tmp_path / "model").circuit_
    circuits += (cp.Circuit(plain(model.circuit_), model.circuit_.variables),)
    ours, saved, written_out = (
        [circuit.log_likelihood(X), *circuit.credal(cp.Contamination(0.05), leaves=True).log_likelihood(X)]
        for circuit in circuits
    )
    assert_array_equal(saved, ours)
    assert_allclose(written_out, ours, rtol=1e-10)


def test_torch_agrees(fitted):
    pytest.importorskip("torch")
    circuit, X = fitted[0].circuit_, fitted[1]
    credal = circuit.credal(cp.Contamination(0.05))
    assert_allclose(circuit.log_likelihood(X, device="cpu"), circuit.log_likelihood(X), rtol=1e-5)
    assert_allclose(list(credal.log_likelihood(X, device="cpu")), list(credal.log_likelihood(X)), rtol=1e-9)


@pytest.mark.parametrize("shape", [(2, 5), (4, 2, 3)])
def test_arrays_of_images_are_read_in_their_own_shape(shape, tmp_path):
    X, y = images(shape), np.arange(60) % 2
    flat = X.reshape(60, -1)
    model, stated = (
        cp.CircuitDensity(cp.QuadTree(given, units=2), cp.EM(1), random_state=0).fit(rows)
        for given, rows in ((None, X), (shape, flat))
    )
    model.save(tmp_path / "model")
    model = cp.load(tmp_path / "model")
    for logs in (model.score_samples(X), model.score_samples(flat), model.circuit_.log_likelihood(X)):
        assert_array_equal(logs, stated.score_samples(flat))
    assert model.sample(3).shape == (3, *shape)
    holed = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X)
    assert_array_equal(model.impute(holed), stated.impute(holed.reshape(60, -1)).reshape(X.shape))
    with pytest.raises(cp.DataError, match="the images have the shape"):
        model.score_samples(X.swapaxes(1, 2))
    for wrap in (clone, cp.PerClass):
        own, stated = (
            cp.CredalClassifier(wrap(cp.QuadGraph(given, units=2)), cp.EM(1), random_state=0).fit(rows, y)
            for given, rows in ((None, X), (shape, flat))
        )
        assert_array_equal(own.predict_proba(X), stated.predict_proba(flat))
        assert_array_equal(own.circuit_.predict_proba(X, "class"), stated.predict_proba(flat))


def test_a_trainer_lays_a_structure_out_and_frees_the_start(monkeypatch):
    from credalpc.train.passes import Passes

    X, structure, starts, alive = images((2, 3)), cp.QuadTree(units=2), [], []
    start, rng = structure.circuit(X, random_state=0), np.random.default_rng(0)
    expected = cp.EM(2).fit(structure.circuit(X, rng), X, random_state=rng)
    begin, run = Passes.__init__, Passes.run

    def note_start(self, layout, *arguments):
        starts.append(weakref.ref(layout.parameters))
        begin(self, layout, *arguments)

    monkeypatch.setattr(Passes, "__init__", note_start)
    monkeypatch.setattr(Passes, "run", lambda *given: alive.append(starts[0]() is not None) or run(*given))
    trained = cp.EM(2).fit(structure, X, random_state=0)
    assert_array_equal(trained.layout.parameters, expected.layout.parameters)
    assert trained.log_likelihood(X).mean() > start.log_likelihood(X).mean()
    assert alive and not any(alive)


def test_structures_and_trainers_need_neither_scikit_learn_nor_pandas():
    script = (
        "import sys, credalpc as cp; cp.EM(), cp.Adam(), cp.QuadGraph(units=2).circuit([[0, 1, 2, 3]]);"
        "assert not {'sklearn', 'pandas', 'dask', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_searches_reach_nested_settings():
    model = cp.CredalClassifier(cp.PerClass(cp.QuadTree()), cp.EM(), epsilon=0.01, novelty_threshold=None)
    grid = {"structure__structure": [cp.HCLT()], "structure__structure__units": [2], "training__epochs": [1]}
    best = GridSearchCV(model, grid, cv=2).fit(images((2, 2)), np.arange(60) % 2).best_estimator_
    assert repr((best.structure, best.training)) == "(PerClass(structure=HCLT(units=2)), EM(epochs=1))"
    with pytest.raises(ValueError, match="no parameter 'unit'"):
        model.set_params(structure__structure__unit=2)
