"""Where a pass runs: the device, its threads and its memory."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# Calls that run as they are before one is recorded, so that the libraries have set themselves up.
_WARM_UP = 3


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def device_of(device: Any) -> torch.device:
    """A device that exists. Under torchrun, plain ``"cuda"`` is this worker's own GPU."""
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be such as 'cpu', 'cuda' or 'cuda:1', not {device!r}") from error
    if found.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or a CUDA device, not {device!r}")
    if found == torch.device("cuda") and under_torchrun():
        found = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no device '{found}': torch sees {torch.cuda.device_count()} GPUs")
    return found


def dtype_of(dtype: Any) -> torch.dtype:
    """Single precision, which is the default, or double."""
    if dtype not in (None, "float32", "float64", torch.float32, torch.float64):
        raise ValueError(f"dtype must be float32 or float64, not {dtype!r}")
    return torch.float64 if dtype in ("float64", torch.float64) else torch.float32


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Keep torch to the threads that the caller is allowed."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, threads))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def return_memory() -> None:
    """Hand freed memory back. glibc would keep it, and still ask the system anew for each large array."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Replay:
    """Runs one function on batches. On a GPU, whose launches take longer than its kernels, that is recorded.

    The recording is of the last shape that came several times running. A replay overwrites its last result.
    """

    def __init__(self) -> None:
        self._recorded: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None
        self._shape, self._repeats = torch.Size(), 0

    def __call__(self, function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        if not batch.is_cuda:
            return function(batch)
        self._repeats = self._repeats + 1 if batch.shape == self._shape else 0
        self._shape = batch.shape
        with torch.cuda.device(batch.device):
            if self._recorded is None or self._recorded[1].shape != batch.shape:
                if self._repeats < _WARM_UP:
                    return function(batch)
                self._recorded, graph, held = None, torch.cuda.CUDAGraph(), batch.clone()
                # A stream of its own, since recordings on one stream share cuBLAS's workspace.
                with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                    self._recorded = graph, held, function(held)
            graph, held, result = self._recorded
            held.copy_(batch)
            graph.replay()
            return result
