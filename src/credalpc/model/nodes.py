"""The objects from which a circuit is built. Each is a block of ``width`` units over one scope."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from credalpc.arrays import Floats
from credalpc.errors import CircuitError
from credalpc.model.sets import LocalSet


def numbers(values: Any, what: str) -> Floats:
    """A new float array, or an error that says what it was meant to be."""
    try:
        return np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise CircuitError(f"{what} must be numbers, not {values!r}") from error


class Node:
    """A block of units. A node given to several parents is shared by them.

    Attributes
    ----------
    parameters : float array
        Flat, unit after unit.
    count : float, array or None
        How many training rows each unit saw, for the imprecise Dirichlet model.
    imprecision : LocalSet or None
        The local set stated for this node.
    """

    children: list["Node"]
    width: int = 1
    name: str | None = None
    parameters: Floats = np.empty(0)
    count: ArrayLike | None = None
    imprecision: LocalSet | None = None

    def __repr__(self) -> str:
        details = [repr(self.name)] * (self.name is not None) + [f"{len(self.children)} children"]
        return f"{type(self).__name__}({', '.join(details + [f'width={self.width}'] * (self.width > 1))})"


def in_order(root: Node) -> list[Node]:
    """Each node under the root once, depth first, children before parents."""
    order: list[Node] = []
    done: dict[int, bool] = {id(root): False}
    stack = [(root, iter(root.children))]
    while stack:
        node, children = stack[-1]
        for child in children:
            if id(child) not in done:
                done[id(child)] = False
                stack.append((child, iter(child.children)))
                break
            if not done[id(child)]:
                raise CircuitError(f"{child!r} is among its own descendants: a circuit cannot have a cycle")
        else:
            done[id(node)] = True
            order.append(stack.pop()[0])
    return order


class Inner(Node):
    """A node with children."""

    def __init__(self, children: Iterable[Node], name: str | None) -> None:
        if not isinstance(children, Iterable):
            raise CircuitError(f"{type(self).__name__} takes its children as one list, not {children!r}")
        self.children, self.name = list(children), name
        if not self.children:
            raise CircuitError(f"{self!r} needs at least one child")
        for child in self.children:
            if not isinstance(child, Node):
                raise CircuitError(f"the children of {self!r} must be nodes, not {child!r}")
        self.width = self.children[0].width

    def __reduce__(self) -> Any:
        # As a flat list, since pickle and copy would otherwise recurse once per level.
        nodes = in_order(self)
        place = {id(node): index for index, node in enumerate(nodes)}
        flat = [(type(n), {**vars(n), "children": [place[id(child)] for child in n.children]}) for n in nodes]
        return _unflatten, (flat,)


def _unflatten(flat: list[tuple[type[Node], dict[str, Any]]]) -> Node:
    nodes: list[Node] = []
    for kind, state in flat:
        nodes.append(kind.__new__(kind))
        vars(nodes[-1]).update(state, children=[nodes[index] for index in state["children"]])
    return nodes[-1]


class Product(Inner):
    """The product of children over different variables, unit by unit."""

    def __init__(self, children: Iterable[Node], name: str | None = None) -> None:
        super().__init__(children, name)


class Outer(Inner):
    """The product of every unit of ``left`` with every unit of ``right``; the right index runs fastest."""

    def __init__(self, left: Node, right: Node, name: str | None = None) -> None:
        super().__init__([left, right], name)
        self.width = left.width * right.width


def weight_rows(weights: ArrayLike | LocalSet, terms: int | None, owner: object) -> Floats:
    """Weights as a matrix with a row per unit. A set in their place is represented by one of its members."""
    if isinstance(weights, LocalSet):
        try:
            return weights.member(terms)[np.newaxis]
        except ValueError as error:
            raise CircuitError(f"{owner}: {error}") from error
    rows = np.atleast_2d(numbers(weights, f"the weights of {owner}"))
    if rows.ndim > 2 or rows.size == 0 or rows.shape[1] != (terms or rows.shape[1]):
        raise CircuitError(
            f"{owner} needs {terms or 'some'} weights for each unit, not shape {np.shape(weights)}"
        )
    return rows


def stated_set(weights: object, imprecision: LocalSet | None, owner: object) -> LocalSet | None:
    """The one set that a node is given, in place of its weights or around them."""
    if isinstance(weights, LocalSet) and imprecision is not None:
        raise CircuitError(f"{owner} has a set for its weights, and cannot have imprecision= as well")
    return weights if isinstance(weights, LocalSet) else imprecision


class _Weighted(Inner):
    def __init__(
        self,
        children: Iterable[Node],
        weights: ArrayLike | LocalSet | None = None,
        count: ArrayLike | None = None,
        name: str | None = None,
        imprecision: LocalSet | None = None,
    ) -> None:
        super().__init__(children, name)
        terms, units = self._shape()
        rows = weight_rows(np.full(terms, 1 / terms) if weights is None else weights, terms, self)
        rows = np.tile(rows, (units, 1)) if len(rows) == 1 and units > 1 else rows
        self.width, self.parameters, self.count = len(rows), rows.ravel(), count
        self.imprecision = stated_set(weights, imprecision, self)

    def _shape(self) -> tuple[int, int]:
        """The number of terms, and the number of units that one row of weights stands for."""
        raise NotImplementedError

    @property
    def weights(self) -> Floats:
        """A row of weights per unit."""
        return self.parameters.reshape(self.width, -1)


class Sum(_Weighted):
    """A mixture of children over the same variables.

    Parameters
    ----------
    children : nodes
        All their units, in order, are the terms.
    weights : (terms,) or (width, terms) array, or LocalSet
        Each row sums to 1. Equal by default. A set such as `Intervals` makes the node imprecise.
    count : float or (width,) array, optional
        The training rows that reached the node, for `ImpreciseDirichlet`.
    name : str, optional
        Used in errors and drawings, and to give this node its own `Contamination`.
    imprecision : LocalSet, optional
        A set around the weights, such as ``Contamination(0.1)``.
    """

    def _shape(self) -> tuple[int, int]:
        return sum(child.width for child in self.children), 1


class Mix(_Weighted):
    """A sum whose unit k mixes unit k of each child. ``weights`` is ``(width, children)``; see `Sum`."""

    def _shape(self) -> tuple[int, int]:
        return len(self.children), self.children[0].width
