"""Integral circuits: their quadratures, networks, training and files."""

import itertools
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import credalpc as cp
from credalpc.cli.main import run
from credalpc.data.variables import Variable
from credalpc.formats.modelfile import read_container, write_container
from credalpc.quadrature.rules import grid
from credalpc.train.data import TrainingSet

RULES = ("trapezoid", "midpoint", "simpson", "gauss-legendre")
STATES = np.array(list(itertools.product((0.0, 1.0), repeat=6)))


def gaussian_tree():
    """u ~ N(0, 1); v | u ~ N(0.8 u, 0.6); w | u ~ N(-0.6 u, 0.8); each is observed with noise 0.5."""

    def reading(name):
        return lambda z: cp.Gaussian(name, z, 0.5)

    def child(name, slope, noise):
        return cp.Integral([reading(name)], lambda z, parent: stats.norm.logpdf(z, slope * parent, noise))

    root = cp.Integral([reading("a"), child("b", 0.8, 0.6), child("c", -0.6, 0.8)], stats.norm.logpdf)
    covariance = np.array([[1, 0.8, -0.6], [0.8, 1, -0.48], [-0.6, -0.48, 1]]) + 0.25 * np.eye(3)
    return root, stats.multivariate_normal(cov=covariance, seed=0)


@pytest.mark.parametrize("rule", RULES)
def test_a_gaussian_tree_is_matched_ever_more_closely(rule):
    root, exact = gaussian_tree()
    X = exact.rvs(100)
    errors = [
        abs(root.materialize(points, rule, (-8, 8)).log_likelihood(X) - exact.logpdf(X)).max()
        for points in (8, 16, 32, 64, 128)
    ]
    assert (np.diff(errors) < 0).all() or errors[-1] < 1e-12 > errors[-2]
    assert errors[-1] < 1e-10 and errors[0] > 0.1


@pytest.mark.parametrize("points", [4, 5])
@pytest.mark.parametrize(("rule", "degree"), list(zip(RULES, (1, 1, 2, 7), strict=True)))
def test_rules_integrate_polynomials(rule, degree, points):
    z, weights = grid(points, rule, (1, 3))
    assert (weights > 0).all()
    assert weights @ z**degree == pytest.approx((3 ** (degree + 1) - 1) / (degree + 1))


def test_contamination_tends_to_the_supremum_over_the_latent_variable():
    root = cp.Integral([lambda z: cp.Gaussian("x", z, 0.5)], stats.norm.logpdf, domain=(-8, 8))
    precise, peak = stats.norm.pdf(0.3, scale=1.25**0.5), stats.norm.pdf(0, scale=0.5)
    bounds = [
        root.materialize(n).credal(cp.Contamination(0.1)).log_likelihood([[0.3]]) for n in (33, 129, 2049)
    ]
    gaps = [0.9 * precise + 0.1 * peak - np.exp(bound.upper[0]) for bound in bounds]
    assert gaps[0] > gaps[1] > gaps[2] > 0 and gaps[2] < 1e-5
    assert np.exp(bounds[-1].lower[0]) == pytest.approx(0.9 * precise)


def initial(structure, **options):
    """An integral circuit over six bits, the last a class for `PerClass`, whose functions all differ."""
    pytest.importorskip("torch")
    variables = tuple(Variable(f"x{j}", "category", (0, 1)) for j in range(6))
    data, rng = TrainingSet(STATES, variables, options.pop("target", None)), np.random.default_rng(0)
    integral = cp.PIC(structure, width=8, **options).initial(data, rng)
    noisy = [
        {name: rng.normal(array).astype(np.float32) for name, array in own.items()}
        for own in integral.weights
    ]
    return replace(integral, weights=noisy)


@pytest.mark.parametrize("sharing", ["full", "composite", "none"])
@pytest.mark.parametrize(
    ("structure", "target"),
    [
        (cp.QuadTree((2, 3), 4), None),
        (cp.QuadGraph((2, 3), 4, leaves="binomial"), None),
        (cp.QuadGraph((2, 3), 4, layer="tucker"), None),
        (cp.PoonDomingos((2, 3), 4, layer="cp-t"), None),
        (cp.ConvSPN((2, 3), 4), None),
        (cp.ConvSPN((2, 3), 4, layer="tucker"), None),
        (cp.HCLT(4), 5),
        (cp.RatSPN(2, 2, 4, 7, layer="tucker"), 5),
        (cp.PerClass(cp.HCLT(4)), 5),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_quadrature_is_the_circuit_that_torch_trains(structure, target, sharing, device):
    integral = initial(structure, target=target, sharing=sharing, leaf_sharing=sharing)
    for points, rule in ((None, None), (3, "gauss-legendre")):
        logs = integral.materialize(points, rule).log_likelihood(STATES)
        module = integral.to_torch(points, rule, device=device)
        assert np.exp(logs).sum() == pytest.approx(1)
        np.testing.assert_allclose(module(module.encode(STATES)).detach().cpu(), logs, atol=1e-4)
        assert sum(p.numel() for p in module.parameters() if p.requires_grad) == integral.n_parameters


@pytest.mark.parametrize("layer", ["cp", "tucker"])
def test_weights_are_the_rule_times_the_network(layer):
    integral, (z, w) = initial(cp.RatSPN(2, 2, layer=layer)), grid(5, "simpson", (-0.5, 2))
    layout = integral.materialize(5, "simpson", (-0.5, 2)).layout
    for unit in integral.units:
        network, arrays = integral.networks[unit.network], integral.weights[unit.network]
        inputs = np.array(list(itertools.product(z, repeat=network.inputs)))
        angles = 2 * np.pi * inputs @ arrays["frequencies"].T
        hidden = np.hstack([np.cos(angles), np.sin(angles)])
        for weights, biases in zip(arrays["weights"], arrays["biases"], strict=True):
            hidden = np.tanh(hidden @ weights[0].T + biases[0])
        heads = np.logaddexp(0, hidden @ arrays["head_weights"][0].T + arrays["head_biases"][0]).T
        heads = heads.reshape(len(network.blocks), network.outputs, -1)[network.blocks.index(unit.block)]
        rule = w if layer == "cp" else np.outer(w, w).ravel()
        expected = np.hstack([head.reshape(-1, len(rule)) * rule for head in heads])
        assert len(expected) == 5 ** len(unit.given)
        np.testing.assert_allclose(layout.weights(unit.block), expected / expected.sum(axis=1, keepdims=True))


@pytest.mark.parametrize(("layer", "sharing"), [("cp", "full"), ("tucker", "composite"), ("cp", "none")])
def test_compiled_gradients_are_torchs(layer, sharing, monkeypatch):
    integral = initial(cp.QuadGraph((2, 3), 4, layer=layer), sharing=sharing)
    for setting in ("fused._LEAST_NUMBERS", "layers._MOST_KEPT"):
        monkeypatch.setattr(f"credalpc.deep.{setting}", 0)
    monkeypatch.setattr("credalpc.deep.layers._FOLD_SIZE", {"cpu": 4})
    monkeypatch.setattr("credalpc.deep.layers._STAGE_SIZE", {"cpu": 1})
    gradients = []
    for dtype in ("float32", "float64"):
        module = integral.to_torch(dtype=dtype)
        module(module.encode(STATES)).mean().backward()
        gradients.append(np.concatenate([own.grad for own in module.parameters()], axis=None))
    np.testing.assert_allclose(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("rule", "layer", "sharing"),
    list(zip(RULES, ("cp", "tucker") * 2, ("full", "composite", "none", "none"), strict=True)),
)
def test_each_kind_learns_and_resumes(rule, layer, sharing, tmp_path, device):
    rows = np.repeat(STATES[[0, -1]], 16, axis=0)
    structure = cp.PIC(cp.RatSPN(1, 1, 4, layer=layer), rule=rule, width=8, sharing=sharing)
    adam = cp.Adam(8, 16, 0.05, device=device, checkpoint=tmp_path)
    trained, resumed = (adam.fit(structure, rows, random_state=0) for _ in range(2))
    assert trained.log_likelihood(rows).mean() > -2
    np.testing.assert_array_equal(resumed.layout.parameters, trained.layout.parameters)
    again = trained.integral.materialize()
    np.testing.assert_allclose(again.log_likelihood(STATES), trained.log_likelihood(STATES), atol=1e-3)


def test_runs_that_differ_only_in_their_quadrature_or_features_share_a_folder(tmp_path):
    pytest.importorskip("torch")
    for options in ({}, {"rule": "midpoint"}, {"frequency": 3.0}):
        structure = cp.PIC(cp.HCLT(4), width=8, **options)
        kept, fresh = (
            cp.Adam(1, validation=0, checkpoint=folder).fit(structure, STATES[:20], random_state=0)
            for folder in (tmp_path, None)
        )
        np.testing.assert_array_equal(kept.layout.parameters, fresh.layout.parameters)


def test_a_loaded_state_brings_its_frequencies(device):
    integral = initial(cp.QuadTree((2, 3), 4))
    module = initial(cp.QuadTree((2, 3), 4), frequency=5.0).to_torch(device=device)
    module.load_state_dict(integral.to_torch().state_dict())
    logs = module(module.encode(STATES)).detach().cpu()
    np.testing.assert_allclose(logs, integral.materialize().log_likelihood(STATES), atol=1e-4)


def test_latent_variables_and_sharing():
    tree = initial(cp.HCLT(4))
    assert tree.n_latents == len(tree.units) == 6 and tree.units[-1].given == ()
    sizes = [initial(cp.QuadTree((2, 3)), sharing=s).n_parameters for s in ("full", "composite", "none")]
    assert sizes[0] < sizes[1] < sizes[2]


def test_more_points_settle_the_likelihood():
    integral = initial(cp.HCLT(), frequency=0.1)
    integral = replace(integral, weights=[{k: v / 3 for k, v in own.items()} for own in integral.weights])
    *coarse, fine = (integral.materialize(points).log_likelihood(STATES) for points in (4, 16, 64, 200))
    errors = [abs(logs - fine).max() for logs in coarse]
    assert errors[0] > errors[1] > errors[2] and errors[2] < 1e-3


def test_pixels_start_as_the_brightness_of_their_region():
    pytest.importorskip("torch")
    images = np.random.default_rng(0).integers(16, size=(50, 2, 2))
    quadrature = cp.PIC(cp.QuadTree(units=16), width=64).circuit(images, random_state=0)
    layout, (leaves, *_) = quadrature.layout, quadrature.integral.networks
    levels = layout.weights(leaves.blocks[0]) @ np.arange(16)
    inner = layout.weights(quadrature.integral.units[0].block) @ np.arange(16)
    assert min(np.corrcoef(means, np.arange(16))[0, 1] for means in (levels, inner)) > 0.8


def mixed_table(n=300):
    rng = np.random.default_rng(0)
    z = rng.normal(size=n)
    frame = pd.DataFrame({"a": 1e6 * rng.normal(z, 0.3), "b": rng.normal(z, 0.3), "fixed": 7.0})
    frame["c"] = np.where(rng.normal(z, 0.3) > 0, "up", "down")
    return frame.mask(rng.random(frame.shape) < 0.1), np.where(z > 0, "yes", "no")


def test_a_density_learns_a_mixed_table(device):
    X, _ = mixed_table()
    structure, training = cp.PIC(cp.HCLT(8), width=16), cp.Adam(15, 64, 0.02, device=device)
    density = cp.CircuitDensity(structure, training, random_state=0).fit(X[["a", "b", "c"]][:200])
    independent = cp.CircuitDensity(cp.NaiveBayes()).fit(X[["a", "b", "c"]][:200])
    test = X[["a", "b", "c"]][200:]
    assert density.score(test) > independent.score(test) + 0.5
    again = density.integral_.materialize(X=test)
    np.testing.assert_allclose(again.log_likelihood(test), density.score_samples(test), atol=1e-4)
    assert again.root().count == pytest.approx(100)
    assert not hasattr(independent, "integral_")


@pytest.fixture(scope="module")
def classifier():
    pytest.importorskip("torch")
    training = cp.Adam(8, 64, 0.02, discriminative=0.5)
    structure = cp.PerClass(cp.PIC(cp.HCLT(6), width=8))
    return cp.CredalClassifier(structure, training, "dirichlet", 0.5, random_state=0).fit(*mixed_table())


def test_a_classifier_has_robustness(classifier):
    X, y = mixed_table()
    right, robustness = classifier.predict(X) == y, classifier.robustness(X)
    assert right.mean() > 0.85 and np.median(robustness[right]) > np.median(robustness[~right])


def test_files_keep_the_networks_and_serve_without_torch(classifier, tmp_path):
    X, _ = mixed_table(5)
    classifier.save(tmp_path / "model")
    classifier.integral_.save(tmp_path / "networks")
    expected = classifier.integral_.materialize(9).layout.parameters
    copies = cp.load(tmp_path / "model").integral_, pickle.loads(pickle.dumps(classifier)).integral_
    for integral in (*copies, cp.load(tmp_path / "networks")):
        np.testing.assert_array_equal(integral.materialize(9).layout.parameters, expected)
    X.to_pickle(tmp_path / "rows")
    code = (
        "import sys, pandas, credalpc as cp; model = cp.load('model'); repr(model.integral_);"
        "print(*model.predict(pandas.read_pickle('rows')), 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout.split() == [*classifier.predict(X), "False"], result.stderr


def test_a_saved_quadrature_keeps_its_networks(classifier, tmp_path):
    classifier.circuit_.save(tmp_path / "circuit")
    loaded = cp.load(tmp_path / "circuit")
    np.testing.assert_array_equal(loaded.layout.parameters, classifier.circuit_.layout.parameters)
    found, expected = (
        own.materialize(9).layout.parameters for own in (loaded.integral, classifier.integral_)
    )
    np.testing.assert_array_equal(found, expected)
    assert run(["info", str(tmp_path / "circuit")]) == 0


def test_a_damaged_network_is_refused(classifier, tmp_path):
    classifier.integral_.save(tmp_path / "networks")
    contents, arrays = read_container(tmp_path / "networks")
    arrays["model/integral/0/biases"] = np.zeros(3)
    write_container(tmp_path / "networks", contents, arrays)
    with pytest.raises(cp.ModelFileError, match="network 0"):
        cp.load(tmp_path / "networks")


def test_the_command_line(tmp_path, capsys):
    pytest.importorskip("torch")
    X, y = mixed_table(60)
    X.assign(y=y).to_csv(table := str(tmp_path / "table.csv"), index=False)
    fit = [
        "fit",
        table,
        "--target",
        "y",
        "-o",
        str(tmp_path / "model"),
        "--structure",
        "PIC(HCLT(4), width=8)",
    ]
    assert run([*fit, "--training", "Adam(epochs=1, discriminative=1)"]) == 0
    assert run(["predict", str(tmp_path / "model"), table]) == 0
    cp.load(tmp_path / "model").integral_.save(tmp_path / "networks")
    assert run(["info", str(tmp_path / "networks")]) == 0
    assert run([*fit, "--training", "em"]) != 0
    assert "trained by Adam" in capsys.readouterr().err
    assert run([*fit, "--training", "sgd"]) != 0


@pytest.mark.parametrize(
    "bad",
    [
        {"structure": cp.LearnSPN()},
        {"points": 1},
        {"rule": "romberg"},
        {"domain": (1, 0)},
        {"width": 7},
        {"sharing": "some"},
        {"leaf_sharing": None},
        {"frequency": 0},
    ],
)
def test_bad_parameters_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        cp.CircuitDensity(cp.PIC(cp.HCLT()).set_params(**bad)).fit(STATES)
