"""The frozen circuit: flat arrays, which `credalpc.model.checks` has checked once."""

from bisect import bisect_right
from collections import defaultdict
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
from credalpc.errors import ModelFileError
from credalpc.model.leaves.base import Leaf
from credalpc.model.nodes import Inner, Mix, Node, Outer, Product, Sum
from credalpc.model.sets import LocalSet, is_built_in, set_to_json

# The classes behind the kinds of block below LEAF. From there on, kinds are the layout's families in order.
INNER_KINDS: tuple[type[Inner], ...] = (Product, Outer, Sum, Mix)
MOST_UNITS = 200_000_000

DTYPES = {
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
        return bisect_right(self.unit_start, unit) - 1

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
        return f"{kind} #{block} over {self.listed(self.scopes[block])}"

    def listed(self, scope: int) -> str:
        """How errors name a scope."""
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
        return {name: getattr(self, name) for name in DTYPES}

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


def spans(starts: Ints, sizes: Ints) -> Ints:
    """The ranges with these starts and sizes, one after another."""
    return np.asarray(np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes))
