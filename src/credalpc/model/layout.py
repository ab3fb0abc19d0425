"""The frozen circuit: flat arrays that have been checked once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable
from credalpc.engine.descent import LEAF as LEAF
from credalpc.engine.descent import MIX as MIX
from credalpc.engine.descent import OUTER as OUTER
from credalpc.engine.descent import PRODUCT as PRODUCT
from credalpc.engine.descent import SUM as SUM
from credalpc.errors import CircuitError, ModelFileError
from credalpc.model.leaves.base import Leaf
from credalpc.model.leaves.families import FAMILIES
from credalpc.model.nodes import Inner, Mix, Node, Outer, Product, Sum
from credalpc.model.sets import LocalSet, are_weights, is_built_in, set_from_json, set_to_json

# The classes behind the kinds of block below LEAF. From there on, kinds are the layout's families in order.
INNER_KINDS: tuple[type[Inner], ...] = (Product, Outer, Sum, Mix)
MOST_UNITS = 200_000_000

_DTYPES = {
    "kinds": np.int64,
    "widths": np.int64,
    "link_start": np.int64,
    "links": np.int64,
    "parameter_start": np.int64,
    "parameters": np.float64,
    "structure_start": np.int64,
    "structure": np.int32,
    "counts": np.float64,
}


class Stack(NamedTuple):
    """Leaves that are handled as one wide leaf: those of one compiled family on one variable."""

    leaf: Leaf
    variables: list[int]
    units: Ints


@dataclass(frozen=True, eq=False)
class Layout:
    """Blocks with children before parents and the root last.

    Block b has the slice ``x_start[b]:x_start[b + 1]`` of each of ``links`` (its children or, for a leaf, its
    variables), ``parameters`` and ``structure``. Units are numbered through the blocks, and each has an entry in
    ``counts``, NaN if unknown.
    """

    variables: tuple[Variable, ...]
    families: tuple[type[Leaf], ...]
    kinds: Ints
    widths: Ints
    link_start: Ints
    links: Ints
    parameter_start: Ints
    parameters: Floats
    structure_start: Ints
    structure: NDArray[np.int32]
    counts: Floats
    names: dict[int, str] = field(default_factory=dict)
    objects: dict[int, Leaf] = field(default_factory=dict)  # leaves whose state is not in the arrays
    stated: dict[int, LocalSet] = field(default_factory=dict)
    default: LocalSet | None = None  # for sums without a stated set
    imprecise_leaves: bool = False

    def __reduce__(self) -> Any:
        # Without the cached properties, some of which hold addresses.
        return Layout, tuple(getattr(self, item.name) for item in fields(self))

    @property
    def is_credal(self) -> bool:
        return self.default is not None or bool(self.stated)

    def with_default(self, default: LocalSet | None, imprecise_leaves: bool) -> "Layout":
        """The same arrays, and whatever has been worked out from them, with another default set."""
        changed = replace(self, default=default, imprecise_leaves=imprecise_leaves)
        shared = ("cache", "index", "kind_list", "width_list", "children", "unit_start", "scopes", "stacks")
        vars(changed).update({name: getattr(self, name) for name in shared})
        return changed

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """For queries to keep what they compile."""
        return {}

    @cached_property
    def index(self) -> dict[str, int]:
        return {variable.name: index for index, variable in enumerate(self.variables)}

    @cached_property
    def kind_list(self) -> list[int]:
        return list(self.kinds.tolist())

    @cached_property
    def width_list(self) -> list[int]:
        return list(self.widths.tolist())

    @cached_property
    def children(self) -> list[list[int]]:
        """Each block's links as a list."""
        links, starts = self.links.tolist(), self.link_start.tolist()
        return [links[start:stop] for start, stop in pairwise(starts)]

    @cached_property
    def unit_start(self) -> list[int]:
        return [0, *self.widths.cumsum().tolist()]

    @cached_property
    def scopes(self) -> list[int]:
        """Each block's variables, as the bits of a number."""
        scopes: list[int] = []
        for kind, links in zip(self.kind_list, self.children, strict=True):
            scope = 0
            for link in links:
                scope |= 1 << link if kind >= LEAF else scopes[link]
            scopes.append(scope)
        return scopes

    def units(self, block: int) -> slice:
        return slice(self.unit_start[block], self.unit_start[block + 1])

    def block_of(self, unit: int) -> int:
        return int(np.searchsorted(self.unit_start, unit, "right")) - 1

    def own_parameters(self, block: int) -> Floats:
        return self.parameters[self.parameter_start[block] : self.parameter_start[block + 1]]

    def weights(self, block: int) -> Floats:
        """A block's parameters with a row per unit."""
        return self.own_parameters(block).reshape(self.width_list[block], -1)

    def family(self, block: int) -> type[Leaf]:
        return self.families[self.kind_list[block] - LEAF]

    def leaf(self, block: int) -> Leaf:
        if block in self.objects:
            return self.objects[block]
        variables = [self.variables[variable] for variable in self.children[block]]
        structure = self.structure[self.structure_start[block] : self.structure_start[block + 1]]
        leaf = self.family(block).restore(
            variables, self.width_list[block], self.own_parameters(block), structure
        )
        leaf.name = self.names.get(block)
        return leaf

    @cached_property
    def stacks(self) -> tuple[list[Stack], dict[int, tuple[int, int]]]:
        """The stacks, and for each leaf block its stack and its first unit within that."""
        groups: dict[Any, list[int]] = defaultdict(list)
        sizes = (np.diff(self.parameter_start) / self.widths).tolist()
        for block, kind in enumerate(self.kind_list):
            if kind >= LEAF:
                alone = self.family(block).kernel is None or block in self.objects
                groups[block if alone else (kind, sizes[block], *self.children[block])].append(block)
        stacks: list[Stack] = []
        places = {}
        for blocks in groups.values():
            leaf, widths = self.leaf(blocks[0]), self.widths[blocks]
            if len(blocks) > 1:
                starts = self.parameter_start[blocks]
                parameters = self.parameters[spans(starts, self.parameter_start[np.add(blocks, 1)] - starts)]
                leaf = leaf.restore(leaf.variables, int(widths.sum()), parameters, leaf.structure)
            units = spans(np.array([self.unit_start[block] for block in blocks]), widths)
            offsets = (widths.cumsum() - widths).tolist()
            places.update(
                {block: (len(stacks), offset) for block, offset in zip(blocks, offsets, strict=True)}
            )
            stacks.append(Stack(leaf, self.children[blocks[0]], units))
        return stacks, places

    def label(self, block: int) -> str:
        """How errors name a block."""
        if self.kind_list[block] >= LEAF:
            return repr(self.leaf(block))
        kind = INNER_KINDS[self.kind_list[block]].__name__
        if block in self.names:
            return f"{kind} {self.names[block]!r}"
        return f"{kind} #{block} over {self._listed(self.scopes[block])}"

    def _listed(self, scope: int) -> str:
        names = [variable.name for index, variable in enumerate(self.variables) if scope >> index & 1]
        return "{" + ", ".join(names[:6] + ["..."] * (len(names) > 6)) + "}"

    def nodes(self) -> list[Node]:
        """New node objects for the blocks, the root last."""
        nodes: list[Node] = []
        for block, kind in enumerate(self.kind_list):
            node: Node = self.leaf(block) if kind >= LEAF else INNER_KINDS[kind].__new__(INNER_KINDS[kind])
            if block not in self.objects:
                node.children = [] if kind >= LEAF else [nodes[child] for child in self.children[block]]
                node.width, node.parameters = self.width_list[block], self.own_parameters(block).copy()
                node.count, node.name = self.counts[self.units(block)].copy(), self.names.get(block)
                node.imprecision = self.stated.get(block)
            nodes.append(node)
        return nodes

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: getattr(self, name) for name in _DTYPES}

    def header(self) -> dict[str, Any]:
        """All but the arrays and the variables, as plain values."""
        for leaf in self.objects.values():
            raise ModelFileError(
                f"{leaf!r} is backed by Python code, which a model file cannot hold; use pickle"
            )
        for local_set in [*self.stated.values(), self.default]:
            if local_set is not None and not is_built_in(local_set):
                raise ModelFileError(
                    f"the set {type(local_set).__name__} is Python code, which a model file cannot hold"
                )
        return {
            "families": [family.__name__ for family in self.families],
            "names": [[block, name] for block, name in self.names.items()],
            "stated": [[block, set_to_json(local_set)] for block, local_set in self.stated.items()],
            "default": None if self.default is None else set_to_json(self.default),
            "imprecise_leaves": self.imprecise_leaves,
        }

    @classmethod
    def restore(cls, variables: Sequence[Variable], header: Any, arrays: dict[str, NDArray[Any]]) -> "Layout":
        """The inverse of `header` and `arrays`. Trusts nothing."""
        for name, dtype in _DTYPES.items():
            if name not in arrays or arrays[name].dtype != dtype or arrays[name].ndim != 1:
                raise CircuitError(f"the array {name!r} is absent or of the wrong type")
        aligned: dict[str, Any] = {
            name: np.require(arrays[name], requirements=["C", "A"]) for name in _DTYPES
        }
        try:
            layout = cls(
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
        layout._check_arrays()
        return layout.checked()

    def _check_arrays(self) -> None:
        """Check that every index is in range, which is all that `checked` takes on trust."""
        count = len(self.kinds)
        valid = count > 0 and len(self.widths) == count
        for starts, items in (
            ("link_start", "links"),
            ("parameter_start", "parameters"),
            ("structure_start", "structure"),
        ):
            start = getattr(self, starts)
            valid = (
                valid and len(start) == count + 1 and start[0] == 0 and start[-1] == len(getattr(self, items))
            )
            valid = valid and bool((start[1:] >= start[:-1]).all())
        if valid:
            sizes = np.diff(self.link_start)
            limits = np.repeat(np.where(self.kinds >= LEAF, len(self.variables), np.arange(count)), sizes)
            valid = all(
                [
                    ((self.kinds >= 0) & (self.kinds < LEAF + len(self.families))).all(),
                    ((self.widths > 0) & (self.widths <= len(self.counts)) & (sizes > 0)).all(),
                    ((self.links >= 0) & (self.links < limits)).all(),
                    self.widths.sum() == len(self.counts),
                    all(type(block) is int and 0 <= block < count for block in [*self.names, *self.stated]),
                    all(isinstance(name, str) for name in self.names.values()),
                ]
            )
        if not valid or len(np.unique(self.links[np.repeat(self.kinds < LEAF, sizes)])) != count - 1:
            raise CircuitError("the arrays of the circuit do not fit together")

    def checked(self) -> "Layout":
        """Check everything that kernels rely on, and make the arrays read-only."""
        self._check_variables()
        for block, kind in enumerate(self.kind_list):
            if kind < LEAF:
                self._check_inner(block, kind)
            elif self.scopes[block].bit_count() != len(self.children[block]):
                raise CircuitError(f"{self.label(block)} names a variable twice")
        if self.width_list[-1] != 1:
            raise CircuitError(
                f"the root, {self.label(len(self.kinds) - 1)}, must have one unit, not {self.widths[-1]}"
            )
        if absent := ((1 << len(self.variables)) - 1) & ~self.scopes[-1]:
            raise CircuitError(f"no leaf is over the variables {self._listed(absent)}")
        if (bad := np.flatnonzero((self.counts < 0) | np.isinf(self.counts))).size:
            raise CircuitError(f"{self.label(self.block_of(bad[0]))} has a count of {self.counts[bad[0]]}")
        for stack in self.stacks[0]:
            stack.leaf.check()
        for array in self.arrays().values():
            array.flags.writeable = False
        return self

    def _check_variables(self) -> None:
        if len(self.index) != len(self.variables):
            raise CircuitError("two variables have the same name")
        for variable in self.variables:
            distinct = len(set(variable.categories)) == len(variable.categories)
            if not distinct or bool(variable.categories) != (variable.kind == "category"):
                raise CircuitError(
                    f"{variable.name!r} needs distinct categories, not {variable.categories[:10]}"
                )

    def _check_inner(self, block: int, kind: int) -> None:
        children, scopes, width = self.children[block], self.scopes, self.width_list[block]
        widths = [self.width_list[child] for child in children]
        terms = {SUM: sum(widths), MIX: len(children)}.get(kind, 0)
        fits = (
            len(widths) == 2 and widths[0] * widths[1] == width if kind == OUTER else set(widths) == {width}
        )
        if not (fits or kind == SUM) or self.own_parameters(block).size != terms * width:
            raise CircuitError(
                f"{self.label(block)} has {width} units, which does not fit children of {widths[:10]}"
            )
        seen = 0
        for child in children:
            if terms and (lacking := scopes[block] & ~scopes[child]):
                cause = f"its child {self.label(child)} lacks {self._listed(lacking)}"
                raise CircuitError(f"{self.label(block)} is not smooth: {cause}")
            if not terms and (twice := seen & scopes[child]):
                raise CircuitError(
                    f"{self.label(block)} is not decomposable: two children share {self._listed(twice)}"
                )
            seen |= scopes[child]
        if terms and not (valid := are_weights(self.weights(block))).all():
            found = self.weights(block)[valid.argmin()].tolist()
            raise CircuitError(
                f"the weights of {self.label(block)} must be non-negative and sum to 1, not {found[:10]}"
            )


def spans(starts: Ints, sizes: Ints) -> Ints:
    """The ranges with these starts and sizes, one after another."""
    return np.asarray(np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes))
