"""Building, checking and copying circuits, and blocks of many units."""

import copy
import itertools
import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference as ref

import credalpc as cp
from credalpc.model.nodes import in_order


def bit(name, p=0.5):
    return cp.Categorical(name, [1 - p, p])


def cyclic():
    node = cp.Sum([bit("a"), bit("a")], name="loop")
    node.children[0] = cp.Product([node])
    return node


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cp.Sum([bit("a"), bit("b")], name="top"), "Sum 'top' is not smooth.*lacks {b}"),
        (
            lambda: cp.Product([bit("a"), cp.Product([bit("a"), bit("b")])]),
            "Product #.* not decomposable.*{a}",
        ),
        (lambda: cp.Sum([bit("a")] * 3, [0.7, 0.2, 0.2]), r"Sum #1 over {a} must .* \[0.7, 0.2, 0.2\]"),
        (lambda: cp.Sum([bit("a")] * 2, [1.5, -0.5]), "non-negative"),
        (lambda: cp.Sum([bit("a")] * 2, [np.nan, 1]), "sum to 1"),
        (lambda: cp.Sum([bit("a")] * 2, [1.0]), "needs 2 weights"),
        (lambda: cp.Sum([bit("a")] * 2, count=-1), "count of -1"),
        (lambda: cp.Sum([]), "at least one child"),
        (lambda: cp.Product([bit("a"), 3]), "must be nodes"),
        (cyclic, "loop.*cycle"),
        (lambda: cp.Gaussian("x", 0, 0), r"Gaussian\('x'\) needs .* positive std"),
        (lambda: cp.Gaussian("x", "warm"), "mean of Gaussian"),
        (lambda: cp.Gaussian("x", [0, 1]), "root.*one unit"),
        (lambda: cp.Categorical("a", [0.5, 0.6]), r"Categorical\('a'\).*\[0.5, 0.6\]"),
        (lambda: cp.Categorical("a", [0.5, 0.5], ["x", "x"]), "distinct categories"),
        (lambda: cp.Sum([bit("a"), cp.Categorical("a", [0.2, 0.3, 0.5])]), "another leaf on 'a'"),
        (lambda: cp.Sum([bit("a"), cp.Gaussian("a")]), r"Gaussian\('a'\)"),
        (lambda: cp.Sum([bit("a"), cp.Indicator("a", 7)]), "7 is not among"),
        (lambda: cp.Product([cp.Gaussian("x", [0, 1]), bit("a")]), "does not fit"),
        (lambda: cp.Poisson("n", -1), "positive"),
        (lambda: cp.Histogram("x", [0, 1, 2], [1, 1]), "integrate to 1"),
        (lambda: cp.Sum([bit("a")] * 2, cp.Intervals([0, 0], [1, 1])), "CredalCircuit"),
    ],
)
def test_an_invalid_circuit_is_refused_by_name(make, message):
    with pytest.raises(cp.CircuitError, match=message):
        cp.Circuit(make())


@pytest.mark.parametrize(
    ("local_set", "message"),
    [
        (cp.Intervals([0.6, 0.6], [0.9, 0.9]), "empty"),
        (cp.Intervals([0.1, 0.1], [0.2, 0.2]), "empty"),
        (cp.Intervals([0.5, 0.5], [0.4, 0.6]), "lower <= upper"),
        (cp.Intervals([0, 0, 0], [1, 1, 1]), "stated for 3 weights"),
        (cp.Vertices([[0.5, 0.6]]), "sum to 1"),
        (cp.Vertices([]), "Vertices needs"),
        (cp.Constraints([[1, 1]], [0.5]), "empty"),
        (cp.Constraints([[1, 1]], [1, 2]), "one entry per row"),
        (cp.ImpreciseDirichlet(1), "count=|imprecision="),
    ],
)
def test_an_invalid_set_is_refused_naming_the_node(local_set, message):
    leaves = [bit("a", 0.2), bit("a", 0.7)]
    with pytest.raises(cp.CircuitError, match=f"'mix'.*({message})"):
        cp.CredalCircuit(cp.Sum(leaves, local_set, name="mix"))
    with pytest.raises(cp.CircuitError, match=f"'mix'.*({message})"):
        cp.Circuit(cp.Sum(leaves, name="mix")).credal(local_set)


@pytest.mark.parametrize("epsilon", [-0.1, 1.1, np.nan, "0.1", None, [0.1, 2]])
def test_epsilon_is_checked(epsilon):
    with pytest.raises(ValueError, match="from 0 to 1"):
        cp.Contamination(epsilon)


def test_contamination_node_by_node():
    inner = cp.Sum([cp.Indicator("a", 0), cp.Indicator("a", 1)], name="inner")
    circuit = cp.Circuit(cp.Sum([inner, cp.Indicator("a", 0)], name="outer"))
    assert circuit.sums == ["Sum 'inner'", "Sum 'outer'"]
    for epsilon in ([0.2, 0], {"inner": 0.2}):
        assert tuple(circuit.credal(cp.Contamination(epsilon)).probability({"a": 1})) == pytest.approx(
            (0.2, 0.3)
        )
    for epsilon, message in (([0.2], "each of the 2 sums"), ({"middle": 0.2}, "'middle'")):
        with pytest.raises(cp.CircuitError, match=message):
            circuit.credal(cp.Contamination(epsilon))


def test_inexact_sums_shared_nodes_and_later_changes():
    shared = bit("a", 0.3)
    root = cp.Sum([cp.Product([shared, bit("b", p)]) for p in (0.1, 0.5, 0.9)], [0.7, 0.2, 0.1])
    circuit = cp.Circuit(root)
    root.parameters[:] = 0
    assert circuit.probability({"b": 1}) == pytest.approx(0.26)
    assert circuit.stats() == {
        "variables": 2,
        "nodes": 8,
        "sums": 1,
        "products": 3,
        "leaves": 4,
        "edges": 9,
        "parameters": 11,
    }


def test_local_normalisation_keeps_the_distribution():
    rng = np.random.default_rng(0)
    root = ref.random_root(rng, ("A", "B", "Y"), most_sums=9)
    for node in in_order(root):
        node.parameters = node.parameters * rng.uniform(0.1, 30, node.parameters.shape)
    truth = ref.value(root, ref.observed({"A": 1, "Y": 2})) / ref.value(root, {})
    assert cp.Circuit(root, normalize=True).probability({"A": 1, "Y": 2}) == pytest.approx(truth[0])


def test_a_deep_chain():
    node = bit("a", 0.3)
    for _ in range(3000):
        node = cp.Sum([node, bit("a", 0.3)], [0.999, 0.001])
    circuit = cp.Circuit(pickle.loads(pickle.dumps(copy.deepcopy(node))))
    assert "Sum" in repr(node) and "6,001 nodes" in repr(circuit)
    for own in (
        circuit,
        copy.deepcopy(circuit),
        pickle.loads(pickle.dumps(circuit)),
        cp.Circuit(circuit.root()),
    ):
        assert own.probability({"a": 1}) == pytest.approx(0.3)
    assert circuit.robustness({}, "a") == 1 and circuit.sample(3, {"a": 1}).sum() == 3


def blocks(rng, zeros):
    """A circuit with every kind of block."""

    def weights(*shape):
        rows = rng.dirichlet(np.ones(shape[1]), shape[0])
        rows[0, 0] *= not zeros
        return rows / rows.sum(axis=1, keepdims=True)

    a, b, y = (cp.Categorical(name, weights(3, size)) for name, size in ref.SIZES.items())
    g = cp.Gaussian("G", rng.normal(size=2), 1.0)
    left = cp.Mix([cp.Sum([cp.Outer(a, g)], weights(5, 6)) for _ in range(2)], weights(5, 2))
    right = cp.Sum([cp.Product([b, y]), cp.Outer(b, y)], weights(5, 12))
    return cp.Sum([cp.Product([left, right])], weights(1, 5))


def written_out(root):
    units = {}
    for node in in_order(root):
        below, rows = [units[id(child)] for child in node.children], node.parameters.reshape(node.width, -1)
        if isinstance(node, (cp.Product, cp.Outer)):
            pairs = itertools.product(*below) if isinstance(node, cp.Outer) else zip(*below, strict=True)
            units[id(node)] = [cp.Product(pair) for pair in pairs]
        elif isinstance(node, cp.Mix):
            units[id(node)] = [
                cp.Sum(terms, row) for terms, row in zip(zip(*below, strict=True), rows, strict=True)
            ]
        elif isinstance(node, cp.Sum):
            units[id(node)] = [cp.Sum(itertools.chain(*below), row) for row in rows]
        else:
            gaussian = isinstance(node, cp.Gaussian)
            units[id(node)] = [type(node)(node.variables[0], *(row if gaussian else [row])) for row in rows]
    return units[id(root)][0]


@pytest.mark.parametrize("zeros", [False, True])
def test_blocks_agree_with_plain_nodes(zeros):
    rng = np.random.default_rng(1)
    root = blocks(rng, zeros)
    wide, plain = (cp.Circuit(node, variables=["A", "B", "Y", "G"]) for node in (root, written_out(root)))
    rows = plain.sample(50, random_state=0)
    rows[rng.random(rows.shape) < 0.3] = np.nan
    assert wide.stats() == plain.stats()
    assert wide.log_likelihood(rows) == pytest.approx(plain.log_likelihood(rows))
    assert wide.robustness(rows, "Y") == pytest.approx(plain.robustness(rows, "Y"), rel=2e-4)
    assert wide.most_probable(rows).values == pytest.approx(plain.most_probable(rows).values)
    mean = plain.expectation({"G": cp.Moment(1)}, {"B": 1})
    assert wide.sample(20_000, {"B": 1}, 0)[:, 3].mean() == pytest.approx(mean, abs=0.04)
    for local_set, leaves in itertools.product(
        [cp.Contamination(0.2), cp.TotalVariation(0.1)], [False, True]
    ):
        a, b = wide.credal(local_set, leaves), plain.credal(local_set, leaves)
        for ask in (
            lambda c: c.log_likelihood(rows),
            lambda c: c.predict_bounds(rows, "Y"),
            lambda c: c.expectation({"G": cp.Moment(1), "Y": [1, -1, 0]}),
        ):
            assert np.array([*ask(a)]) == pytest.approx(np.array([*ask(b)]))


@pytest.fixture(scope="module")
def busy():
    circuit = cp.Circuit(blocks(np.random.default_rng(2), False))
    rows = circuit.sample(20_000, random_state=0)
    return circuit, rows, circuit.robustness(rows, "Y")


def test_threads_change_nothing(busy):
    circuit, rows, expected = busy
    with ThreadPoolExecutor(6) as pool:
        for start, levels in enumerate(
            pool.map(lambda start: circuit.robustness(rows[start:], "Y"), range(6))
        ):
            assert (levels == expected[start:]).all()
    alone = copy.copy(circuit)
    alone.n_jobs = 1
    assert (alone.robustness(np.asfortranarray(rows)[::-1], "Y") == expected[::-1]).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_still_works(busy):
    circuit, rows, expected = busy
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(int((circuit.robustness(rows, "Y") != expected).any()))
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
