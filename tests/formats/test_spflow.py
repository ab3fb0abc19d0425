import json
import re

import numpy as np
import pytest
from scipy import stats

import credalpc as cp

TEXT = """(0.25*((Categorical(V0|p=[0.2, 0.5, 0.3]) * Bernoulli(V1|p=0.1) * Poisson(V2|mean=2.5)
  * Gaussian(V10|mean=-1e-05;stdev=2.0) * Histogram(V3|[0.,1.,3.];[0.5 ,0.25];[0.5,2. ])))
+ 0.75*((Categorical(V0|p=[0.4 0.6]) * Bernoulli(V1|p=0.9) * Poisson(V2|mean=1)
  * Gaussian(V10|mean=np.float64(1.0);stdev=0.5) * Histogram(V3|[0.,1.,3.];[0.2,0.4];[0.5,2. ]))))"""


def node(family, identity, scope, **fields):
    return {family: {"id": identity, "scope": scope, **fields}}


def dag(mean=0.0):
    """Two products that share the sum with id 3."""

    def branch(identity, shares, mean):
        leaves = [
            node("Gaussian", 4, [1], mean=mean, stdev=1.0),
            node("Gaussian", 5, [1], mean=3.0, stdev=1.0),
        ]
        shared = node("Sum", 3, [1], children=leaves, weights=[0.5, 0.5])
        children = [node("Categorical", identity + 5, [0], p=shares), shared]
        return node("Product", identity, [0, 1], children=children)

    branches = [branch(1, [1.0, 0.0], 0.0), branch(2, "[0. 1.]", mean)]
    return json.dumps(node("Sum", 0, [0, 1], children=branches, weights=[0.7, 0.3]), sort_keys=True)


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "circuit").write_text(text, encoding="utf-8")
        return cp.read_spflow(tmp_path / "circuit")

    return read


def count(circuit, kind):
    return sum(type(each) is kind for each in circuit.layout.nodes())


def test_text_with_every_leaf(read):
    circuit = read(TEXT)
    assert list(circuit.variables) == ["V0", "V1", "V2", "V3", "V10"]
    first = 0.25 * 0.1 * stats.poisson.pmf(2, 2.5) * 0.25 * stats.norm.pdf(0.5, -1e-5, 2)
    second = 0.75 * 0.9 * stats.poisson.pmf(2, 1) * 0.4 * stats.norm.pdf(0.5, 1, 0.5)
    # A bin holds its left break only, and the shorter list of categories ends in zeros.
    rows = np.array([[1, 1, 2, 1, 0.5], [2, 1, 2, 1, 0.5], [1, 1, 2, 3, 0.5]])
    expected = [0.5 * first + 0.6 * second, 0.3 * first, 0]
    np.testing.assert_allclose(np.exp(circuit.log_likelihood(rows)), expected)


def test_spacing_and_a_byte_order_mark_do_not_matter(read):
    tight = "\ufeff" + re.sub(r"\s*([*+])\s*", r"\1", TEXT) + "\r\n"
    np.testing.assert_equal(read(tight).layout.arrays(), read(TEXT).layout.arrays())


def test_feature_names_are_kept(read):
    circuit = read("(Gaussian(width (cm)|mean=0;stdev=1) * Bernoulli(rain|p=0.5))")
    assert list(circuit.variables) == ["width (cm)", "rain"]


def test_json_shares_nodes_by_id(read):
    circuit = read(dag())
    assert (count(circuit, cp.Sum), count(circuit, cp.Gaussian), count(circuit, cp.Indicator)) == (2, 2, 2)
    assert circuit.robustness(np.array([[0, 1.5]]), target="V0")[0] == pytest.approx(2 / 7, rel=2e-4)


def test_json_without_assigned_ids_is_a_tree(read):
    assert count(read(re.sub(r'"id": \d+', '"id": 0', dag(mean=9.0))), cp.Gaussian) == 4


def test_a_certain_leaf_among_uncertain_ones_is_no_indicator(read):
    assert count(read("(0.5*(Categorical(V0|p=[1, 0])) + 0.5*(Bernoulli(V0|p=0.5)))"), cp.Indicator) == 0


def test_a_histogram_is_scaled_to_a_density(read):
    with pytest.warns(UserWarning, match="scaled to 1"):
        circuit = read("Histogram(V0|[0.,2.,2.,4.];[0.25,9.,0.75];[1.,2.,3.])")
    np.testing.assert_allclose(np.exp(circuit.log_likelihood(np.array([[1.0], [2.0]]))), [0.125, 0.375])


@pytest.mark.parametrize(
    ("before", "leaf", "after"),
    [
        ("(1.0*(", "Bernoulli(V0|p=0.25)", "))"),
        (
            '{"Sum": {"children": [',
            '{"Bernoulli": {"p": 0.25, "scope": [0]}}',
            '], "scope": [0], "weights": [1.0]}}',
        ),
    ],
    ids=["text", "json"],
)
def test_nesting_has_no_limit(read, before, leaf, after):
    circuit = read(before * 3000 + leaf + after * 3000)
    assert count(circuit, cp.Sum) == 3000
    assert circuit.log_likelihood(np.ones((1, 1)))[0] == pytest.approx(np.log(0.25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ends before"),
        (TEXT[:-1], "ends before"),
        (TEXT + ")", "unexpected"),
        ("a,b\n1,2", "unexpected 'a,b"),
        ("(Bernoulli(V0|p=0.5) + Bernoulli(V0|p=0.5))", "neither a product nor"),
        ("(Bernoulli(V0|p=0.5) * Bernoulli(V0|p=0.5))", "not decomposable"),
        (TEXT.replace("0.75*", "0.8*"), "sum to 1"),
        ("Gamma(V0|alpha=1;beta=2)", "Gamma ending at character 24: only these leaves"),
        ("Gaussian(V0|mean=0)", "no 'stdev'"),
        ("Gaussian(V0|mean=None;stdev=1)", "finite numbers, not 'None'"),
        ("Gaussian(V0|mean=[0, 1];stdev=1)", "one number"),
        ("Gaussian(V0|mean=0;stdev=0)", "positive std"),
        ("Categorical(V0|p=[0.1 ... 0.1])", "set_printoptions"),
        ("Histogram(V0|[0,1];[1,1];[0])", "3 breaks"),
        (dag(mean=9.0), "two different nodes have the id 4"),
        (dag()[:-5], "ends before"),
        (dag() * 2, "more text"),
        ('{"a": {"b": 1}}', "does not describe"),
        ('{"Gaussian": {"mean": 0, "stdev": 1, "scope": [0, 1]}}', "one variable"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_say_what_is_wrong(read, text, message):
    with pytest.raises(cp.CircuitError, match=message):
        read(text)


def test_a_binary_file_is_refused(tmp_path):
    (tmp_path / "circuit").write_bytes(b"\x80\x04\x95")
    with pytest.raises(cp.CircuitError, match="as an SPFlow circuit"):
        cp.read_spflow(tmp_path / "circuit")


@pytest.mark.filterwarnings("ignore:histograms")
@pytest.mark.parametrize("text", [TEXT, dag()], ids=["text", "json"])
def test_damaged_files_are_refused_or_valid(read, text):
    rng = np.random.default_rng(0)
    tokens = re.findall(r'"\w+"|[\w.]+|.', text, re.DOTALL)
    odd = [*tokens, "", "-", "nan", "1e999", "1e308", "null", "[]", "{}", "true", "9" * 400, "\\", '"at"']
    for _ in range(1000):
        changed = list(tokens)
        for position in rng.integers(len(tokens), size=rng.integers(1, 3)):
            changed[position] = odd[-rng.integers(1, 13 if rng.random() < 0.5 else len(odd))]
        try:
            circuit = read("".join(changed))
        except cp.CircuitError:
            continue
        nothing = np.full((1, len(circuit.variables)), np.nan)
        assert circuit.log_likelihood(nothing)[0] == pytest.approx(0, abs=1e-9)


TABLES = ["authent", "diabetes", "gesture", "robot", "texture"]
LEARNED = [(table, kind) for table in TABLES for kind in ("cdtree", "cddag")]
FILES = [(*case, ending) for case in [*LEARNED, ("mixed", "mixed")] for ending in ("spn.txt", "json")]


def numbers(path):
    return np.loadtxt(path, delimiter=",", skiprows=1)


def log_likelihoods(circuit, folder, classes):
    """Return the columns of the reference file: both row files, no class, and each class."""
    rows = numbers(folder / "rows.csv")
    labelled = [
        np.column_stack([rows[:, :-1], np.full(len(rows), code)]) for code in (np.nan, *range(classes))
    ]
    tables = [rows, numbers(folder / "rows_missing.csv"), *labelled]
    return np.column_stack([circuit.log_likelihood(table) for table in tables])


@pytest.mark.parametrize(("table", "kind", "ending"), [*FILES, ("authent", "cdtree", "unparseable.txt")])
def test_spflows_log_likelihoods(shared, table, kind, ending):
    folder = shared / "cases" / "spflow" / table
    expected = numbers(folder / f"{kind}.loglik.csv")
    found = log_likelihoods(cp.read_spflow(folder / f"{kind}.{ending}"), folder, expected.shape[1] - 3)
    # The DAGs were trained in float32, which the two formats print differently.
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-5 if kind == "cddag" else 1e-11)


@pytest.mark.parametrize(("table", "kind"), LEARNED)
@pytest.mark.parametrize("ending", ["spn.txt", "json"])
def test_the_thesiss_classes_and_robustness(shared, table, kind, ending):
    folder = shared / "cases" / "spflow" / table
    circuit = cp.read_spflow(folder / f"{kind}.{ending}")
    predicted, expected = numbers(folder / f"{kind}.robustness.csv").T
    joint = log_likelihoods(circuit, folder, len(circuit.layout.variables[-1].categories))[:50, 3:]
    np.testing.assert_array_equal(joint.argmax(axis=1), predicted)
    robustness = circuit.robustness(numbers(folder / "rows.csv")[:50], target=circuit.variables[-1])
    # The reference is a bracket's midpoint, and ours may lie a relative 1e-4 below the truth.
    np.testing.assert_allclose(robustness, expected, rtol=0, atol=1 / 256 + 1e-4)
