"""What a run puts aside: its best parameters so far, and checkpoints from which it resumes."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from credalpc.deep.optimizer import Stepper
from credalpc.errors import ModelFileError
from credalpc.formats.modelfile import read_container, refusing_invalid, write_container

# Best parameters of more bytes than this wait in a temporary file.
_MOST_IN_MEMORY = 1 << 22


@dataclass
class State:
    """How far a run has come. ``losses`` has the validation loss before training and after each epoch."""

    epoch: int = 0
    losses: list[float] = field(default_factory=list)

    @property
    def stale(self) -> int:
        """The epochs since the best one."""
        return len(self.losses) - 1 - int(np.argmin(self.losses)) if self.losses else 0


class Best:
    """A copy of single-precision tensors, one after another."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def keep(self, arrays: Iterable[NDArray[Any]]) -> None:
        self._file.seek(0)
        for array in arrays:
            self._file.write(array.data)

    def flat(self) -> NDArray[np.float32]:
        self._file.seek(0)
        return np.frombuffer(self._file.read(), np.float32)


class Checkpoint:
    """The file of one run. ``task`` and ``start`` are digests of what it trains, and of where it began."""

    def __init__(
        self, folder: str | os.PathLike[str], task: str, start: str, stepper: Stepper, best: Best
    ) -> None:
        # One fit may train several circuits, such as one for held-out rows, so each has its own file.
        self._path, self._start, self._best = Path(folder, f"{task[:16]}.checkpoint"), start, best
        self._groups = {"parameters": stepper.parameters, "means": stepper.means, "squares": stepper.squares}

    def save(self, state: State) -> None:
        # Flat, since folds are cut differently on each kind of device.
        arrays = {name: np.concatenate([*as_arrays(own)], axis=None) for name, own in self._groups.items()}
        contents = {"kind": "checkpoint", "start": self._start, **asdict(state)}
        write_container(self._path, contents, {**arrays, "best": self._best.flat()})

    def resume(self) -> State:
        """Load the file. If there is none, write one now, so that a bad folder costs no training."""
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self.save(State())
            return State()
        contents, arrays = read_container(self._path)
        with refusing_invalid(self._path):
            if contents["start"] != self._start:
                raise ModelFileError(
                    f"{self._path} is from a run with another seed or starting circuit. Resume with the same "
                    "fixed random_state, or delete the file to start again"
                )
            for name, tensors in self._groups.items():
                overwrite(tensors, arrays[name])
            self._best.keep([arrays["best"]])
            return State(int(contents["epoch"]), list(contents["losses"]))


def as_arrays(tensors: list[Tensor]) -> Iterable[NDArray[Any]]:
    return (tensor.detach().cpu().contiguous().numpy() for tensor in tensors)


@torch.no_grad()
def overwrite(tensors: list[Tensor], flat: NDArray[Any]) -> None:
    ends = np.cumsum([tensor.numel() for tensor in tensors])[:-1]
    for tensor, part in zip(tensors, np.split(flat, ends), strict=True):
        tensor.copy_(torch.tensor(part.reshape(tensor.shape)))


def digest(plain: object, arrays: Iterable[NDArray[Any]]) -> str:
    """A fingerprint of a value's ``repr`` and of the arrays' numbers, however these are cut."""
    found = hashlib.sha256(repr(plain).encode())
    for array in arrays:
        found.update(np.ascontiguousarray(array).data)
    return found.hexdigest()
