"""How large a circuit is."""

from typing import cast

from credalpc.model.layout import LEAF, MIX, SUM, Layout
from credalpc.model.leaves.categorical import Indicator
from credalpc.model.leaves.nested import Nested


def plain_sizes(layout: Layout) -> dict[str, int]:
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
