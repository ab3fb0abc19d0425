"""The torch module against the compiled engine."""

import numpy as np
import pytest

import credalpc as cp
from credalpc.data.rows import Rows
from credalpc.data.variables import Variable
from credalpc.model.leaves.binomial import Binomial
from credalpc.queries.settable import dial_table
from credalpc.train.data import TrainingSet

torch = pytest.importorskip("torch")

STRUCTURES = {
    "rat-cp": lambda: cp.RatSPN(2, 2, 3, 2),
    "rat-cp-t": lambda: cp.RatSPN(3, 2, 3, 2, layer="cp-t"),
    "rat-tucker": lambda: cp.RatSPN(2, 2, 3, layer="tucker"),
    "rat-uneven-tucker": lambda: cp.RatSPN(3, 2, 3, 2, layer="tucker"),
    "quad-tree": lambda: cp.QuadTree((3, 3), 3),
    "quad-graph": lambda: cp.QuadGraph((3, 3), 3),
    "quad-graph-tucker": lambda: cp.QuadGraph((3, 3), 2, layer="tucker"),
    "poon-domingos": lambda: cp.PoonDomingos((3, 3), 2, pieces=3),
    "conv": lambda: cp.ConvSPN((3, 3), 2),
    "hclt": lambda: cp.HCLT(3),
    "learnspn": lambda: cp.LearnSPN(min_rows=20),
    "per-class": lambda: cp.PerClass(cp.RatSPN(2, 2, 2)),
}


def learned(name):
    """A circuit over five numbers, four categories and a class, and rows with missing cells."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=80)
    values = np.column_stack([rng.normal(y[:, None], 1, (80, 5)), rng.integers(3, size=(80, 4)), y])
    variables = [Variable(f"x{j}") for j in range(5)] + [Variable(n, "category", (0, 1, 2)) for n in "abcdy"]
    root = STRUCTURES[name]().build(TrainingSet(values, tuple(variables), 9), rng)
    values[rng.random(values.shape) < 0.2] = np.nan
    values[0] = np.nan
    return cp.Circuit(root, variables), values[:20]


def awkward():
    """Every leaf family, shared nodes, zero weights, unequal widths, and rows that are impossible or far off."""
    a, b = cp.Categorical("a", [[0.0, 1.0], [0.5, 0.5]], count=4), cp.Indicator("a", 0)
    x, far = cp.Gaussian("x", [0.0, 1.0], [1.0, 0.5], count=5), cp.Gaussian("x", 60.0, 0.1, count=5)
    shared = cp.Product([cp.Poisson("n", 2.0, count=3), cp.Histogram("h", [0, 1, 3], [0.5, 0.25])])
    left = cp.Sum([cp.Outer(a, x), cp.Product([b, far])], [[0.1, 0.2, 0.3, 0.4, 0], [0, 0, 0, 0, 1]], count=9)
    mixed = cp.Mix([left, cp.Product([a, x])], [[0.5, 0.5], [1.0, 0.0]], count=[3, 0])
    branches = [
        cp.Product([cp.Sum([mixed], weights, count=7), shared, Binomial("k", 3, p, count=2)])
        for weights, p in (([0.3, 0.7], 0.2), ([1.0, 0.0], 0.9))
    ]
    rows = [
        [0, 60, 1, 0.5, 0],
        [1, 60, 0, 2, 3],
        [1, 0, 2.5, 2, 1],
        [0, -1e4, 40, np.nan, 2],
        [np.nan, 0.3, 3, 3, 1],
        [np.nan] * 5,
    ]
    return cp.Circuit(cp.Sum(branches, [0.4, 0.6], count=20), list("axnhk")), np.array(rows)


@pytest.mark.parametrize("name", STRUCTURES)
def test_agrees_with_the_engine(name, device):
    circuit, X = learned(name)
    expected = circuit.log_likelihood(X)
    np.testing.assert_allclose(circuit.log_likelihood(X, device=device), expected, atol=1e-10)
    module = circuit.to_torch("y", device)
    with torch.no_grad():
        np.testing.assert_allclose(module(module.encode(X)).cpu(), expected, atol=1e-4)
        posterior = module.log_joint(module.encode(X[:, :9])).softmax(1).cpu()
    np.testing.assert_allclose(posterior, circuit.predict_proba(X, "y"), atol=1e-4)
    credal = circuit.credal(cp.Contamination(0.2), leaves=True)
    np.testing.assert_allclose(
        list(credal.log_likelihood(X, device=device)), list(credal.log_likelihood(X)), atol=1e-10
    )


@pytest.mark.parametrize("leaves", [False, True])
@pytest.mark.parametrize(
    "local_set", [cp.Contamination(0), cp.Contamination(0.1), cp.Contamination(1), cp.ImpreciseDirichlet(2)]
)
def test_bounds_of_an_awkward_circuit(local_set, leaves, device):
    circuit, X = awkward()
    credal = circuit.credal(local_set, leaves)
    np.testing.assert_allclose(
        list(credal.log_likelihood(X, device=device)), list(credal.log_likelihood(X)), rtol=1e-11, atol=1e-11
    )


@pytest.mark.parametrize("name", ["rat-tucker", "rat-uneven-tucker", "quad-graph", "per-class", "awkward"])
def test_gradients_match_differences(name, device):
    circuit, X = awkward() if name == "awkward" else learned(name)
    module = circuit.to_torch(None if name == "awkward" else "y", device, torch.float64)
    rows = module.encode(X[np.isfinite(circuit.log_likelihood(X)) & ~(abs(X) > 100).any(axis=1)])

    def loss():
        return module(rows).sum() if name == "awkward" else module.log_joint(rows).sin().sum()

    loss().backward()
    generator = torch.Generator().manual_seed(0)
    for parameter in filter(lambda parameter: parameter.requires_grad, module.parameters()):
        step = 1e-6 * torch.randn(parameter.shape, generator=generator).to(parameter)
        with torch.no_grad():
            parameter += step
            above = loss()
            parameter -= 2 * step
            difference = float(above - loss()) / 2
            parameter += step
        assert float((parameter.grad * step).sum()) == pytest.approx(difference, rel=1e-4, abs=1e-11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_impossible_tucker_layer_has_no_gradient(dtype, device):
    never, bits = cp.Categorical("a", [[1, 0], [1, 0]]), cp.Categorical("b", [[0.3, 0.7], [0.6, 0.4]])
    other = cp.Product([cp.Categorical("a", [0.5, 0.5]), cp.Categorical("b", [0.5, 0.5])])
    module = cp.Circuit(cp.Sum([cp.Sum([cp.Outer(never, bits)]), other])).to_torch(None, device, dtype)
    module(module.encode([[1, 0]])).sum().backward()
    # The root and the two leaves of the other branch each have the gradient (0.5, -0.5).
    gradients = torch.cat([own.grad.flatten() for own in module.parameters()]).abs().sort().values.cpu()
    np.testing.assert_allclose(gradients, [0] * 12 + [0.5] * 6, atol=1e-6)


def test_parameters_come_back_unchanged(device):
    circuit, _ = awkward()
    again = cp.Circuit.from_torch(circuit.to_torch(device=device, dtype=torch.float64))
    np.testing.assert_allclose(again.layout.parameters, circuit.layout.parameters, rtol=1e-12, atol=1e-14)


def test_any_optimiser_keeps_a_circuit(device):
    circuit, X = learned("quad-graph")
    module = circuit.to_torch(device=device)
    optimiser, rows = torch.optim.SGD(module.parameters(), lr=0.1), module.encode(X)
    for _ in range(5):
        optimiser.zero_grad()
        (-module(rows).mean()).backward()
        optimiser.step()
    logs = cp.Circuit.from_torch(module).log_likelihood(X)
    assert logs.sum() > circuit.log_likelihood(X).sum() and logs[0] == pytest.approx(0, abs=1e-12)
    np.testing.assert_allclose(module(rows).detach().cpu(), logs, atol=1e-4)


def test_small_folds_change_nothing(monkeypatch):
    circuit, X = learned("poon-domingos")
    whole = circuit.to_torch(dtype=torch.float64)
    monkeypatch.setattr("credalpc.deep.layers._FOLD_SIZE", {"cpu": 1})
    cut = circuit.to_torch(dtype=torch.float64)
    assert len(cut.layers.each) > len(whole.layers.each)
    torch.testing.assert_close(cut(cut.encode(X)), whole(whole.encode(X)))
    torch.testing.assert_close(*(torch.cat([p.flatten() for p in m.parameters()]) for m in (whole, cut)))


@pytest.mark.parametrize("threads", [1, 3])
def test_compiled_steps_agree_with_torchs(threads, monkeypatch):
    from credalpc.deep import fused, operations
    from credalpc.deep.folds import Edges
    from credalpc.deep.operations import Net

    monkeypatch.setattr(fused, "_LEAST_NUMBERS", 0)
    monkeypatch.setattr(fused, "workers", lambda: threads)
    torch.manual_seed(0)
    terms, logits = 30 * torch.randn(4, 7, 128), 5 * torch.randn(4, 5, 7)
    terms[0, :, 0] = terms[1, 2] = logits[2, 1, 3] = -torch.inf
    codes = torch.randint(9, (4, 1, 100)) * (torch.rand(4, 1, 100) < 0.6)
    codes[3, 0, :80] = 7
    edges = ([[0, 1, 2, 3], [0, 0, 2, 2]], [[1, 1, 3], [0, 1, 2]])
    links = [operations.Link(Edges(0, *np.array(pairs)), 4) for pairs in edges]
    network = [
        torch.randn(shape) / 2 for shape in ((6, 17), (6, 19), (2, 1, 6, 6), (2, 1, 6), (1, 9, 6), (1, 9))
    ]
    for fast, plain, inputs in (
        (fused.dense, operations.Dense.run, (torch.randn(4, 5, 7).mul(3).softmax(2), terms)),
        (lambda *net: fused.networks([Net(*net)])[0], lambda *net: Net(*net).outputs(), network),
        (fused.lookup, operations.Lookup.run, (logits[:1], codes)),
        (fused.lookup, operations.Lookup.run, (logits, codes)),
        (
            lambda *sources: fused.fetch((3, 7, 2, 64), links, sources),
            lambda *sources: operations.Fetch.run((3, 7, 2, 64), links, *sources),
            list(torch.randn(2, 4, 7, 2, 64)),
        ),
    ):
        results = []
        for step, dtype in ((fast, torch.float32), (plain, torch.float64)):
            given = [x.to(dtype, copy=True).requires_grad_() if x.is_floating_point() else x for x in inputs]
            for angles in given[:2] if inputs is network else ():
                angles.requires_grad_(False)
            logs = step(*given).add_(0)
            logs.backward(torch.arange(logs.numel()).view_as(logs).sin() * logs.isfinite())
            results.append([logs.double(), *(x.grad.double() for x in given if x.requires_grad)])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("name", ["quad-graph", "rat-tucker", "per-class"])
def test_running_again_in_stages_changes_nothing(name, monkeypatch):
    circuit, X = learned(name)

    def results():
        module = circuit.to_torch("y", dtype=torch.float64)
        rows = module.encode(X).requires_grad_()
        module.log_joint(rows).sin().sum().backward()
        gradients = [own.grad.flatten() for own in module.parameters() if own.requires_grad]
        return torch.cat(gradients), rows.grad, torch.tensor(module.counts([rows.detach()]))

    whole = results()
    for setting, value in (("_FOLD_SIZE", {"cpu": 4}), ("_STAGE_SIZE", {"cpu": 1}), ("_MOST_KEPT", 0)):
        monkeypatch.setattr(f"credalpc.deep.layers.{setting}", value)
    torch.testing.assert_close(results(), whole, equal_nan=True)


def test_repeated_queries_follow_their_rows_and_sets(device):
    # On a GPU the later calls of each kind replay a recording.
    circuit, X = learned("quad-graph")
    for model in (circuit, *(circuit.credal(cp.Contamination(level)) for level in (0.1, 0.3)), circuit):
        for rows in [X[start : start + size] for size in (4, 7) for start in range(6)]:
            found = model.log_likelihood(rows, device=device)
            np.testing.assert_allclose(list(found), list(model.log_likelihood(rows)), atol=1e-10)


@pytest.mark.parametrize(("least", "tolerance"), [(0.1, 1e-6), (1e-40, 1e-12)])
def test_single_precision_only_where_it_is_safe(least, tolerance, monkeypatch, device):
    monkeypatch.setattr("credalpc.deep.queries._MANY_PARAMETERS", 0)
    circuit = cp.Circuit(cp.Sum([cp.Indicator("a", [0, 1])], [least, 1 - least]))
    assert circuit.log_likelihood([[0]], device=device) == pytest.approx(np.log(least), rel=tolerance)


@pytest.mark.parametrize("name", [*STRUCTURES, "awkward"])
def test_a_query_can_be_recorded_as_a_graph(name, monkeypatch):
    """A recording may neither read a value back, which the meta device refuses, nor take a host's tensor."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    from credalpc.deep import layers, queries

    class OnTheDevice(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            tensors = [item for item in tree_leaves((arguments, keywords)) if torch.is_tensor(item)]
            assert all(tensor.is_meta or not tensor.ndim for tensor in tensors), operation
            return operation(*arguments, **keywords or {})

    for sizes in layers._FOLD_SIZE, layers._STAGE_SIZE, queries._BATCH_NUMBERS:
        monkeypatch.setitem(sizes, "meta", sizes["cuda"])
    monkeypatch.setattr("credalpc.deep.module.device_of", torch.device)
    circuit, X = awkward() if name == "awkward" else learned(name)
    server = queries._Server(circuit.layout, torch.device("meta"), torch.float64)
    server.bounds(dial_table(circuit.layout, "contamination", True), 0.1, Rows.of(X[:0]))
    batch = torch.tensor(X, device="meta")
    with torch.no_grad(), OnTheDevice():
        assert server._passes([None, *server._ends], batch).shape == (3, len(X))


def test_a_deep_chain():
    node = cp.Gaussian("x")
    for _ in range(1500):
        node = cp.Sum([node])
    assert cp.Circuit(node).log_likelihood([[0.0]], device="cpu") == pytest.approx(-0.9189385)


def test_refusals_name_the_cause():
    circuit, X = awkward()
    with pytest.raises(ValueError, match="no device 'cuda:99'"):
        circuit.log_likelihood(X, device="cuda:99")
    with pytest.raises(ValueError, match="not 'gpu'"):
        circuit.to_torch(device="gpu")
    with pytest.raises(cp.IntractableError, match="TotalVariation"):
        circuit.credal(cp.TotalVariation(0.1)).log_likelihood(X, device="cpu")
    with pytest.raises(cp.DataError, match="soft evidence"):
        circuit.log_likelihood(X, soft={"x": cp.Window(1)}, device="cpu")
    with pytest.raises(cp.DataError, match=r"shape \(n, 5\)"):
        circuit.to_torch()(torch.zeros(3, 4))
    with pytest.raises(cp.DataError, match="'x' has none"):
        circuit.to_torch("x")
    with pytest.raises(cp.IntractableError, match="MultivariateGaussian"):
        cp.Circuit(cp.MultivariateGaussian(["u", "v"], [0, 0], np.eye(2))).to_torch()


def test_gradients_reach_the_cells_past_fixed_stages(monkeypatch):
    for setting, value in (("_FOLD_SIZE", {"cpu": 0}), ("_STAGE_SIZE", {"cpu": 0}), ("_MOST_KEPT", 0)):
        monkeypatch.setattr(f"credalpc.deep.layers.{setting}", value)
    module = cp.Circuit(cp.Product([cp.Gaussian("x", 1, 2), cp.Categorical("a", [0.5, 0.5])])).to_torch()
    rows = module.requires_grad_(False).encode([[3.0, 1.0]]).requires_grad_()
    module(rows).sum().backward()
    np.testing.assert_allclose(rows.grad, [[-0.5, 0]], atol=1e-6)


def test_gradients_reach_the_cells(device):
    module = cp.Circuit(cp.Product([cp.Gaussian("x", 1, 2), cp.Poisson("n", 2)])).to_torch(device=device)
    rows = module.encode([[3.0, 1.0], [np.nan, np.nan]]).requires_grad_()
    module(rows).sum().backward()
    np.testing.assert_allclose(rows.grad[:, 0].cpu(), [-0.5, 0], atol=1e-6)
