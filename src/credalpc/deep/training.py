"""Epochs of Adam, with early stopping and checkpoints."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from credalpc.arrays import Floats, Ints
from credalpc.deep.module import Differentiable
from credalpc.deep.optimizer import Stepper
from credalpc.errors import DataError, ModelFileError
from credalpc.formats.modelfile import read_container, refusing_invalid, write_container
from credalpc.model.layout import Layout

# The learning rate falls to this share of its start.
_FINAL_RATE = 0.02
# With fewer validation rows, stopping on them would be chance.
_FEWEST_HELD = 10


@dataclass(frozen=True)
class Settings:
    """The parameters of `credalpc.Adam` that decide the result, with defaults filled in."""

    epochs: int
    batch_size: int
    learning_rate: float
    discriminative: float
    dropout: float
    validation: float
    patience: int | None
    restart: int | None


@dataclass
class _State:
    """How far a run has come. ``losses`` has the validation loss before training and after each epoch."""

    seed: int
    epoch: int = 0
    losses: list[float] = field(default_factory=list)

    @property
    def stale(self) -> int:
        """The epochs since the best one."""
        return len(self.losses) - 1 - int(np.argmin(self.losses)) if self.losses else 0


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Keep torch to the threads that the caller is allowed."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, threads))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def row_losses(module: Differentiable, batch: Tensor, discriminative: float) -> Tensor:
    """The cross-entropy of the class, blended with the negative log-likelihood per variable.

    A row that the circuit rules out has no gradient to follow, and counts as zero.
    """
    if discriminative:
        labels = batch[:, module.target]
        joint, evidence = module.layers(module.source(), batch, torch.stack([labels, labels * math.nan]))
    else:
        joint = evidence = module(batch)
    losses = discriminative * (evidence - joint) - (1 - discriminative) / batch.shape[1] * joint
    return torch.where(joint.isinf(), 0.0, losses)


class Run:
    """Train a module on encoded rows, and keep the parameters that did best on held-out ones."""

    def __init__(
        self, module: Differentiable, values: Floats, settings: Settings, seed: int, checkpoint: Any = None
    ) -> None:
        self.module, self.settings, self.state = module, settings, _State(seed)
        self.rows = torch.from_numpy(np.require(values, np.float64, ["C", "W"])).to(module.device)
        # Adam's own epsilon would swamp the gradients of a loss that is a mean over many variables.
        scale = 1.0 if settings.discriminative else values.shape[1]
        self.stepper = Stepper(
            module, lambda batch: scale * row_losses(module, batch, settings.discriminative).mean()
        )
        self._best = [parameter.detach().clone() for parameter in self.stepper.parameters if self._held]
        self._path = None
        if checkpoint is not None:
            layout, size = module.layout, sum(parameter.numel() for parameter in self.stepper.parameters)
            # One fit may train several circuits, such as one for held-out rows, so each has its own file.
            task = _digest((settings, module.target, size), values, layout.kinds, layout.widths)
            self._path = Path(checkpoint, f"{task[:16]}.checkpoint")
            self._start = _digest(seed, layout.links, layout.parameters)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._load(self._path) if self._path.exists() else self._save(self._path)

    @property
    def _held(self) -> int:
        held = int(self.settings.validation * len(self.rows))
        return held if held >= _FEWEST_HELD else 0

    def _split(self) -> tuple[Ints, Ints]:
        order = np.random.default_rng(self.state.seed).permutation(len(self.rows))
        return order[self._held :], order[: self._held]

    def finish(self, progress: Callable[[str, int, int], None]) -> Layout:
        """Run the remaining epochs, and return the circuit with the counts of the rows it was trained on."""
        settings, state, (training, held) = self.settings, self.state, self._split()
        steps = math.ceil(len(training) / settings.batch_size)
        self.stepper.restart_at(state.epoch * steps)
        if not state.losses:
            self._validate(held)
        while state.epoch < settings.epochs and state.stale < (settings.patience or math.inf):
            self._epoch(training, steps, progress)
            state.epoch += 1
            self._validate(held)
            if self._path is not None:
                self._save(self._path)
        progress("Training with Adam", settings.epochs * steps, settings.epochs * steps)
        _copy(self._best, self.stepper.parameters)
        return self.module.to_layout(self.module.counts(self._batches(training)))

    def _batches(self, indices: Ints) -> Iterator[Tensor]:
        chosen = torch.from_numpy(indices).to(self.rows.device)
        return (self.rows.index_select(0, part) for part in torch.split(chosen, self.settings.batch_size))

    def _epoch(self, training: Ints, steps: int, progress: Callable[[str, int, int], None]) -> None:
        settings, target = self.settings, self.module.target
        # Each epoch has a stream of its own, so that a resumed run draws what an unbroken one would.
        rng = np.random.default_rng([self.state.seed, self.state.epoch])
        noise = torch.Generator(self.rows.device).manual_seed(int(rng.integers(2**63)))
        chances = torch.full(self.rows.shape[1:], settings.dropout, device=self.rows.device)
        if target is not None:
            chances[target] = 0.0
        period = settings.restart or settings.epochs * steps
        for step, batch in enumerate(self._batches(rng.permutation(training)), self.state.epoch * steps):
            progress("Training with Adam", step, settings.epochs * steps)
            if settings.dropout:
                batch.masked_fill_(
                    torch.rand(batch.shape, generator=noise, device=batch.device) < chances, math.nan
                )
            wave = (1 + math.cos(math.pi * (step % period) / period)) / 2
            self.stepper.step(batch, settings.learning_rate * (_FINAL_RATE + (1 - _FINAL_RATE) * wave))
        if any(parameter.isnan().any() for parameter in self.stepper.parameters):
            raise DataError(
                f"training diverged in epoch {self.state.epoch + 1}: try a learning_rate below "
                f"{settings.learning_rate}"
            )

    @torch.no_grad()
    def _validate(self, held: Ints) -> None:
        if len(held):
            share = self.settings.discriminative
            total = sum(row_losses(self.module, batch, share).double().sum() for batch in self._batches(held))
            self.state.losses.append(float(np.nan_to_num(float(total) / len(held), nan=1e300)))
            if self.state.stale == 0:
                _copy(self.stepper.parameters, self._best)

    def _groups(self) -> dict[str, list[Tensor]]:
        stepper = self.stepper
        groups = {"parameters": stepper.parameters, "means": stepper.means, "squares": stepper.squares}
        return {**groups, "best": self._best} if self._best else {**groups}

    def _save(self, path: Path) -> None:
        # Flat, since folds are cut differently on each kind of device.
        arrays = {
            name: torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu().numpy()
            for name, tensors in self._groups().items()
        }
        write_container(path, {"kind": "checkpoint", "start": self._start, **asdict(self.state)}, arrays)

    def _load(self, path: Path) -> None:
        contents, arrays = read_container(path)
        with refusing_invalid(path):
            if contents["start"] != self._start:
                raise ModelFileError(
                    f"{os.fspath(path)} is from a run with another seed or starting circuit. Resume with the "
                    "same fixed random_state, or delete the file to start again"
                )
            self.state = _State(int(contents["seed"]), int(contents["epoch"]), list(contents["losses"]))
            for name, tensors in self._groups().items():
                ends = np.cumsum([tensor.numel() for tensor in tensors])[:-1]
                parts = zip(np.split(arrays[name], ends), tensors, strict=True)
                _copy([torch.tensor(part.reshape(tensor.shape)) for part, tensor in parts], tensors)


@torch.no_grad()
def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=False):
        target.copy_(source)


def _digest(plain: object, *arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256(repr((plain, [array.shape for array in arrays])).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
