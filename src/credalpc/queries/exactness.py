"""Whether the shape of a circuit makes one pass exact, before any row is seen."""

from typing import Any

from credalpc.model.layout import LEAF, OUTER, PRODUCT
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
