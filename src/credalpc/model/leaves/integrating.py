"""Integrals from 0 to 1, for the expectations that have no closed form."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from credalpc.arrays import Floats


@cache
def gauss_rule(nodes: int) -> tuple[Floats, Floats]:
    """The places and weights of Gauss's rule, which is exact for polynomials below the degree ``2 * nodes``."""
    places, weights = np.polynomial.legendre.leggauss(nodes)
    return (places + 1) / 2, weights / 2


def adaptive_integral(integrand: Callable[[float], Any], breaks: Floats | None = None) -> Any:
    """For a function that may jump."""
    from scipy.integrate import quad_vec

    return quad_vec(integrand, 0, 1, epsabs=1e-300, epsrel=1e-11, norm="max", points=breaks, limit=2000)[0]


def unit_integral(integrand: Callable[[Any], Floats], axes: int, nodes: int | None) -> Floats:
    """The integral of an array with so many axes: by Gauss's rule, or without nodes adaptively."""
    if nodes is None:
        return np.asarray(adaptive_integral(integrand))
    places, weights = gauss_rule(nodes)
    return np.tensordot(weights, integrand(places.reshape(-1, *[1] * axes)), 1)
