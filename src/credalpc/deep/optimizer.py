"""One step of Adam."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from credalpc.deep.devices import Replay
from credalpc.deep.team import Team


class Stepper:
    """Minimise ``loss(batch)``, added up over the `Team`, in a module's parameters.

    Each tensor is updated the moment its gradient is known, while both are in the cache, and the gradient is
    then dropped.
    """

    def __init__(self, module: nn.Module, loss: Callable[[Tensor], Tensor], memory: float = 0.999) -> None:
        self.parameters: list[Tensor] = [own for own in module.parameters() if own.requires_grad]
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        device = self.parameters[0].device
        self._counts = torch.zeros(len(self.parameters), device=device)
        self._rate = torch.zeros((), device=device)
        self._loss, self._memory, self._team, self._replay = loss, memory, Team(device), Replay()

    def restart_at(self, step: int) -> None:
        """Say how many steps lie behind ``means`` and ``squares``."""
        self._counts.fill_(step)

    def step(self, batch: Tensor, rate: float) -> None:
        self._rate.fill_(rate)
        self._replay(self._descend, batch)

    def _descend(self, batch: Tensor) -> Tensor:
        hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._update, index))
            for index, parameter in enumerate(self.parameters)
        ]
        try:
            with torch.enable_grad():
                torch.autograd.backward(loss := self._loss(batch))
            return loss.detach()
        finally:
            for hook in hooks:
                hook.remove()

    def _update(self, index: int, parameter: Tensor) -> None:
        assert parameter.grad is not None
        adam(
            [parameter],
            [self._team.total(parameter.grad)],
            [self.means[index]],
            [self.squares[index]],
            [],
            [self._counts[index]],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=self._memory,
            lr=self._rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
        parameter.grad = None
