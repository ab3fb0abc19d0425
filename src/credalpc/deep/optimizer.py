"""One step of Adam."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

# Steps that run as they are before one is recorded, so that the libraries have set themselves up.
_WARM_UP = 3


class Stepper:
    """Minimise ``loss(batch)`` over a module's parameters.

    Each tensor is updated the moment its gradient is known, while both are in the cache, and the gradient is
    then dropped. On a GPU the whole step is recorded once and replayed, since launches would otherwise take
    longer than the kernels.
    """

    def __init__(self, module: nn.Module, loss: Callable[[Tensor], Tensor]) -> None:
        self.parameters: list[Tensor] = [own for own in module.parameters() if own.requires_grad]
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._device = self.parameters[0].device
        self._counts = torch.zeros(len(self.parameters), device=self._device)
        self._rate = torch.zeros((), device=self._device)
        self._loss, self._warm = loss, 0
        self._recorded: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def restart_at(self, step: int) -> None:
        """Say how many steps lie behind ``means`` and ``squares``."""
        self._counts.fill_(step)

    def _update(self, index: int, parameter: Tensor) -> None:
        assert parameter.grad is not None
        adam(
            [parameter],
            [parameter.grad],
            [self.means[index]],
            [self.squares[index]],
            [],
            [self._counts[index]],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
        parameter.grad = None

    def _run(self, batch: Tensor) -> None:
        hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._update, index))
            for index, parameter in enumerate(self.parameters)
        ]
        try:
            with torch.enable_grad():
                torch.autograd.backward(self._loss(batch))
        finally:
            for hook in hooks:
                hook.remove()

    def step(self, batch: Tensor, rate: float) -> None:
        self._rate.fill_(rate)
        if self._device.type != "cuda":
            return self._run(batch)
        with torch.cuda.device(self._device):
            if self._recorded is None and self._warm >= _WARM_UP:
                self._recorded = torch.cuda.CUDAGraph(), batch.clone()
                with torch.cuda.graph(self._recorded[0]):
                    self._run(self._recorded[1])
            if self._recorded is None or self._recorded[1].shape != batch.shape:
                self._warm += 1
                return self._run(batch)
            self._recorded[1].copy_(batch)
            return self._recorded[0].replay()
