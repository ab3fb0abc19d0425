"""EM against a slow reference, and on awkward inputs."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import credalpc as cp
from credalpc.data.rows import Rows, encode
from credalpc.queries.likelihood import log_likelihood
from credalpc.queries.settable import has_weights
from credalpc.tiles.single import SinglePrecision
from credalpc.train.batches import Split, Step
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import Marginals
from credalpc.train.passes import Passes

ONE_STEP = cp.EM(epochs=1, smoothing=0)


def untrained(structure, X, **options):
    return cp.CircuitDensity(structure, training=None, random_state=0, **options).fit(X).circuit_


def codes(rows, columns, categories, missing=0.1):
    rng = np.random.default_rng(0)
    X = (rng.integers(categories, size=(rows, 1)) + rng.integers(2, size=(rows, columns))) % categories
    return np.where(rng.random(X.shape) < missing, np.nan, X)


def expected_counts(layout, block, X):
    """The likelihood is linear in each weight, so the share that is lost without it is its flow."""
    whole, counts = log_likelihood(layout, Rows.of(X)), []
    for entry in range(layout.parameter_start[block], layout.parameter_start[block + 1]):
        parameters = layout.parameters.copy()
        parameters[entry] = 0
        counts.append(
            -np.expm1(log_likelihood(replace(layout, parameters=parameters), Rows.of(X)) - whole).sum()
        )
    return np.reshape(counts, layout.weights(block).shape)


@pytest.mark.parametrize(
    ("structure", "columns", "categories"),
    [
        (cp.QuadGraph(units=2), 4, 7),
        (cp.QuadGraph(units=2, layer="tucker"), 4, 2),
        (cp.RatSPN(2, 2, units=3, leaf_units=2, layer="tucker"), 13, 2),
        (cp.ConvSPN(units=2), 4, 3),
        (cp.HCLT(2), 6, 3),
        (cp.LearnSPN(min_rows=50), 4, 3),
    ],
    ids=repr,
)
def test_one_step_gives_the_expected_counts(structure, columns, categories):
    X = codes(300, columns, categories)
    before = untrained(structure, X, categorical_features="all")
    after = ONE_STEP.fit(before, X).layout
    for block in range(len(after.kinds)):
        if has_weights(after, block):
            counts = expected_counts(before.layout, block, X)
            np.testing.assert_allclose(after.counts[after.units(block)], counts.sum(axis=1), rtol=1e-8)
            np.testing.assert_allclose(after.weights(block) * counts.sum(axis=1)[:, None], counts, atol=1e-8)


def every_family():
    def component(shift):
        return cp.Product(
            [
                cp.Gaussian("g", shift, 2),
                cp.Poisson("p", 2 + shift),
                cp.Binomial("b", 5, 0.3 + shift / 5),
                cp.Categorical("c", [0.3 + shift / 5, 0.7 - shift / 5]),
                cp.MultivariateGaussian(["u", "v"], [shift, 0], [[2, 0.5], [0.5, 1]]),
                cp.Histogram("h", [0, 1, 2], [0.2 + shift / 2, 0.8 - shift / 2]),
            ]
        )

    rng = np.random.default_rng(0)
    z, noise = rng.integers(2, size=400), rng.normal(size=(3, 400))
    columns = [3 * z + noise[0], rng.poisson(1 + 4 * z), rng.binomial(5, 0.2 + 0.5 * z), z]
    X = np.column_stack([*columns, z + noise[1], noise[1] + noise[2], 2 * rng.random(400)])
    return cp.Circuit(cp.Sum([component(0.0), component(1.0)])), X


def test_one_step_fits_every_family():
    circuit, X = every_family()
    logs = [cp.Circuit(child).log_likelihood(X) for child in circuit.root().children]
    flows = np.exp(logs - np.logaddexp(*logs))
    root = ONE_STEP.fit(circuit, X).root()
    np.testing.assert_allclose(root.weights[0], flows.mean(axis=1))
    for child, flow in zip(root.children, flows, strict=True):
        (g, p, b, c, uv, h), mean = child.children, np.average(X, axis=0, weights=flow)
        covariance = np.cov(X.T, aweights=flow, bias=True)
        np.testing.assert_allclose([g.mean[0], g.std[0] ** 2], [mean[0], covariance[0, 0]])
        np.testing.assert_allclose([p.table[0, 0], 5 * b.table[0, 0], c.table[0, 1]], mean[1:4])
        np.testing.assert_allclose(uv.mean[0], mean[4:6])
        np.testing.assert_allclose(uv.covariance[0], covariance[4:6, 4:6])
        np.testing.assert_allclose([leaf.count[0] for leaf in child.children], flow.sum())
        assert h.breaks.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("smoothing", [0, 1])
def test_likelihood_never_falls_with_missing_cells(smoothing):
    circuit, X = every_family()
    X[np.random.default_rng(1).random(X.shape) < 0.3] = np.nan
    trained = [cp.EM(epochs, smoothing=smoothing).fit(circuit, X) for epochs in (1, 2, 3, 5, 9, 30)]
    scores = [model.log_likelihood(X).mean() for model in (circuit, *trained)]
    assert (np.diff(scores) >= 0).all() and (np.diff(scores[:5]) > 0).all()


def test_correlated_gaussian_with_missing_cells_reaches_the_closed_form():
    X = np.random.default_rng(0).normal(size=(200, 2)) @ [[1, 0.8], [0, 0.6]]
    X[X[:, 0] > 0.5, 1] = np.nan
    start = cp.Circuit(cp.MultivariateGaussian(["a", "b"], [1, 1], np.eye(2)))
    fitted = cp.EM(500, smoothing=0, tolerance=1e-13).fit(start, X).root()
    slope, intercept = np.polyfit(*X[X[:, 0] <= 0.5].T, 1)
    assert fitted.mean[0, 1] == pytest.approx(intercept + slope * X[:, 0].mean(), abs=1e-4)
    assert fitted.covariance[0, 0, 1] == pytest.approx(slope * X[:, 0].var(), abs=1e-4)


@pytest.mark.parametrize("trainer", [cp.EM(), cp.EM(smoothing=0), cp.EM(20, batch_size=16)], ids=repr)
def test_dead_branch_keeps_its_parameters(trainer):
    circuit = cp.Circuit(cp.Sum([cp.Gaussian("x", 0, 1), cp.Gaussian("x", 10000, 1)]))
    root = trainer.fit(circuit, np.random.default_rng(0).normal(size=(200, 1)), random_state=0).root()
    assert root.weights[0, 0] > 0.99 and root.children[1].parameters.tolist() == [10000, 1]


def test_statistics_of_a_shared_leaf_add_over_its_parents():
    shared = cp.Gaussian("x", 5, 1)
    root = cp.Sum([cp.Product([shared, cp.Categorical("c", p)]) for p in ([0.9, 0.1], [0.2, 0.8])])
    leaf = ONE_STEP.fit(cp.Circuit(root), [[1, 0], [2, 1], [6, 1]]).root().children[0].children[0]
    np.testing.assert_allclose([*leaf.parameters, *leaf.count], [3, np.std([1, 2, 6]), 3])


def test_no_cancellation_and_no_collapse():
    X = np.array([[20000], [20001], [20002]], dtype=np.float32)
    assert ONE_STEP.fit(cp.Circuit(cp.Gaussian("x")), X).root().std[0] ** 2 == pytest.approx(2 / 3)
    X = np.append(np.zeros(60), np.arange(1, 41))[:, np.newaxis]
    spiky = cp.EM(smoothing=0).fit(cp.Circuit(cp.Sum([cp.Gaussian("x", [0, 20], 5)])), X)
    assert spiky.root().children[0].std.min() == pytest.approx(12**-0.5)


@pytest.mark.parametrize("trainer", [cp.EM(), cp.EM(5, batch_size=50)], ids=repr)
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_start_far_off_leaves_no_trace(trainer, unit):
    rng = np.random.default_rng(0)
    X = np.column_stack([unit * rng.normal(2000, 1, (400, 3)), rng.poisson(2, 400)])
    leaves = [cp.Gaussian("x"), cp.MultivariateGaussian(["u", "v"], [0, 0], np.eye(2)), cp.Poisson("n", 1e4)]
    x, uv, n = trainer.fit(cp.Circuit(cp.Product(leaves)), X, random_state=0).root().children
    np.testing.assert_allclose([*x.mean, *uv.mean[0]], X[:, :3].mean(axis=0))
    np.testing.assert_allclose([*x.std**2, *uv.covariance[0].diagonal()], X[:, :3].var(axis=0), rtol=0.01)
    assert n.parameters[0] == pytest.approx(X[:, 3].mean(), rel=0.01)


def test_zero_weights_and_impossible_rows():
    sure = [cp.Product([cp.Indicator("a", value), cp.Gaussian("x", 1e3 * value)]) for value in (0, 1, 2)]
    circuit = cp.Circuit(cp.Sum(sure, [0.5, 0, 0.5]))
    trained = ONE_STEP.fit(circuit, [[0, 0.1], [0, 0.3], [1, 1e3], [2, 2e3], [np.nan, 900]])
    np.testing.assert_allclose(trained.root().weights, [[0.75, 0, 0.25]])
    with pytest.raises(cp.ImpossibleEvidenceError):
        ONE_STEP.fit(circuit, [[1, 0.0]])


def test_deep_chain_and_many_variables():
    node = cp.Categorical("x0", [0.5, 0.5])
    for depth in range(1, 1500):
        node = cp.Sum([cp.Product([node, cp.Categorical(f"x{depth}", [0.5, 0.5])])])
    X = np.ones((4, 1500))
    assert cp.EM(1).fit(cp.Circuit(node), X).log_likelihood(X) == pytest.approx(1500 * np.log(4.25 / 4.5))


@pytest.fixture(scope="module")
def large():
    X = codes(600, 64, 12)
    return untrained(cp.QuadGraph(units=16), X), X


def passes_of(circuit, X, threads=1):
    return Passes(circuit.layout, Marginals.of(X, circuit.layout.variables), 1.0, 256, threads)


def test_float32_passes_agree_with_the_engine_and_add_over_rows(large):
    circuit, X = large
    passes, rows = passes_of(circuit, X), np.arange(len(X))
    assert passes.parameters.dtype == np.float32
    np.testing.assert_allclose(passes.run(X, rows, 1.0), circuit.log_likelihood(X), rtol=1e-6)
    halves = [passes_of(circuit, X), passes_of(circuit, X)]
    for half, own in zip(halves, (rows[:77], rows[77:]), strict=True):
        half.run(X, own, 1.0)
    total = sum(half.parameters.statistics for half in halves)
    np.testing.assert_allclose(total, passes.parameters.statistics, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("layer", ["cp", "cp-t", "tucker"])
@pytest.mark.parametrize(("categories", "features"), [(2, "all"), (200, "all"), (200, "auto")])
def test_no_row_underflows_among_sharp_units(layer, categories, features):
    X = np.random.default_rng(0).integers(categories, size=(50, 600)).astype(float)
    circuit = cp.EM(5).fit(untrained(cp.RatSPN(2, 1, 20, layer=layer), X, categorical_features=features), X)
    X = encode(X, circuit.layout.variables).matrix()
    spliced = np.where(np.arange(600) % 2, X, X[::-1])
    logs = passes_of(circuit, X).run(spliced, np.arange(len(X)), 0.0)
    np.testing.assert_allclose(logs, log_likelihood(circuit.layout, Rows.of(spliced)), rtol=1e-5)


def test_likelihood_of_a_large_circuit_in_float32():
    X = codes(200, 49, 256, missing=0.2)
    X[0], X[1, 5] = np.nan, -1
    circuit = untrained(cp.QuadGraph(units=48), X[2:])
    logs = log_likelihood(circuit.layout, Rows.of(X), threads=2)
    assert SinglePrecision.of(circuit.layout) and logs[:2].tolist() == [0, -np.inf]
    exact = circuit.credal(cp.Contamination(0)).log_likelihood(X[2:])
    np.testing.assert_allclose(logs[2:], exact.lower, rtol=1e-6)
    np.testing.assert_array_equal(logs[7:9], log_likelihood(circuit.layout, Rows.of(X[7:9])))
    root = circuit.root()
    root.parameters[:] = np.eye(root.parameters.size)[0]
    assert SinglePrecision.of(cp.Circuit(root).layout) is None


def test_threads_do_not_change_the_model(large):
    circuit, X = large
    sets = (TrainingSet(X, circuit.layout.variables, threads=threads) for threads in (1, 2))
    one, two = (cp.EM(2, 256).train(circuit, data, np.random.default_rng(0)) for data in sets)
    np.testing.assert_array_equal(one.layout.parameters, two.layout.parameters)


def test_mini_batches_learn_faster(large):
    circuit, X = large
    full, mini = (
        cp.EM(3, size).fit(circuit, X, random_state=0).log_likelihood(X).mean() for size in (None, 50)
    )
    assert mini > full > circuit.log_likelihood(X).mean()


def test_validation_stops_before_overfitting():
    X = np.random.default_rng(0).integers(2, size=(1300, 30))
    circuit = untrained(cp.RatSPN(1, 4, 16), X[:300])
    early, late = (
        cp.EM(60, 64, validation=share).fit(circuit, X[:300], random_state=0) for share in (0.2, 0)
    )
    assert early.log_likelihood(X[300:]).mean() > late.log_likelihood(X[300:]).mean() + 0.2
    assert early.root().count[0] == pytest.approx(300)


def test_training_by_class_equals_training_the_whole():
    X = codes(200, 5, 3, missing=0)
    X[:, 0] = 1
    y = X[:, 1].astype(int) % 2
    circuit = cp.CredalClassifier(
        cp.PerClass(cp.HCLT(2)), None, epsilon=0, categorical_features="all", random_state=0
    )
    circuit = circuit.fit(X, y).circuit_
    table = np.column_stack([X[:, 1:], y])
    apart, whole = (cp.EM(2).fit(circuit, table, target) for target in ("class", None))
    np.testing.assert_allclose(apart.layout.parameters, whole.layout.parameters)
    assert apart.credal(cp.ImpreciseDirichlet(1)).log_likelihood(table).lower == pytest.approx(
        whole.credal(cp.ImpreciseDirichlet(1)).log_likelihood(table).lower
    )


@pytest.mark.parametrize("structure", [cp.Forest(3), cp.GaussianMixture(2), cp.LearnSPN()], ids=repr)
def test_refines_learned_structures(structure):
    X = every_family()[1]
    before, after = (
        cp.CircuitDensity(structure, t, random_state=0).fit(X).score(X) for t in (None, cp.EM(3))
    )
    assert after >= before - 1e-9


@pytest.mark.parametrize(
    "name", ["epochs", "batch_size", "step_size", "smoothing", "validation", "tolerance"]
)
def test_bad_parameters(name):
    with pytest.raises(ValueError, match=name):
        cp.EM(**{name: -1}).fit(cp.Circuit(cp.Gaussian("x")), [[0.0]])


def test_bad_rows():
    circuit = cp.Circuit(cp.Categorical("c", [0.5, 0.5]))
    with pytest.raises(cp.DataError, match="no rows"):
        cp.EM().fit(circuit, np.empty((0, 1)))
    with pytest.warns(cp.UnseenCategoryWarning), pytest.raises(cp.DataError, match=r"row 1 .* 'c'"):
        cp.EM().fit(circuit, [[0], [5]])


def test_binomial_is_its_categorical():
    from scipy.stats import binom

    leaves = (
        cp.Binomial("x", 6, [0.2, 0.9, 1.0]),
        cp.Categorical("x", binom.pmf(range(7), 6, [[0.2], [0.9], [1.0]])),
    )
    ours, theirs = (cp.Circuit(cp.Sum([leaf], [0.3, 0.5, 0.2])) for leaf in leaves)
    X = np.arange(7)[:, np.newaxis]
    np.testing.assert_allclose(ours.log_likelihood(X), theirs.log_likelihood(X))
    assert ours.most_probable().values == {"x": 6}
    assert ours.sample(4000, random_state=0).mean() == pytest.approx(4.26, abs=0.1)
    for factor, imprecise in itertools.product(
        [cp.Moment(2), cp.OneOf([1]), [1, -2, 0, 0, 3, 0, -1]], [False, True]
    ):
        a, b = (
            c.credal(cp.Contamination(0.1), leaves=imprecise).expectation({"x": factor})
            for c in (ours, theirs)
        )
        assert (a.lower, a.upper) == pytest.approx((b.lower, b.upper))


def test_copies_of_a_held_out_row_are_not_fitted():
    values = np.random.default_rng(0).normal(size=(200, 1))[np.arange(600) % 200]
    split = Split(TrainingSet(values, (cp.Variable("x"),)), 60, seed=0)
    dealt = np.concatenate([split.rows(Step(3, step, 7)) for step in range(7)])
    assert len(split.held) == 20 and sorted(dealt) == [
        row for row in range(600) if row % 200 not in split.held
    ]


def test_rows_without_a_class_can_be_held_out():
    start = cp.Circuit(cp.Sum([cp.Product([cp.Gaussian("x", [0, 1]), cp.Indicator("y", [0, 1])])]))
    y = np.arange(300) % 2
    X = np.column_stack([np.random.default_rng(0).normal(8 * y), np.where(np.arange(300) % 3, y, np.nan)])
    trained = cp.EM(10, validation=0.2).fit(start, X, "y", random_state=0)
    np.testing.assert_allclose(trained.root().children[0].children[0].mean, [0, 8], atol=0.3)
