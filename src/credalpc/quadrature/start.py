"""The weights with which an integral circuit's networks start."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats
from credalpc.quadrature.rules import Domain
from credalpc.quadrature.skeleton import Network

Weights = dict[str, NDArray[Any]]

# At a linear layer's usual scale the tanh units start almost linear, and sharp integrands take long to form.
_TRUNK_GAIN = 8.0
# Where a starting function is fitted, as shares of the domain, and the penalty that keeps its head small.
_PLACES, _RIDGE = np.linspace(0, 1, 64), 0.01


def random_weights(network: Network, deviation: float, rng: np.random.Generator) -> Weights:
    """Normal frequencies and uniform weights. The functions of a network start equal."""
    arrays, limit = {}, 1 / math.sqrt(network.width)
    for name, shape in network._replace(sharing="full").shapes.items():
        arrays[name] = (
            rng.normal(0, deviation, shape) if name == "frequencies" else rng.uniform(-limit, limit, shape)
        )
    arrays["weights"] *= _TRUNK_GAIN
    return _for_each_function(network, arrays)


def brightness(network: Network, weights: Weights, domain: Domain, shares: Floats) -> Weights:
    """Leaves whose latent variable runs from the darkest level to the brightest, slowly where levels are common."""
    roots = np.sqrt(shares)
    levels = (roots.cumsum() - roots / 2) / roots.sum()
    return _fitted(network, weights, domain, np.log(shares * (_bump(_PLACES[:, None] - levels, 0.05) + 1e-3)))


def persistence(network: Network, weights: Weights, domain: Domain) -> Weights:
    """Integrands under which the inner latent variable tends to stay near the outer one."""
    integrand = _bump(_PLACES[:, None] - _PLACES, 0.06) + 0.03
    return _fitted(network, weights, domain, np.log(np.expm1(integrand)).reshape(-1, 1))


def _bump(distances: Floats, deviation: float) -> Floats:
    return np.asarray(np.exp(-0.5 * (distances / deviation) ** 2))


def _fitted(network: Network, weights: Weights, domain: Domain, outputs: Floats) -> Weights:
    """The same trunk, with heads that come close to these outputs on every combination of the places."""
    axes = np.meshgrid(*[np.interp(_PLACES, (0, 1), domain)] * network.inputs, indexing="ij")
    angles = 2 * math.pi * np.column_stack([axis.ravel() for axis in axes]) @ weights["frequencies"].T
    hidden = np.hstack([np.cos(angles), np.sin(angles)])
    for layer, biases in zip(weights["weights"], weights["biases"], strict=True):
        hidden = np.tanh(hidden @ layer[0].T + biases[0])
    centre = hidden.mean(axis=0)
    hidden -= centre
    heads = np.linalg.solve(
        hidden.T @ hidden + _RIDGE * len(hidden) * np.eye(network.width), hidden.T @ outputs
    )
    # Rounded, so that the start, by which a checkpoint is recognised, does not depend on the order of additions.
    arrays = {
        "head_weights": heads.T.round(4),
        "head_biases": (outputs.mean(axis=0) - centre @ heads).round(4),
    }
    return _for_each_function(network, weights | {name: own[None] for name, own in arrays.items()})


def _for_each_function(network: Network, arrays: Weights) -> Weights:
    return {
        name: np.tile(arrays[name].astype(np.float32), np.floor_divide(shape, arrays[name].shape))
        for name, shape in network.shapes.items()
    }
