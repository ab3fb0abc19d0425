"""The workers that torchrun starts, which share every batch. Without torchrun, a team of one."""

import atexit
from typing import Any

import torch
from torch import Tensor, distributed

from credalpc.deep.devices import under_torchrun


class Team:
    """Every worker has to make the same calls in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._joined = device, under_torchrun()
        if self._joined and not distributed.is_initialized():
            distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
            atexit.register(_leave)
        self.rank, self.size = (
            (distributed.get_rank(), distributed.get_world_size()) if self._joined else (0, 1)
        )

    def share(self, batch: Tensor) -> tuple[Tensor, float]:
        """This worker's rows and their weight. With none left, it takes part with a row that counts for nothing."""
        return (batch[self.rank :: self.size], 1.0) if self.rank < len(batch) else (batch[:1], 0.0)

    def total(self, tensor: Tensor) -> Tensor:
        """Add up the workers' tensors, in place."""
        if self._joined:
            distributed.all_reduce(tensor)
        return tensor

    def follow(self, tensors: list[Tensor]) -> None:
        """Overwrite these tensors with the first worker's."""
        for tensor in tensors if self._joined else ():
            distributed.broadcast(tensor.detach(), 0)

    def first(self, value: Any) -> Any:
        """The first worker's value."""
        box = [value]
        if self._joined:
            distributed.broadcast_object_list(box, 0, device=self.device)
        return box[0]

    def agrees(self, value: Any) -> bool:
        """Whether every worker has this same value."""
        return not self.total(torch.tensor([int(self.first(value) != value)], device=self.device)).item()


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
