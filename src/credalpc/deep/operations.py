"""The differentiable steps of a pass, on log-values of shape ``(blocks, units, rows)``.

Each has its own backward step, which keeps less than autograd would and gives an impossible term a gradient of
zero instead of NaN.
"""

import math
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable

from credalpc.deep.folds import Edges


def _scaled(logs: Tensor, top: Tensor) -> Tensor:
    """``exp(logs - top)``, stopped far below rounding error but above subnormal numbers, which are slow."""
    limits = torch.finfo(logs.dtype)
    return (logs - top.clamp(min=limits.min)).clamp_(min=0.7 * math.log(limits.tiny)).exp_()


class Step(Function):
    @classmethod
    def run(cls, *arguments: Any) -> Tensor:
        """``apply``, with a type."""
        return cast(Tensor, cls.run_several(*arguments))

    @classmethod
    def run_several(cls, *arguments: Any) -> tuple[Tensor, ...]:
        """The same, for a step with several results."""
        return cast(tuple[Tensor, ...], cls.apply(*arguments))  # type: ignore[no-untyped-call]


class _Recomputed(Step):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., tuple[Tensor, ...]], *inputs: Any) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *flows: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        inputs: list[Any] = [
            given if given is None else given.detach().requires_grad_(needed)
            for given, needed in zip(ctx.saved_tensors, needs, strict=True)
        ]
        with torch.enable_grad():
            total = Seeded.run(flows, *ctx.function(*inputs)).requires_grad_()
        gradients = iter(torch.autograd.grad(total, [*compress(inputs, needs)], allow_unused=True))
        return None, *(next(gradients) if needed else None for needed in needs)


def recomputed(function: Callable[..., tuple[Tensor, ...]], *inputs: Tensor | None) -> tuple[Tensor, ...]:
    """``function(*inputs)``, of which nothing is kept: it runs again when its gradients are due.

    torch's own ``checkpoint`` imports its compiler, which for most circuits takes more memory than is saved.
    """
    return _Recomputed.run_several(function, *inputs)


class Seeded(Step):
    """A number whose gradient in each output is its flow. To be handed the flows, autograd would import sympy."""

    @staticmethod
    def forward(ctx: Any, flows: tuple[Tensor, ...], *outputs: Tensor) -> Tensor:
        ctx.flows = flows
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.flows


class Probed(Step):
    """The same log-values, whose flows through each unit, over the ``counted`` rows or all, are a probe's gradient."""

    @staticmethod
    def forward(ctx: Any, logs: Tensor, probe: Tensor, counted: Tensor | None) -> Tensor:
        ctx.counted = counted
        return logs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, flow: Tensor) -> tuple[Tensor, Tensor, None]:
        return (
            flow,
            flow.sum(2, keepdim=True) if ctx.counted is None else flow @ ctx.counted.mT.to(flow),
            None,
        )


class Link(nn.Module):
    """The pieces ``taken`` of a source, of so many ``available``, and the pieces that they are ``given`` to."""

    taken: Tensor
    given: Tensor

    def __init__(self, edges: Edges, available: int) -> None:
        super().__init__()
        self.whole = np.array_equal(edges.taken, np.arange(available))
        self.unchanged = self.whole and np.array_equal(edges.given, edges.taken)
        self.register_buffer("taken", torch.from_numpy(edges.taken), False)
        self.register_buffer("given", torch.from_numpy(edges.given), False)


class Fetch(Step):
    """Add pieces of earlier folds, by a link for each, into new operands: ``(pieces, grain, variants, rows)``."""

    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], links: list[Link], *sources: Tensor) -> Tensor:
        ctx.links, ctx.shapes = links, [source.shape for source in sources]
        operands = sources[0].new_zeros(shape)
        for link, source in zip(links, sources, strict=True):
            pieces = source if link.whole else source.index_select(0, link.taken)
            operands.index_add_(0, link.given, pieces.expand(-1, *shape[1:]))
        return operands

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, flow: Tensor) -> tuple[Tensor | None, ...]:
        flows = []
        for link, shape in zip(ctx.links, ctx.shapes, strict=True):
            pieces = flow.index_select(0, link.given).sum_to_size(len(link.given), *shape[1:])
            flows.append(pieces if link.whole else flow.new_zeros(shape).index_add_(0, link.taken, pieces))
        return None, None, *flows


class Dense(Step):
    """``log(weights @ exp(terms))``."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, terms: Tensor) -> Tensor:
        top = terms.amax(1, keepdim=True)
        values = _scaled(terms, top)
        totals = torch.bmm(weights, values)
        ctx.save_for_backward(weights, values, totals)
        return totals.log().add_(top)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, flow: Tensor) -> tuple[Tensor, Tensor]:
        weights, values, totals = ctx.saved_tensors
        ratios = flow / totals
        return torch.bmm(ratios, values.mT), torch.bmm(weights.mT, ratios).mul_(values)


def _outer(sides: Tensor) -> Tensor:
    return (sides[:, :, 0, :, None] * sides[:, :, 1, None]).flatten(1, 3)


class Tucker(Step):
    """`Dense` over outer products, which are never stored. ``sides`` is ``(blocks, products, 2, units, rows)``."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, sides: Tensor) -> Tensor:
        tops = sides.amax(3, keepdim=True)
        joint = tops.sum(2, keepdim=True)
        top = joint.amax(1, keepdim=True)
        values = _scaled(sides, tops)
        values[:, :, :1] *= _scaled(joint, top)
        top = top.flatten(1, 3)
        # Where every product is impossible they all underflow, and a total of zero would give gradients of NaN.
        totals = torch.bmm(weights, _outer(values)).masked_fill_(top == -math.inf, 1.0)
        ctx.save_for_backward(weights, values, totals)
        return totals.log().add_(top)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, flow: Tensor) -> tuple[Tensor, Tensor]:
        weights, values, totals = ctx.saved_tensors
        ratios, products, units = flow / totals, _outer(values), values.shape[3]
        flows = torch.unflatten(torch.bmm(weights.mT, ratios).mul_(products), 1, (-1, units, units))
        return torch.bmm(ratios, products.mT), torch.stack([flows.sum(3), flows.sum(2)], 2)


class LogSum(Step):
    """``log(sum(exp(terms)))`` over the second axis."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor) -> Tensor:
        top = terms.amax(1, keepdim=True)
        values = _scaled(terms, top)
        totals = values.sum(1, keepdim=True)
        ctx.save_for_backward(values.div_(totals))
        return totals.log_().add_(top)[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, flow: Tensor) -> Tensor:
        shares: Tensor = ctx.saved_tensors[0]
        return shares * flow[:, None]


class Lookup(Step):
    """``log_softmax(logits)`` at ``codes``, ``(blocks, 1, rows)``, without keeping the normalised table.

    One table may serve every block. Two codes follow the categories': an unobserved cell, and a value outside
    the support.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, codes: Tensor) -> Tensor:
        ctx.save_for_backward(logits, codes)
        tables, units, _ = logits.shape
        beyond = logits.new_zeros(tables, units, 2)
        beyond[..., 1].fill_(-math.inf)
        entries = torch.cat([logits.log_softmax(2), beyond], 2).expand(len(codes), -1, -1)
        return entries.gather(2, codes.expand(-1, units, -1))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, flow: Tensor) -> tuple[Tensor, None]:
        logits, codes = ctx.saved_tensors
        tables, units, count = logits.shape
        tallies = flow.new_zeros(len(codes), units, count + 2).scatter_add_(2, codes.expand_as(flow), flow)
        tallies = tallies[..., :count].sum_to_size(tables, units, count)
        return logits.softmax(2).mul_(-tallies.sum(2, keepdim=True)).add_(tallies), None


class Net(NamedTuple):
    """Tanh layers and linear heads over Fourier features, on every pair of an outer and an inner input.

    ``outer`` and ``inner`` have a column for each input: the cosines and then the sines of its angles.
    """

    outer: Tensor
    inner: Tensor
    weights: Tensor  # (depth, trunks, width, width)
    biases: Tensor
    heads: Tensor  # (trunks, outputs, width)
    shifts: Tensor

    @property
    def size(self) -> int:
        return self.outer.shape[1] * self.inner.shape[1]

    def outputs(self) -> Tensor:
        """``(trunks, outputs, pairs)``. The inner input runs fastest."""
        outer, inner = (torch.complex(*part.chunk(2)) for part in (self.outer, self.inner))
        turned = (outer[:, :, None] * inner[:, None]).flatten(1)
        hidden = torch.cat([turned.real, turned.imag]).expand(len(self.heads), -1, -1)
        for weights, biases in zip(self.weights, self.biases, strict=True):
            hidden = torch.baddbmm(biases[..., None], weights, hidden).tanh_()
        return torch.baddbmm(self.shifts[..., None], self.heads, hidden)
