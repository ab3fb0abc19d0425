"""From node objects to a checked layout."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable
from credalpc.errors import CircuitError
from credalpc.model.checks import checked
from credalpc.model.layout import INNER_KINDS, MOST_UNITS, Layout, spans
from credalpc.model.leaves.base import Leaf, as_variable
from credalpc.model.leaves.categorical import Categorical, Indicator
from credalpc.model.leaves.families import FAMILIES
from credalpc.model.nodes import Mix, Node, Outer, Product, Sum, in_order, numbers
from credalpc.model.sets import ROUNDING, TOLERANCE


def _variables(leaves: list[Leaf], order: Sequence[str | Variable] | None) -> tuple[Variable, ...]:
    """Settle each variable's kind and categories. A bare name yields to a leaf that says more."""
    found = {variable.name: variable for variable in map(as_variable, order or ())}
    indicators = defaultdict(list)
    for leaf in leaves:
        if isinstance(leaf, Indicator):
            indicators[leaf.variables[0].name].append(leaf)
        for variable in leaf.variables:
            known = found.get(variable.name)
            if known is None and order is not None:
                raise CircuitError(
                    f"{leaf!r} is over {variable.name!r}, which is not among the variables given"
                )
            if known is None or known.kind == "number":
                found[variable.name] = variable
            elif variable is not known and variable.kind != "number" and variable != known:
                raise CircuitError(
                    f"{leaf!r} has the categories {variable.categories[:10]}, but another leaf on "
                    f"{variable.name!r} has {known.categories[:10]}"
                )
    for name, group in indicators.items():
        if not found[name].categories:
            found[name] = Indicator.implied(name, group)
    if order is not None and len(order) != len(found):
        raise CircuitError("a variable is given twice")
    return tuple(found.values())


def _starts(parts: Sequence[Any]) -> Ints:
    return np.cumsum([0, *map(len, parts)], dtype=np.int64)


def _counts(nodes: list[Node]) -> Floats:
    counts: list[float] = []
    for node in nodes:
        if node.count is None or isinstance(node.count, (int, float)):
            counts += [math.nan if node.count is None else node.count] * node.width
            continue
        own = numbers(node.count, f"the count of {node!r}").ravel().tolist()
        if len(own) not in (1, node.width):
            raise CircuitError(f"{node!r} needs one count, or one for each of its {node.width} units")
        counts += own * (node.width // len(own))
    return np.array(counts, dtype=np.float64)


def _normalized(nodes: list[Node], parameters: list[Floats]) -> list[Floats]:
    """Weights that sum to 1 at every node and give the same distribution: each node's total moves upward."""
    log_totals: dict[int, Floats] = {}
    result = []
    for node, own in zip(nodes, parameters, strict=True):
        below = [log_totals[id(child)] for child in node.children]
        log_total = np.zeros(node.width)
        if isinstance(node, (Product, Outer)):
            log_total = np.add.outer(*below).ravel() if isinstance(node, Outer) else np.sum(below, axis=0)
        elif isinstance(node, (Sum, Mix, Categorical)):
            rows = own.reshape(node.width, -1)
            if not (np.isfinite(rows) & (rows >= 0)).all() or not rows.any(axis=1).all():
                raise CircuitError(f"the weights of {node!r} must be finite, non-negative and not all zero")
            shift = (
                (np.column_stack(below) if isinstance(node, Mix) else np.concatenate(below)) if below else 0.0
            )
            with np.errstate(divide="ignore"):
                logs = np.log(rows) + shift
            log_total = np.logaddexp.reduce(logs, axis=1)
            own = np.exp(logs - log_total[:, np.newaxis]).ravel()
        log_totals[id(node)] = log_total
        result.append(own)
    return result


def freeze(root: Node, order: Sequence[str | Variable] | None = None, normalize: bool = False) -> Layout:
    """Check the circuit under a root and copy it into flat arrays."""
    if not isinstance(root, Node):
        raise CircuitError(f"a circuit is built from a node, such as a Sum or a Product, not {root!r}")
    nodes = in_order(root)
    if (units := sum(node.width for node in nodes)) > MOST_UNITS:
        raise CircuitError(f"the circuit has {units:,} units; the limit is {MOST_UNITS:,}")
    leaves = [node for node in nodes if isinstance(node, Leaf)]
    variables = _variables(leaves, order)
    column = {variable.name: index for index, variable in enumerate(variables)}
    place = {id(node): block for block, node in enumerate(nodes)}
    families = tuple(dict.fromkeys(map(type, leaves)))
    kind_of: dict[type, int] = {kind: index for index, kind in enumerate((*INNER_KINDS, *families))}
    links = [
        [column[v.name] for v in node.variables]
        if isinstance(node, Leaf)
        else [place[id(c)] for c in node.children]
        for node in nodes
    ]
    parameters = [
        node.one_hot(variables[links[block][0]]) if isinstance(node, Indicator) else node.parameters
        for block, node in enumerate(nodes)
    ]
    structures = [node.structure if isinstance(node, Leaf) else Leaf.structure for node in nodes]
    layout = Layout(
        variables=variables,
        families=families,
        kinds=np.array([next(kind_of[t] for t in type(node).__mro__ if t in kind_of) for node in nodes]),
        widths=np.array([node.width for node in nodes], dtype=np.int64),
        link_start=_starts(links),
        links=np.array([link for own in links for link in own], dtype=np.int64),
        parameter_start=_starts(parameters),
        parameters=np.concatenate(parameters, dtype=np.float64),
        structure_start=_starts(structures),
        structure=np.concatenate(structures, dtype=np.int32),
        counts=_counts(nodes),
        names={block: str(node.name) for block, node in enumerate(nodes) if node.name is not None},
        objects={
            place[id(leaf)]: leaf for leaf in leaves if FAMILIES.get(type(leaf).__name__) is not type(leaf)
        },
        stated={block: node.imprecision for block, node in enumerate(nodes) if node.imprecision is not None},
    )
    if normalize:
        # The structure is checked first, under equal weights, since normalising relies on it.
        equal = [
            np.full(len(own), node.width / len(own)) if _has_weights(node) else own
            for node, own in zip(nodes, parameters, strict=True)
        ]
        checked(replace(layout, parameters=np.concatenate(equal)))
        layout = replace(layout, parameters=np.concatenate(_normalized(nodes, parameters)))
    _rescale(layout, np.flatnonzero([_has_weights(node) for node in nodes]))
    return checked(layout)


def _rescale(layout: Layout, blocks: Ints) -> None:
    """Make rounded weights sum to 1: an error of 1e-7 would move the mean of a date by minutes."""
    widths, starts = layout.widths[blocks], layout.parameter_start[blocks]
    sizes = layout.parameter_start[blocks + 1] - starts
    if len(blocks) and sizes.all() and not (sizes % widths).any():
        terms = np.repeat(sizes // widths, widths)
        firsts = np.repeat(starts, widths) + spans(np.zeros_like(widths), widths) * terms
        # Summed in place, between each row's two ends, since a deep circuit's weights are many to copy.
        ends = np.column_stack([firsts, firsts + terms]).ravel()
        with np.errstate(invalid="ignore", over="ignore"):
            totals = np.add.reduceat(layout.parameters, ends[ends < len(layout.parameters)])[::2]
        rounded = (abs(totals - 1) > ROUNDING) & (abs(totals - 1) <= TOLERANCE)
        if rounded.any():
            layout.parameters[spans(firsts[rounded], terms[rounded])] /= totals[rounded].repeat(
                terms[rounded]
            )


def _has_weights(node: Node) -> bool:
    return isinstance(node, (Sum, Mix, Categorical)) and not isinstance(node, Indicator)
