"""The shape of an integral circuit: a layout whose widths are left open, and the functions that fill it."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.errors import CircuitError
from credalpc.model.layout import LEAF, MOST_UNITS, OUTER, SUM, Layout

Sharing = Literal["full", "composite", "none"]


class Network(NamedTuple):
    """The functions of a group of blocks, each from ``inputs`` latent variables to ``outputs`` numbers.

    ``width`` random Fourier features of the inputs pass through ``depth`` tanh layers, the trunk, and then a
    linear head. With ``"full"`` sharing the blocks have one trunk and one head, with ``"composite"`` one trunk
    and a head each, and with ``"none"`` a trunk and a head each.
    """

    blocks: tuple[int, ...]
    inputs: int
    outputs: int
    depth: int
    width: int
    sharing: Sharing

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each array. All but the frequencies are trained."""
        trunks = len(self.blocks) if self.sharing == "none" else 1
        heads = len(self.blocks) if self.sharing == "composite" else 1
        return {
            "frequencies": (self.width // 2, self.inputs),
            "weights": (self.depth, trunks, self.width, self.width),
            "biases": (self.depth, trunks, self.width),
            "head_weights": (trunks, heads * self.outputs, self.width),
            "head_biases": (trunks, heads * self.outputs),
        }


class IntegralUnit(NamedTuple):
    """``g(given) = integral of f(given, over) * children(over) d over``, where f comes from ``network``.

    Latent variables are numbered. A unit at the top has none that is given.
    """

    block: int
    given: tuple[int, ...]
    over: tuple[int, ...]
    network: int


@dataclass(frozen=True, eq=False)
class Skeleton:
    """A circuit in which a block of ``marker ** r`` units is a function of r latent variables.

    Attributes
    ----------
    template : Layout
        Its parameters matter only in blocks that touch no latent variable, such as the prior of the classes.
    scales : (3, variables) array
        The centre, the scale and the least standardised variance of each variable's Gaussian leaves.
    """

    template: Layout
    marker: int
    scales: Floats
    width: int
    sharing: Sharing
    leaf_sharing: Sharing

    def __post_init__(self) -> None:
        for name in ("sharing", "leaf_sharing"):
            if getattr(self, name) not in get_args(Sharing):
                raise ValueError(f"{name} must be one of {get_args(Sharing)}, not {getattr(self, name)!r}")
        if type(self.width) is not int or self.width < 2 or self.width % 2:
            raise ValueError(f"width must be an even whole number of at least 2, not {self.width!r}")
        scales = self.scales
        valid = scales.shape == (3, len(self.template.variables)) and np.isfinite(scales).all()
        if not (valid and (scales[1] > 0).all() and (scales[2] >= 0).all() and self.marker > 1):
            raise CircuitError("the scales of the integral circuit are malformed")

    @cached_property
    def ranks(self) -> Ints:
        """The number of latent variables on which each block's value depends."""
        widths = self.template.widths
        return np.asarray((widths == self.marker) + 2 * (widths == self.marker**2))

    def integrated(self, block: int) -> int:
        """The number of latent variables that a block integrates out of each of its children."""
        template = self.template
        if template.kind_list[block] != SUM:
            return 0
        ranks = set(self.ranks[template.children[block]].tolist())
        if len(ranks) > 1 or (self.ranks[block] and ranks == {0}):
            raise CircuitError(f"{template.label(block)} is not an integral: its children differ in kind")
        return int(ranks.pop())

    @cached_property
    def networks(self) -> list[Network]:
        """One for each layer: the blocks of one shape that have equally many integrals below them."""
        template = self.template
        heights: list[int] = []
        groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for block, (kind, children) in enumerate(zip(template.kind_list, template.children, strict=True)):
            heights.append(0 if kind >= LEAF else (kind == SUM) + max(heights[child] for child in children))
            inputs = int(self.ranks[block]) + self.integrated(block)
            if inputs and kind >= SUM:
                outputs = template.weights(block).shape[1] if kind >= LEAF else len(children)
                outputs *= 1 if self.ranks[block] else template.width_list[block]
                groups[kind, inputs, outputs, int(self.ranks[block]), heights[block]].append(block)
        return [
            Network(tuple(blocks), inputs, outputs, 1, self.width, self.leaf_sharing)
            if kind >= LEAF
            else Network(tuple(blocks), inputs, outputs, 2, self.width, self.sharing)
            for (kind, inputs, outputs, *_), blocks in groups.items()
        ]

    @cached_property
    def units(self) -> list[IntegralUnit]:
        """The integrals, from the bottom up."""
        from scipy.cluster.hierarchy import DisjointSet

        template, same = self.template, DisjointSet(range(len(self.ranks)))
        # A latent variable is named after a block that has it. Products and mixtures tie their children's.
        latents: list[list[int]] = []
        for block, (kind, children) in enumerate(zip(template.kind_list, template.children, strict=True)):
            own = [block] * bool(self.ranks[block])
            latents.append([name for child in children for name in latents[child]] if kind == OUTER else own)
            for child in children if own and kind < LEAF and kind not in (SUM, OUTER) else ():
                same.merge(block, child)
        numbers: dict[int, int] = {}

        def numbered(blocks: list[int]) -> tuple[int, ...]:
            return tuple(numbers.setdefault(same[name], len(numbers)) for b in blocks for name in latents[b])

        network = {block: index for index, own in enumerate(self.networks) for block in own.blocks}
        integrals = [block for block in sorted(network) if template.kind_list[block] == SUM]
        overs = [(block, numbered(template.children[block]), numbered([block])) for block in integrals]
        return [IntegralUnit(block, given, over, network[block]) for block, over, given in overs]

    def layout(self, points: int) -> Layout:
        """The blocks of a quadrature with so many points. It is `hollow`."""
        template = self.template
        widths = np.where(self.ranks > 0, points**self.ranks, template.widths)
        if widths.sum() > MOST_UNITS:
            raise CircuitError(f"{points:,} points give {widths.sum():,} units; the limit is {MOST_UNITS:,}")
        sizes = np.diff(template.parameter_start) // template.widths
        terms = np.add.reduceat(np.take(widths, template.links, mode="clip"), template.link_start[:-1])
        starts = np.r_[0, (widths * np.where(template.kinds == SUM, terms, sizes)).cumsum()]
        return hollow(
            replace(template, widths=widths, parameter_start=starts, counts=np.full(widths.sum(), np.nan))
        )


def hollow(layout: Layout) -> Layout:
    """The same blocks, with placeholders for parameters that take no memory."""
    return replace(layout, parameters=np.broadcast_to(1.0, layout.parameter_start[-1]))
