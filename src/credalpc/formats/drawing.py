"""Pictures of a circuit, as DOT text or drawn with matplotlib. Graphviz is not needed for either."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from credalpc.model.layout import LEAF, MIX, OUTER, PRODUCT, SUM, Layout
from credalpc.model.leaves.base import Leaf
from credalpc.model.leaves.categorical import Categorical, Indicator
from credalpc.model.leaves.gaussian import Gaussian
from credalpc.model.sets import Intervals

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Role = Literal["sum", "product", "leaf", "omitted"]

_SYMBOLS = {PRODUCT: "\u00d7", OUTER: "\u2297", SUM: "+", MIX: "+"}
_COLOURS: dict[Role, str] = {"sum": "#dbeafe", "product": "#fdebd0", "leaf": "#f3f4f6", "omitted": "#ffffff"}
_INK = "#374151"
_LONGEST_NAME = 22


@dataclass
class _Shape:
    role: Role
    label: str
    caption: str = ""
    imprecise: bool = False
    children: list[tuple[int, str]] = field(default_factory=list)  # Positions of shapes, with edge labels.


def _short(value: Any) -> str:
    text = "".join(char if char.isprintable() else " " for char in str(value))
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"


def _leaf_label(leaf: Leaf) -> str:
    first, family = leaf.variables[0], type(leaf).__name__
    more = len(leaf.variables) - 1
    name = _short(first.name) + (f" and {more} more" if more else "")
    if leaf.width > 1:
        return f"{name}\n{leaf.width} {_SYMBOLS[PRODUCT]} {family}"
    if isinstance(leaf, Indicator):
        return f"{name}\n= {_short(first.categories[int(leaf.table[0].argmax())])}"
    if isinstance(leaf, Categorical) and len(first.categories) <= 4:
        shares = zip(first.categories, leaf.table[0], strict=True)
        return "\n".join([name, *(f"{_short(category)}: {share:.2g}" for category, share in shares)])
    if isinstance(leaf, Gaussian) and first.kind == "number":
        return f"{name}\n{leaf.mean[0]:.3g} ± {leaf.std[0]:.2g}"
    return f"{name}\n{family}"


def _shape(layout: Layout, block: int) -> _Shape:
    kind, width = layout.kind_list[block], layout.width_list[block]
    stated, default = block in layout.stated, layout.default is not None
    if kind >= LEAF:
        leaf = layout.leaf(block)
        follows = {"never": False, "leaves": layout.imprecise_leaves, "sums": True}[leaf.imprecise_with]
        return _Shape("leaf", _leaf_label(leaf), imprecise=stated or (default and follows))
    caption = [_short(layout.names[block])] if block in layout.names else []
    caption += [f"{width} units"] * (width > 1)
    weighted = kind in (SUM, MIX)
    role: Role = "sum" if weighted else "product"
    return _Shape(role, _SYMBOLS[kind], ", ".join(caption), weighted and (stated or default))


def _edge_label(layout: Layout, block: int, position: int) -> str:
    weights = layout.own_parameters(block)
    if layout.width_list[block] > 1 or len(weights) != len(layout.children[block]):
        return ""
    if isinstance(stated := layout.stated.get(block), Intervals):
        return f"[{stated.lower[position]:.2g}, {stated.upper[position]:.2g}]"
    return f"{weights[position]:.2g}"


def _shapes(layout: Layout, max_nodes: int) -> list[_Shape]:
    """The blocks nearest the root, root first. What does not fit becomes one shape below each parent."""
    if max_nodes < 1:
        raise ValueError(f"max_nodes must be at least 1, not {max_nodes}")
    root = len(layout.kinds) - 1
    # In a large circuit, one wide node must not use up the whole picture.
    fan = len(layout.links) if root < max_nodes else max(3, max_nodes // 15)
    shapes, place, pending = [_shape(layout, root)], {root: 0}, deque([root])
    while pending:
        block = pending.popleft()
        children = layout.children[block] if layout.kind_list[block] < LEAF else []
        edges = shapes[place[block]].children
        for position, child in enumerate(children[: fan + (len(children) == fan + 1)]):
            if child not in place and (root < max_nodes or len(shapes) + len(pending) < max_nodes):
                place[child] = len(shapes)
                shapes.append(_shape(layout, child))
                pending.append(child)
            if child in place:
                edges.append((place[child], _edge_label(layout, block, position)))
        if omitted := len(children) - len(edges):
            edges.append((len(shapes), ""))
            shapes.append(_Shape("omitted", f"{omitted:,}\nmore"))
    return shapes


def _quoted(text: str) -> str:
    # Graphviz reads HTML entities even in a quoted label.
    escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "&": "&amp;"}
    return '"' + text.translate(str.maketrans(escapes)) + '"'


def to_dot(layout: Layout, max_nodes: int = 500) -> str:
    """The circuit in Graphviz's DOT language, cut down to about ``max_nodes`` nodes nearest the root.

    An imprecise node has a dashed outline.
    """
    outlines = {"sum": "circle", "product": "circle", "leaf": "box", "omitted": "plaintext"}
    lines = ["digraph circuit {", '  node [fontname="Helvetica"]; edge [fontname="Helvetica", fontsize=10];']
    shapes = _shapes(layout, max_nodes)
    for index, shape in enumerate(shapes):
        style = "filled,dashed" if shape.imprecise else "filled"
        caption = f", xlabel={_quoted(shape.caption)}" if shape.caption else ""
        look = f'shape={outlines[shape.role]}, style="{style}", fillcolor="{_COLOURS[shape.role]}"'
        lines.append(f"  n{index} [label={_quoted(shape.label)}{caption}, {look}];")
    for index, shape in enumerate(shapes):
        for child, label in shape.children:
            lines.append(f"  n{index} -> n{child}{f' [label={_quoted(label)}]' if label else ''};")
    return "\n".join([*lines, "}", ""])


def _children_first(shapes: list[_Shape]) -> list[int]:
    order, seen, stack = [], {0}, [(0, iter(shapes[0].children))]
    while stack:
        child = next((child for child, _ in stack[-1][1] if child not in seen), None)
        if child is None:
            order.append(stack.pop()[0])
        else:
            seen.add(child)
            stack.append((child, iter(shapes[child].children)))
    return order


def _inches(shape: _Shape) -> float:
    """The room that a shape needs in its row."""
    longest = max(len(line) for line in shape.label.split("\n"))
    return 0.075 * longest + 0.3 if not shape.children else 0.6 + 0.13 * len(shape.caption)


def _arrange(shapes: list[_Shape]) -> Any:
    """Each shape's centre, in inches: leaves side by side, and a parent above the middle of its children."""
    order, depths, x = _children_first(shapes), np.zeros(len(shapes), dtype=int), np.zeros(len(shapes))
    for index in reversed(order):
        for child, _ in shapes[index].children:
            depths[child] = max(depths[child], depths[index] + 1)
    rows: dict[int, list[int]] = defaultdict(list)
    edge = 0.0
    for index in order:
        rows[depths[index]].append(index)
        if not shapes[index].children:
            x[index], edge = edge + _inches(shapes[index]) / 2, edge + _inches(shapes[index])
    for depth in sorted(rows, reverse=True):
        for index in rows[depth]:
            if shapes[index].children:
                x[index] = np.mean([x[child] for child, _ in shapes[index].children])
        # Parents of the same children would lie on each other: push them apart, about their middle.
        row = sorted(rows[depth], key=lambda index: x[index])
        widths = np.array([_inches(shapes[index]) for index in row])
        packed = widths.cumsum() - widths / 2
        slack = x[row] - packed
        x[row] = packed + (np.maximum.accumulate(slack) + np.minimum.accumulate(slack[::-1])[::-1]) / 2
    return np.column_stack([x, -depths * np.clip(edge / 14, 1.0, 1.8)])


def draw(layout: Layout, ax: "Axes | None" = None, max_nodes: int = 50) -> "Axes":
    """Draw the circuit, cut down to about ``max_nodes`` nodes nearest the root, and return the axes.

    Without ``ax`` a figure of a suitable size is made. An imprecise node has a dashed outline.
    """
    shapes = _shapes(layout, max_nodes)
    centres = _arrange(shapes)
    margins = np.array([[_inches(shape) / 2 + 0.1, 0.5] for shape in shapes])
    low, high = (centres - margins).min(axis=0), (centres + margins).max(axis=0)
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.figure(figsize=tuple((high - low) * min(1, 60 / max(high - low)))).add_axes((0, 0, 1, 1))
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    ax.set_axis_off()
    scale = max(0.12, min(1.3, *(np.array(ax.bbox.size) / ax.figure.dpi / (high - low))))
    for shape, centre in zip(shapes, centres, strict=True):
        _draw_shape(ax, shape, centre, scale)
        for child, label in shape.children:
            dashes = ":" if shapes[child].role == "omitted" else "-"
            ax.plot(
                *np.column_stack([centre, centres[child]]), color="#9ca3af", lw=scale, ls=dashes, zorder=1
            )
            if label:
                backing = {"boxstyle": "round,pad=0.12", "facecolor": "white", "edgecolor": "none"}
                _text(ax, 0.45 * centre + 0.55 * centres[child], label, 8 * scale, bbox=backing)
    return ax


def _text(ax: "Axes", place: Any, text: str, size: float, **style: Any) -> None:
    # A label such as "$5 to $9" is not mathematics.
    style = {"ha": "center", "va": "center", "color": _INK, "parse_math": False, "usetex": False, **style}
    ax.text(place[0], place[1], text, fontsize=size, **style)


def _draw_shape(ax: "Axes", shape: _Shape, centre: Any, scale: float) -> None:
    inner = shape.role in ("sum", "product")
    outline = {
        "boxstyle": "circle,pad=0.25" if inner else "round,pad=0.35",
        "facecolor": _COLOURS[shape.role],
        "edgecolor": "none" if shape.role == "omitted" else _INK,
        "linestyle": "--" if shape.imprecise else "-",
        "linewidth": scale,
    }
    _text(ax, centre, shape.label, (14 if inner else 8) * scale, bbox=outline, zorder=4)
    if shape.caption:
        _text(ax, centre + np.array([0.22, 0.1]), shape.caption, 8 * scale, ha="left", style="italic")
