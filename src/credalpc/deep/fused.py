"""The hottest steps, each through a faster route where one applies: in single precision on a processor."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from credalpc.deep.kernels import blocks, trunks
from credalpc.deep.operations import Dense, Fetch, Link, Lookup, Net, Step
from credalpc.engine.threads import parallel_map
from credalpc.tiles.matrices import LANES

# A step with fewer numbers than this gains too little to be worth compiling for.
_LEAST_NUMBERS = 1 << 16


def workers() -> int:
    """Threads for the kernels: half of torch's, whose own keep spinning for a while after each operation."""
    return max(1, torch.get_num_threads() // 2)


def _suits(stack: Tensor, rows: int) -> bool:
    """Whether a kernel should run these ``(blocks, units, ...)`` on so many rows."""
    large = len(stack) * stack.shape[1] * rows >= _LEAST_NUMBERS
    return large and stack.is_cpu and stack.dtype == torch.float32


def fetch(shape: tuple[int, ...], links: list[Link], sources: list[Tensor]) -> Tensor:
    """See `Fetch`."""
    alike = all(source.shape[1:] == shape[1:] for source in sources)
    fast = alike and _suits(sources[0], math.prod(shape[2:]))
    return (_Fetch if fast else Fetch).run(shape, links, *sources)


def dense(weights: Tensor, terms: Tensor) -> Tensor:
    """``log(weights @ exp(terms))``."""
    rows = terms.shape[2]
    return (_Dense if rows % LANES == 0 and _suits(weights, rows) else Dense).run(weights, terms)


def lookup(logits: Tensor, codes: Tensor) -> Tensor:
    """See `Lookup`."""
    return (_Lookup if _suits(logits, codes.numel() // len(logits)) else Lookup).run(logits, codes)


def networks(each: list[Net]) -> list[Tensor]:
    """`Net.outputs` of each."""
    fast = [i for i, net in enumerate(each) if len(net.heads) == 1 and _suits(net.weights[0], net.size)]
    # Threads take whole networks, so the longest go first.
    fast.sort(key=lambda index: -each[index].shifts.numel() * each[index].size)
    tensors = [tensor for index in fast for tensor in each[index]]
    found = dict(zip(fast, _Networks.run_several(*tensors) if fast else (), strict=True))
    return [found[index] if index in found else net.outputs() for index, net in enumerate(each)]


def _empty(*shape: int) -> Tensor:
    """torch asks glibc for aligned memory, whose holes it cannot use again: the heap grows, and stays cold."""
    memory = np.empty(math.prod(shape) + 16, np.float32)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape))


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def _launch(kernel: Callable[..., None], *tensors: Tensor) -> None:
    """Run a kernel over the blocks. The tensors that it writes to are contiguous already."""
    arrays, threads = _arrays(*tensors), workers()
    cuts = (np.arange(threads + 1) * len(arrays[0]) // threads).tolist()
    parallel_map(lambda span: kernel(*span, *arrays), pairwise(cuts), threads)


def _added(shape: Sequence[int], parts: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    """The sum of ``(source, taken, given)`` pieces."""
    target, fresh = _empty(*shape), np.ones(shape[0], np.bool_)
    pieces = target.flatten(1).numpy()
    for source, taken, given in parts:
        blocks.add_pieces(_arrays(source.flatten(1))[0], taken.numpy(), pieces, given.numpy(), fresh)
    pieces[fresh] = 0
    return target


class _Fetch(Step):
    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], links: list[Link], *sources: Tensor) -> Tensor:
        ctx.links, ctx.shapes = links, [source.shape for source in sources]
        return _added(
            shape, ((own, link.taken, link.given) for own, link in zip(sources, links, strict=True))
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, flow: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.shapes, ctx.links, strict=True)
        return None, None, *(_added(shape, [(flow, link.given, link.taken)]) for shape, link in pairs)


class _Dense(Step):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, terms: Tensor) -> Tensor:
        logs = _empty(*weights.shape[:2], terms.shape[2])
        _launch(blocks.dense_values, weights, terms, logs)
        ctx.save_for_backward(weights, terms)
        return logs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, flow: Tensor) -> tuple[Tensor, ...]:
        gradients = tuple(_empty(*saved.shape) for saved in ctx.saved_tensors)
        _launch(blocks.dense_gradients, *ctx.saved_tensors, flow, *gradients)
        return gradients


class _Lookup(Step):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, codes: Tensor) -> Tensor:
        logits = logits.contiguous()
        shifts, logs = logits.amax(2), _empty(len(codes), logits.shape[1], codes.shape[2])
        _launch(blocks.normalisers, logits, shifts)
        _launch(blocks.lookup_values, codes[:, 0], logits, shifts, logs)
        ctx.save_for_backward(logits, codes[:, 0], shifts)
        return logs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, flow: Tensor) -> tuple[Tensor, None]:
        gradient = _empty(*ctx.saved_tensors[0].shape)
        _launch(blocks.lookup_gradients, *ctx.saved_tensors, flow, gradient)
        return gradient, None


def _nets(tensors: Sequence[Tensor]) -> list[Net]:
    step = len(Net._fields)
    return [Net(*tensors[start : start + step]) for start in range(0, len(tensors), step)]


def _trunk(net: Net) -> list[Any]:
    """The arrays of a network with one trunk."""
    return _arrays(net.outer, net.inner, net.weights[:, 0], net.biases[:, 0], net.heads[0], net.shifts[0])


def _launch_each(kernel: Callable[..., None], calls: list[list[Any]]) -> None:
    """Whole networks take long enough to be worth all of torch's threads."""
    parallel_map(lambda call: kernel(*call), calls, torch.get_num_threads())


class _Networks(Step):
    """Takes the fields of several `Net`s, one after another."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        nets = _nets(tensors)
        outputs = tuple(_empty(*net.shifts.shape, net.size) for net in nets)
        _launch_each(
            trunks.network_values,
            [_trunk(net) + _arrays(out[0]) for net, out in zip(nets, outputs, strict=True)],
        )
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *flows: Tensor) -> tuple[Tensor, ...]:
        gradients = tuple(saved.new_zeros(saved.shape) for saved in ctx.saved_tensors)
        parts = zip(_nets(ctx.saved_tensors), flows, _nets(gradients), strict=True)
        calls = []
        for net, flow, totals in parts:
            (*given, _), (_, _, *of_given) = _trunk(net), _trunk(totals)
            calls.append([*given, *_arrays(flow[0]), *of_given])
        _launch_each(trunks.network_gradients, calls)
        return gradients
