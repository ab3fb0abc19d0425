"""What the shape of a circuit says about a query before any row is seen."""

from itertools import pairwise
from typing import Any, cast

import numpy as np

from credalpc.model.layout import LEAF, MIX, OUTER, PRODUCT, SUM, Layout
from credalpc.model.leaves.categorical import Categorical, Indicator
from credalpc.model.leaves.nested import Nested
from credalpc.queries.query import Shape
from credalpc.queries.settable import SetTable, has_weights

_ANY_END = -1


def always_exact(table: SetTable, shape: Shape) -> bool:
    """Whether no row can ask an imprecise unit for both of its ends.

    Walks down, labelling each block with what decides the end that it is asked for. A sum passes its own
    label on, and so does a product to its one signed child, whose sign decides for the other children.
    """
    layout, signed = table.layout, shape.signed | shape.split
    if not table.sets or not signed:
        return True
    if shape.target is None and shape.split:
        # The numerator and the evidence are evaluated apart, so they must not share an imprecise sum.
        for block in table.sets:
            touched = layout.scopes[block] & shape.split
            if (
                touched
                and has_weights(layout, block)
                and (touched != shape.split or layout.kind_list[block] >= LEAF)
            ):
                return False
        if shape.split.bit_count() > 1:
            return False
    labels = {len(layout.kinds) - 1: 0}
    names: dict[Any, int] = {}
    for block in reversed(range(len(layout.kinds))):
        kind, label, children = layout.kind_list[block], labels[block], layout.children[block]
        if label == _ANY_END and block in table.sets:
            return False
        deciders = [c for c in children if layout.scopes[c] & signed] if kind in (PRODUCT, OUTER) else []
        for child in children if kind < LEAF else ():
            own = label
            if deciders and deciders != [child] and label != _ANY_END:
                single = len(deciders) == 1
                width = layout.width_list[deciders[0] if single else block]
                own = (
                    _ANY_END
                    if width > 1
                    else names.setdefault(
                        (label, deciders[0]) if single else (block, child, None), len(names) + 1
                    )
                )
            labels[child] = own if labels.get(child, own) == own else _ANY_END
    return True


def is_selective(layout: Layout) -> bool:
    """Whether each sum is seen to have at most one term that is not zero, in every complete state.

    Two terms are seen to exclude each other if they allow no common category of some variable.
    """
    offsets = np.cumsum([0, *(len(variable.categories) for variable in layout.variables)]).tolist()
    fields = [((1 << stop) - (1 << start)) for start, stop in pairwise(offsets)]
    # Each unit's ruled-out categories, as the bits of a number.
    barred: list[list[int]] = []
    for block, kind in enumerate(layout.kind_list):
        below = [barred[child] for child in layout.children[block]] if kind < LEAF else []
        if kind >= LEAF:
            barred.append(_barred_by_leaf(layout, block, offsets))
        elif kind == OUTER:
            barred.append([left | right for left in below[0] for right in below[1]])
        elif kind == PRODUCT:
            barred.append([sum(unit) for unit in zip(*below, strict=True)])
        else:
            barred.append([])
            for k, weights in enumerate(layout.weights(block)):
                terms = (
                    [child[k] for child in below] if kind == MIX else [u for child in below for u in child]
                )
                terms = [term for term, weight in zip(terms, weights, strict=True) if weight > 0]
                common = terms[0]
                for index, term in enumerate(terms):
                    common &= term
                    if not all(any(f and (term | other) & f == f for f in fields) for other in terms[:index]):
                        return False
                barred[-1].append(common)
    return True


def _barred_by_leaf(layout: Layout, block: int, offsets: list[int]) -> list[int]:
    if not issubclass(layout.family(block), Categorical):
        return [0] * layout.width_list[block]
    start = offsets[layout.children[block][0]]
    return [
        sum(1 << (start + code) for code in np.flatnonzero(row == 0).tolist())
        for row in layout.weights(block)
    ]


def statistics(layout: Layout) -> dict[str, int]:
    """Counts of the circuit written out in plain nodes."""
    counts = dict.fromkeys(("variables", "nodes", "sums", "products", "leaves", "edges", "parameters"), 0)
    for block, kind in enumerate(layout.kind_list):
        width, size = layout.width_list[block], layout.own_parameters(block).size
        if kind >= LEAF and issubclass(layout.family(block), Nested):
            own = cast(Nested, layout.leaf(block)).plain_counts()
        elif kind >= LEAF:
            own = {"leaves": width, "parameters": 0 if layout.family(block) is Indicator else size}
        elif kind in (SUM, MIX):
            own = {"sums": width, "edges": size, "parameters": size}
        else:
            own = {"products": width, "edges": width * len(layout.children[block])}
        for name, count in own.items():
            counts[name] += count
    nodes = counts["sums"] + counts["products"] + counts["leaves"]
    return {**counts, "variables": len(layout.variables), "nodes": nodes}


def is_exact_for(table: SetTable, variable: int) -> bool:
    """Whether one pass is exact for every function of one variable, given values of the others."""
    layout = table.layout
    for block in table.sets:
        # Such a leaf is bounded for each category, or for the function and the evidence, apart.
        if (
            layout.kind_list[block] >= LEAF
            and len(layout.children[block]) > 1
            and variable in layout.children[block]
            and not issubclass(layout.family(block), Nested)
        ):
            return False
    return always_exact(table, Shape(0, 0, 1 << variable, 0, variable))
