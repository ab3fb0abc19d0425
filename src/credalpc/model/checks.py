"""Everything that kernels take on trust about a layout, whether it comes from nodes or from a file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from credalpc.data.variables import Variable
from credalpc.errors import CircuitError
from credalpc.model.layout import DTYPES, LEAF, MIX, OUTER, SUM, Layout
from credalpc.model.leaves.families import FAMILIES
from credalpc.model.sets import are_weights, set_from_json


def restored(variables: Sequence[Variable], header: Any, arrays: dict[str, NDArray[Any]]) -> Layout:
    """The inverse of `Layout.header` and `Layout.arrays`. Trusts nothing."""
    for name, dtype in DTYPES.items():
        if name not in arrays or arrays[name].dtype != dtype or arrays[name].ndim != 1:
            raise CircuitError(f"the array {name!r} is absent or of the wrong type")
    aligned: dict[str, Any] = {name: np.require(arrays[name], requirements=["C", "A"]) for name in DTYPES}
    try:
        layout = Layout(
            variables=tuple(variables),
            families=tuple(FAMILIES[name] for name in header["families"]),
            names={block: name for block, name in header["names"]},  # noqa: C416
            stated={block: set_from_json(values) for block, values in header["stated"]},
            default=None if header["default"] is None else set_from_json(header["default"]),
            imprecise_leaves=bool(header["imprecise_leaves"]),
            **aligned,
        )
    except (KeyError, TypeError, ValueError) as error:
        raise CircuitError(f"the description of the circuit is damaged: {error!r}") from error
    _check_arrays(layout)
    return checked(layout)


def _check_arrays(layout: Layout) -> None:
    """Check that every index is in range, which is all that `checked` takes on trust."""
    count = len(layout.kinds)
    valid = count > 0 and len(layout.widths) == count
    for starts, items in (
        ("link_start", "links"),
        ("parameter_start", "parameters"),
        ("structure_start", "structure"),
    ):
        start = getattr(layout, starts)
        valid = (
            valid and len(start) == count + 1 and start[0] == 0 and start[-1] == len(getattr(layout, items))
        )
        valid = valid and bool((start[1:] >= start[:-1]).all())
    if valid:
        sizes = np.diff(layout.link_start)
        limits = np.repeat(np.where(layout.kinds >= LEAF, len(layout.variables), np.arange(count)), sizes)
        valid = all(
            [
                ((layout.kinds >= 0) & (layout.kinds < LEAF + len(layout.families))).all(),
                ((layout.widths > 0) & (layout.widths <= len(layout.counts)) & (sizes > 0)).all(),
                ((layout.links >= 0) & (layout.links < limits)).all(),
                layout.widths.sum() == len(layout.counts),
                all(type(block) is int and 0 <= block < count for block in [*layout.names, *layout.stated]),
                all(isinstance(name, str) for name in layout.names.values()),
            ]
        )
    if not valid or len(np.unique(layout.links[np.repeat(layout.kinds < LEAF, sizes)])) != count - 1:
        raise CircuitError("the arrays of the circuit do not fit together")


def checked(layout: Layout) -> Layout:
    """Check everything that kernels rely on, and make the arrays read-only."""
    _check_variables(layout)
    for block, kind in enumerate(layout.kind_list):
        if kind < LEAF:
            _check_inner(layout, block, kind)
        elif layout.scopes[block].bit_count() != len(layout.children[block]):
            raise CircuitError(f"{layout.label(block)} names a variable twice")
    if layout.width_list[-1] != 1:
        raise CircuitError(
            f"the root, {layout.label(len(layout.kinds) - 1)}, must have one unit, not {layout.widths[-1]}"
        )
    if absent := ((1 << len(layout.variables)) - 1) & ~layout.scopes[-1]:
        raise CircuitError(f"no leaf is over the variables {layout.listed(absent)}")
    if (bad := np.flatnonzero((layout.counts < 0) | np.isinf(layout.counts))).size:
        raise CircuitError(f"{layout.label(layout.block_of(bad[0]))} has a count of {layout.counts[bad[0]]}")
    for stack in layout.stacks[0]:
        stack.leaf.check()
    for array in layout.arrays().values():
        array.flags.writeable = False
    return layout


def _check_variables(layout: Layout) -> None:
    if len(layout.index) != len(layout.variables):
        raise CircuitError("two variables have the same name")
    for variable in layout.variables:
        distinct = len(set(variable.categories)) == len(variable.categories)
        if not distinct or bool(variable.categories) != (variable.kind == "category"):
            raise CircuitError(f"{variable.name!r} needs distinct categories, not {variable.categories[:10]}")


def _check_inner(layout: Layout, block: int, kind: int) -> None:
    children, scopes, width = layout.children[block], layout.scopes, layout.width_list[block]
    widths = [layout.width_list[child] for child in children]
    terms = {SUM: sum(widths), MIX: len(children)}.get(kind, 0)
    fits = len(widths) == 2 and widths[0] * widths[1] == width if kind == OUTER else set(widths) == {width}
    if not (fits or kind == SUM) or layout.own_parameters(block).size != terms * width:
        raise CircuitError(
            f"{layout.label(block)} has {width} units, which does not fit children of {widths[:10]}"
        )
    seen = 0
    for child in children:
        if terms and (lacking := scopes[block] & ~scopes[child]):
            cause = f"its child {layout.label(child)} lacks {layout.listed(lacking)}"
            raise CircuitError(f"{layout.label(block)} is not smooth: {cause}")
        if not terms and (twice := seen & scopes[child]):
            raise CircuitError(
                f"{layout.label(block)} is not decomposable: two children share {layout.listed(twice)}"
            )
        seen |= scopes[child]
    if terms and not (valid := are_weights(layout.weights(block))).all():
        found = layout.weights(block)[valid.argmin()].tolist()
        raise CircuitError(
            f"the weights of {layout.label(block)} must be non-negative and sum to 1, not {found[:10]}"
        )
