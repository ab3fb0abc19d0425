"""One contract for every deep structure."""

import itertools
import pickle

import numpy as np
import pytest
from sklearn.base import clone

import credalpc as cp
from credalpc.learn.regions.graph import RegionGraph
from credalpc.model.nodes import in_order
from credalpc.train.data import TrainingSet

STRUCTURES = [
    cp.RatSPN(depth=2, repetitions=3, units=3, leaf_units=2),
    cp.RatSPN(depth=5, repetitions=2, units=2, layer="tucker"),
    cp.RatSPN(depth=2, repetitions=2, units=3, leaf_units=2, layer="cp-t", leaves="binomial"),
    cp.QuadTree(units=3),
    cp.QuadTree((3, 1, 3), units=2, layer="tucker", leaves="binomial"),
    cp.QuadGraph(units=3),
    cp.QuadGraph((3, 3), units=2, layer="tucker"),
    cp.PoonDomingos(units=2),
    cp.PoonDomingos((1, 9), units=2, pieces=3, layer="tucker"),
    cp.ConvSPN(units=2),
    cp.ConvSPN(units=2, pooling=1, layer="tucker"),
    cp.HCLT(units=3),
    cp.HCLT(units=2, layer="tucker"),
    cp.ChowLiu(),
    cp.Blend([cp.HCLT(2), cp.QuadTree(units=2)], copies=2),
    cp.LearnSPN(min_rows=100, leaves="chow-liu"),
]
STATES = np.array(list(itertools.product([0.0, 1.0], repeat=9)))


def bits(rows=300, columns=9, seed=0):
    """Each column copies the one before it, most of the time."""
    flips = np.random.default_rng(seed).random((rows, columns)) < [0.5, *[0.15] * (columns - 1)]
    return (flips.cumsum(axis=1) % 2).astype(float)


def plain(circuit):
    """The root of the same circuit with one unit in each node."""
    units = {}
    for node in in_order(circuit.root()):
        below = [units[id(child)] for child in node.children]
        if isinstance(node, cp.Indicator):
            variable = node.variables[0]
            own = [cp.Indicator(variable, variable.categories[row.argmax()]) for row in node.table]
        elif isinstance(node, cp.Leaf):
            own = [node.restore(node.variables, 1, row.copy(), node.structure) for row in node.table]
        elif isinstance(node, cp.Sum):
            own = [cp.Sum(itertools.chain(*below), row) for row in node.weights]
        elif isinstance(node, cp.Mix):
            own = [cp.Sum(terms, row) for *terms, row in zip(*below, node.weights, strict=True)]
        else:
            pairs = itertools.product(*below) if isinstance(node, cp.Outer) else zip(*below, strict=True)
            own = [cp.Product(factors) for factors in pairs]
        units[id(node)] = own
    return own[0]


@pytest.fixture(scope="module", params=STRUCTURES, ids=repr)
def model(request):
    X = bits()
    X[::7, 3] = np.nan
    return cp.CircuitDensity(request.param, random_state=0).fit(X)


def test_states_sum_to_one(model):
    assert np.exp(model.score_samples(STATES)).sum() == pytest.approx(1, abs=1e-12)


def test_learns_the_dependence(model):
    # The source gives -4.07, and independent bits -6.24.
    assert model.score(bits(2000, seed=1)) > -5


@pytest.mark.parametrize("leaves", [False, True])
def test_bounds_agree_with_plain_nodes(model, leaves):
    circuit, rows = model.circuit_, STATES[::37].copy()
    rows[:, 4], rows[::2, 7] = np.nan, np.nan
    written_out = cp.Circuit(plain(circuit), circuit.variables)
    np.testing.assert_allclose(circuit.log_likelihood(rows), written_out.log_likelihood(rows), rtol=1e-12)
    for local_set in (cp.Contamination(0.05), *[cp.TotalVariation(0.05)] * (not leaves)):
        a, b = (c.credal(local_set, leaves=leaves) for c in (circuit, written_out))
        for query in (lambda c: c.log_likelihood(rows), lambda c: c.probability({"x4": 1}, given=rows)):
            ours, theirs = query(a), query(b)
            np.testing.assert_allclose([ours.lower, ours.upper], [theirs.lower, theirs.upper], atol=1e-9)


def test_bounds_nest_around_the_precise_answer(model):
    rows = STATES[::11]
    lower = upper = model.score_samples(rows)
    for local_set in (cp.ImpreciseDirichlet(0), cp.ImpreciseDirichlet(1), cp.ImpreciseDirichlet(10)):
        bounds = model.circuit_.credal(local_set).log_likelihood(rows)
        assert (bounds.lower <= lower + 1e-12).all() and (bounds.upper >= upper - 1e-12).all()
        lower, upper = bounds.lower, bounds.upper
    assert (lower < upper).all()


def test_saving_changes_nothing(model, tmp_path):
    model.save(tmp_path / "model")
    for copy in (cp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.score_samples(STATES), model.score_samples(STATES))
        np.testing.assert_array_equal(copy.circuit_.layout.counts, model.circuit_.layout.counts)


def test_samples_follow_the_model(model):
    samples = model.circuit_.sample(4000, random_state=0)
    both = model.circuit_.probability({"x1": 1, "x2": 1})
    assert (samples[:, 1] * samples[:, 2]).mean() == pytest.approx(both, abs=0.03)


@pytest.mark.parametrize("wrap", [clone, cp.PerClass])
@pytest.mark.parametrize("structure", [STRUCTURES[i] for i in (0, 3, 5, 7, 9, 11, 13)], ids=repr)
def test_classifies_numbers(structure, wrap):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=400)
    X = rng.normal(size=(400, 9)) + 3 * (np.arange(9) % 3 == y[:, np.newaxis])
    X[:, 4] = 2.5
    model = cp.CredalClassifier(wrap(structure), epsilon=0.01, random_state=0).fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > 0.85
    assert wrap is clone or model.decide(X[300:])["exact"].all()


@pytest.mark.parametrize("kind", [cp.QuadTree, cp.QuadGraph, cp.PoonDomingos, cp.ConvSPN])
@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (5, 7), (6, 3, 3), (3, 5, 4), (11, 9)])
def test_any_image_size(kind, shape):
    X = np.random.default_rng(0).integers(3, size=(20, np.prod(shape)))
    model = cp.CircuitDensity(kind(shape, units=2), training=None, random_state=0).fit(X)
    assert len(model.circuit_.variables) == X.shape[1]
    assert np.isfinite(model.score_samples(X)).all()


@pytest.mark.parametrize("columns", [1, 2, 3, 13])
@pytest.mark.parametrize("structure", [cp.RatSPN(units=2), cp.HCLT(2), cp.ChowLiu()], ids=repr)
def test_any_number_of_columns(structure, columns):
    model = cp.CircuitDensity(structure, random_state=0).fit(bits(30, columns))
    states = np.array(list(itertools.product([0, 1], repeat=columns)))
    assert np.exp(model.score_samples(states)).sum() == pytest.approx(1)


def input_columns(structure, width) -> list:
    variables = tuple(cp.Variable(f"x{j}") for j in range(width))
    graph: RegionGraph = structure.graph(
        TrainingSet(np.zeros((1, width)), variables), np.random.default_rng(0)
    )
    return [region.columns for region in graph.regions if region.columns]


def test_each_repetition_has_its_own_permutation():
    assert len(set(input_columns(cp.RatSPN(depth=1, repetitions=5), 21))) == 10


def test_channels_of_a_pixel_stay_together():
    assert input_columns(cp.QuadTree((4, 4, 3)), 48)[1] == (3, 4, 5)
    assert input_columns(cp.QuadTree((3, 4, 4)), 48)[1] == (1, 17, 33)


@pytest.mark.parametrize("leaves", ["auto", "binomial", "gaussian"])
def test_pixels_share_one_range(leaves):
    X = np.random.default_rng(0).integers(200, size=(50, 4)).astype(np.uint8)
    X[:, 0], X[:, 1] = 0, X[:, 1] % 2
    model = cp.CircuitDensity(cp.QuadTree(units=2, leaves=leaves), random_state=0).fit(X)
    assert {len(column.categories) for column in model.columns_} == {0 if leaves == "gaussian" else 256}
    assert model.score_samples([[255, 255, 255, 255]])[0] > -1e5


def test_chow_liu_finds_the_chain():
    X, order = bits(5000), np.random.default_rng(0).permutation(9)
    model = cp.CircuitDensity(cp.ChowLiu()).fit(X[:, order])
    truth = np.log(0.5) + np.log(np.where(np.diff(STATES) == 0, 0.85, 0.15)).sum(axis=1)
    assert np.exp(truth) @ (truth - model.score_samples(STATES[:, order])) < 0.005


@pytest.mark.parametrize("structure", [cp.ChowLiu(), cp.HCLT(4), cp.RatSPN(2, 2, 4)], ids=repr)
def test_mixed_table_in_any_unit(structure):
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    X = np.column_stack([x, x + 0.3 * rng.normal(size=400), np.rint(x * 15), x > 0, np.full(400, 7.0)])
    X[rng.random(X.shape) < 0.1] = np.nan
    scores = []
    for unit in (1.0, 2.0**30):
        table = X * [unit, 1, 1, 1, 1]
        model = cp.CircuitDensity(structure, categorical_features=[2, 3], random_state=0).fit(table)
        scores.append(model.score_samples(table) + np.log(unit) * ~np.isnan(X[:, 0]))
    np.testing.assert_allclose(*scores, atol=1e-6)


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        (cp.QuadTree((2, 2)), "needs 4 columns, but the table has 6"),
        (cp.QuadTree(), "not a square image"),
        (cp.QuadTree(6), "shape must be"),
        (cp.QuadTree((2, 3), leaves="categorical"), "column 'x0' holds 0.5"),
        (cp.RatSPN(units=0), "units must be"),
        (cp.RatSPN(units=100_000), "would have about .* parameters; the limit is 1,000,000,000"),
        (cp.HCLT(units=10**30), "would have about"),
        (cp.QuadGraph((2, 3), units=1000, layer="tucker"), "would have about"),
        (cp.RatSPN(repetitions=10**8), "repetitions is 100,000,000; the limit is"),
        (cp.PoonDomingos((2, 3), pieces=100), "pieces is 100; the limit is"),
        (cp.RatSPN(layer="dense"), "layer must be"),
        (cp.RatSPN(leaves="binomial"), "which holds numbers"),
        (cp.Blend([cp.HCLT()], copies=0), "copies must be"),
    ],
)
def test_bad_parameters(structure, message):
    with pytest.raises(ValueError, match=message):
        cp.CircuitDensity(structure).fit(np.arange(12).reshape(2, 6) + 0.5)


def test_auto_density_finds_a_deep_circuit_where_it_wins():
    X = bits(1500, columns=12)
    model = cp.CircuitDensity(random_state=0).fit(X)
    # The source gives -5.34.
    assert "HCLT" in model.description_ and model.score(bits(3000, columns=12, seed=1)) > -5.45


def test_the_class_reaches_all_of_a_hidden_tree():
    # Only the far end of a long chain tells the classes apart.
    X = bits(1200, columns=31)
    y = X[:, -1].astype(int)
    model = cp.CredalClassifier(cp.HCLT(2), epsilon=0.01, random_state=0).fit(X[:800], y[:800])
    assert model.score(X[800:], y[800:]) > 0.95 and model.decide(X[800:820])["exact"].all()
