"""The hottest steps, each through a faster route where one applies: in single precision on a processor."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from credalpc.deep import kernels
from credalpc.deep.operations import Dense, Lookup, Step
from credalpc.engine.threads import parallel_map
from credalpc.tiles.matrices import LANES

# A step with fewer numbers than this gains too little to be worth compiling for.
_LEAST_NUMBERS = 1 << 16


def workers() -> int:
    """Threads for the kernels: half of torch's, whose own keep spinning for a while after each operation."""
    return max(1, torch.get_num_threads() // 2)


def _suits(parameters: Tensor, rows: int) -> bool:
    large = len(parameters) * parameters.shape[1] * rows >= _LEAST_NUMBERS
    return large and parameters.is_cpu and parameters.dtype == torch.float32


def dense(weights: Tensor, terms: Tensor) -> Tensor:
    """``log(weights @ exp(terms))``."""
    rows = terms.shape[2]
    return (_Dense if rows % LANES == 0 and _suits(weights, rows) else Dense).run(weights, terms)


def lookup(logits: Tensor, codes: Tensor) -> Tensor:
    """See `Lookup`."""
    return (_Lookup if _suits(logits, codes.shape[2]) else Lookup).run(logits, codes)


def affine(weights: Tensor, inputs: Tensor, biases: Tensor) -> Tensor:
    """``weights @ inputs + biases`` for stacks of matrices, with a bias for each row of the weights."""
    if len(weights) == 1 and _suits(weights, inputs.shape[2]):
        return _Affine.run(weights, inputs, biases)
    return torch.baddbmm(biases[..., None], weights, inputs)


def _launch(kernel: Callable[..., None], parts: int, *arguments: Tensor | bool) -> None:
    """Run a kernel over its parts. The tensors that it writes to are contiguous already."""
    arrays = [own.detach().contiguous().numpy() if isinstance(own, Tensor) else own for own in arguments]
    cuts = (np.arange(workers() + 1) * parts // workers()).tolist()
    parallel_map(lambda span: kernel(*span, *arrays), pairwise(cuts), workers())


class _Dense(Step):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, terms: Tensor) -> Tensor:
        values, logs = terms.new_empty(terms.shape), terms.new_empty(*weights.shape[:2], terms.shape[2])
        _launch(kernels.dense_values, len(terms), weights, terms, values, logs)
        ctx.save_for_backward(weights, values)
        return logs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, flow: Tensor) -> tuple[Tensor, ...]:
        gradients = tuple(flow.new_empty(saved.shape) for saved in ctx.saved_tensors)
        _launch(kernels.dense_gradients, len(flow), *ctx.saved_tensors, flow, *gradients)
        return gradients


def _add_product(out: Tensor, left: Tensor, right: Tensor, transposed: bool = False) -> Tensor:
    """For stacks of one matrix. torch's own product goes to MKL, which on an AMD processor is far slower."""
    _launch(kernels.add_product, -(-out.shape[2] // LANES), left[0], right[0], out[0], transposed)
    return out


class _Affine(Step):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, inputs: Tensor, biases: Tensor) -> Tensor:
        ctx.save_for_backward(weights, inputs)
        out = inputs.new_empty(*biases.shape, inputs.shape[2]).copy_(biases[..., None])
        return _add_product(out, weights, inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, flow: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        (weights, inputs), flow = ctx.saved_tensors, flow.contiguous()
        of_weights = _add_product(flow.new_zeros(weights.shape), flow, inputs, transposed=True)
        of_inputs = (
            _add_product(flow.new_zeros(inputs.shape), weights.mT, flow) if ctx.needs_input_grad[1] else None
        )
        return of_weights, of_inputs, flow.sum(2)


class _Lookup(Step):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, codes: Tensor) -> Tensor:
        shifts, logs = logits.amax(2).contiguous(), logits.new_empty(*logits.shape[:2], codes.shape[2])
        _launch(kernels.lookup_values, len(logs), logits, codes[:, 0], shifts, logs)
        ctx.save_for_backward(logits, codes[:, 0], shifts)
        return logs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, flow: Tensor) -> tuple[Tensor, None]:
        gradient = flow.new_empty(ctx.saved_tensors[0].shape)
        _launch(kernels.lookup_gradients, len(flow), *ctx.saved_tensors, flow, gradient)
        return gradient, None
