"""Quadrature rules on an interval. All their weights are positive, so an integral becomes a mixture."""

import math
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from credalpc.arrays import Floats
from credalpc.recipes import check_whole

Rule = Literal["trapezoid", "midpoint", "simpson", "gauss-legendre"]
Domain = tuple[float, float]


class Grid(NamedTuple):
    """``weights @ f(points)`` stands for the integral of f."""

    points: Floats
    weights: Floats


def grid(points: int, rule: Rule, domain: Domain) -> Grid:
    """The points and weights of a rule."""
    if rule not in get_args(Rule):
        raise ValueError(f"rule must be one of {get_args(Rule)}, not {rule!r}")
    check_whole("points", points, least=2)
    low, high = check_domain(domain)
    if rule == "midpoint":
        places, weights = (np.arange(points) + 0.5) / points, np.full(points, 1 / points)
    elif rule == "gauss-legendre":
        roots, doubled = np.polynomial.legendre.leggauss(points)
        places, weights = (roots + 1) / 2, doubled / 2
    elif rule == "trapezoid":
        places = np.linspace(0, 1, points)
        weights = np.asarray(np.trapezoid(np.eye(points), x=places))
    else:
        from scipy.integrate import simpson

        places = np.linspace(0, 1, points)
        weights = simpson(np.eye(points), x=places)
    return Grid(low + (high - low) * places, (high - low) * weights)


def check_domain(domain: Any) -> Domain:
    try:
        low, high = map(float, domain)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"domain must be (low, high), finite and with low below high, not {domain!r}")
    return low, high
