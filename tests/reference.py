"""Slow, obvious references: recursion over node objects, and enumeration of every vertex."""

import itertools
import math

import numpy as np
from scipy import integrate, stats

import credalpc as cp
from credalpc.model.nodes import in_order

SIZES = {"A": 2, "B": 3, "Y": 3}


def random_root(rng, variables=("A", "B", "Y", "G"), share=0.6, most_sums=5, zeros=False):
    """A small random circuit over categorical A, B and Y and Gaussian G. ``share`` makes it a DAG."""

    def weights(count):
        values = rng.dirichlet(np.ones(count))
        if zeros and rng.random() < 0.3:
            values[rng.integers(count)] = 0
        return values / values.sum()

    def term(scope):
        if len(scope) > 1:
            order = rng.permutation(scope).tolist() if rng.random() < 0.15 else scope
            cut = len(scope) // 2 if rng.random() < 0.7 else rng.integers(1, len(scope))
            return cp.Product([build(tuple(sorted(part))) for part in (order[:cut], order[cut:])])
        if scope[0] in SIZES:
            return cp.Categorical(scope[0], weights(SIZES[scope[0]]), count=3)
        return cp.Gaussian(scope[0], rng.normal(), rng.uniform(0.5, 2), count=3)

    def build(scope):
        # Only mixtures are worth sharing, and one that holds the class less so: it decides nothing.
        if made.get(scope) and rng.random() < share * (0.4 if "Y" in scope else 1):
            return made[scope][rng.integers(len(made[scope]))]
        if len(scope) < len(variables) and rng.random() < (0.5 if len(scope) > 1 else 0.85):
            return term(scope)
        count = 2 + (rng.random() < 0.2)
        node = cp.Sum([term(scope) for _ in range(count)], weights(count), count=float(rng.integers(1, 9)))
        made.setdefault(scope, []).append(node)
        return node

    while True:
        made = {}
        root = build(tuple(sorted(variables)))
        if 2 <= len(sums_of(root)) <= most_sums:
            return root


def sums_of(root):
    return [node for node in in_order(root) if isinstance(node, cp.Sum)]


def _gaussian(mean, std, factor):
    """``factor`` is None, an observed value, or ``(power, low, high)``."""
    if factor is None or np.isscalar(factor):
        return 1.0 if factor is None else stats.norm.pdf(factor, mean, std)
    power, low, high = factor
    low, high = max(low, mean - 14 * std), min(high, mean + 14 * std)
    return integrate.quad(lambda x: x**power * stats.norm.pdf(x, mean, std), low, high, epsabs=1e-13)[0]


def value(root, factors, members=None):
    """The expectation of a product of factors, for each member. ``members`` maps id(node) to parameter rows."""
    members, values = members or {}, {}
    for node in in_order(root):
        rows = members.get(id(node), node.parameters[np.newaxis])
        below = [values[id(child)] for child in node.children]
        if isinstance(node, cp.Sum):
            result = sum(rows[:, j] * child for j, child in enumerate(below))
        elif isinstance(node, cp.Product):
            result = math.prod(below)
        elif isinstance(node, cp.Categorical):
            result = rows @ np.asarray(
                factors.get(node.variables[0].name, np.ones(rows.shape[1])), dtype=float
            )
        else:
            distinct, inverse = np.unique(rows, axis=0, return_inverse=True)
            factor = factors.get(node.variables[0].name)
            result = np.array([_gaussian(*row, factor) for row in distinct])[inverse.ravel()]
        values[id(node)] = result
    return values[id(root)]


def contaminated(weights, epsilon):
    return (1 - epsilon) * weights + epsilon * np.eye(len(weights))


def every_member(nodes, vertices):
    """All combinations of ``vertices(node)``, as `value` takes them."""
    options = [np.asarray(vertices(node)) for node in nodes]
    picks = np.array(list(itertools.product(*(range(len(option)) for option in options))))
    return {
        id(node): option[picks[:, j]] for j, (node, option) in enumerate(zip(nodes, options, strict=True))
    }


def contaminated_members(root, epsilon):
    return every_member(sums_of(root), lambda node: contaminated(node.parameters, epsilon))


def polytope_vertices(A, b):
    """The weights at which enough of ``A @ w <= b`` and ``w >= 0`` are tight."""
    size = A.shape[1]
    A, b = np.vstack([A, -np.eye(size)]), np.concatenate([b, np.zeros(size)])
    points = []
    for tight in map(list, itertools.combinations(range(len(A)), size - 1)):
        system = np.vstack([A[tight], np.ones(size)])
        if abs(np.linalg.det(system)) > 1e-9:
            point = np.linalg.solve(system, [*b[tight], 1])
            if (A @ point <= b + 1e-12).all():
                points.append(np.where(point > 1e-14, point, 0.0))
    return np.array(points)[np.unique(np.round(points, 11), axis=0, return_index=True)[1]]


def observed(given):
    """Observed values as factors."""
    return {name: np.eye(SIZES[name])[cell] if name in SIZES else cell for name, cell in given.items()}


def conditional(root, factors, given, members=None):
    """The conditional expectation under each member that allows the evidence."""
    evidence = value(root, observed(given), members)
    return value(root, {**observed(given), **factors}, members)[evidence > 0] / evidence[evidence > 0]


def joints(root, given, members=None):
    """The probability of the evidence with each class of Y, a row for each member."""
    return np.column_stack([value(root, observed({**given, "Y": y}), members) for y in range(SIZES["Y"])])


def undominated(root, given, members, costs=None):
    costs = 1 - np.eye(SIZES["Y"]) if costs is None else costs
    joint, classes = joints(root, given, members), range(SIZES["Y"])
    return [not any((joint @ (costs[:, b] - costs[:, a])).min() > 0 for a in classes) for b in classes]


def first_level(holds):
    """The lowest level at which a condition holds, by bisection, or infinity."""
    if not holds(1.0):
        return math.inf
    low, high = 0.0, 1.0
    for _ in range(40):
        low, high = (low, (low + high) / 2) if holds((low + high) / 2) else ((low + high) / 2, high)
    return high
