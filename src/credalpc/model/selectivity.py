"""Whether the terms of every sum exclude each other, which makes the most probable state exact."""

from itertools import pairwise

import numpy as np

from credalpc.model.layout import LEAF, MIX, OUTER, PRODUCT, Layout
from credalpc.model.leaves.categorical import Categorical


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
