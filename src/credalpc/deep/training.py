"""Epochs of Adam, with early stopping and checkpoints, in one process or several."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from credalpc.arrays import Floats, Ints
from credalpc.deep.checkpoints import Best, Checkpoint, State, as_arrays, digest, overwrite
from credalpc.deep.devices import return_memory
from credalpc.deep.module import Differentiable
from credalpc.deep.optimizer import Stepper
from credalpc.deep.team import Team
from credalpc.errors import DataError
from credalpc.model.layout import Layout

#: Called with the steps that are done, and those of all epochs.
Report = Callable[[int, int], None]

# The learning rate falls to this share of its start.
_FINAL_RATE = 0.02


class Examples(NamedTuple):
    """Encoded rows, with the indices of those that are validated on and of those that are trained on."""

    values: Floats
    held: Ints
    training: Ints


@dataclass(frozen=True)
class Settings:
    """All that `credalpc.Adam` decides about the result, with defaults filled in."""

    model: str
    epochs: int
    batch_size: int
    learning_rate: float
    memory: float
    warm_up: int
    discriminative: float
    dropout: float
    validation: float
    patience: int | None
    restart: int | None

    def rate(self, step: int, steps: int) -> float:
        """The learning rate at one of so many steps."""
        period = self.restart or steps
        wave = (1 + math.cos(math.pi * (step % period) / period)) / 2
        risen = min(1, (step + 1) / (1 + min(self.warm_up, steps // 10)))
        return self.learning_rate * risen * (_FINAL_RATE + (1 - _FINAL_RATE) * wave)


def train(
    module: Differentiable, examples: Examples, settings: Settings, seed: int, checkpoint: Any, report: Report
) -> Layout:
    """Train a module in place on encoded rows, and return its circuit with the counts of those rows."""
    run = _Run(module, examples, settings, seed)
    # The moments are gone by the time that the result, in double precision, needs room.
    run.descend(checkpoint, report)
    return module.to_layout(run.counts())


def _own_loss(module: Differentiable, team: Team, discriminative: float, batch: Tensor) -> Tensor:
    """This worker's part of the batch's total loss.

    A row's is the cross-entropy of its class, blended with its negative log-likelihood per variable. One that the
    circuit rules out has no gradient to follow, and counts as zero.
    """
    rows, weight = team.share(batch)
    if discriminative:
        labels = rows[:, module.target]
        joint, evidence = module.layers(module.source(), rows, torch.stack([labels, labels * math.nan]))
    else:
        joint = evidence = module(rows)
    losses = discriminative * (evidence - joint) - (1 - discriminative) / rows.shape[1] * joint
    return weight * torch.where(joint.isinf(), 0.0, losses).sum(dtype=torch.float64)


def _constants(module: Differentiable) -> list[Tensor]:
    """What gives the trained parameters their meaning, such as standard units and a network's frequencies.

    Tensors of one name stay together, so that the order of the numbers does not depend on how folds are cut.
    """
    buffers = sorted(module.named_buffers(), key=lambda named: named[0].rpartition(".")[2])
    fixed = [own for own in module.parameters() if not own.requires_grad]
    return [own for _, own in buffers if own.is_floating_point()] + fixed


class _Run:
    def __init__(self, module: Differentiable, examples: Examples, settings: Settings, seed: int) -> None:
        self.module, self.settings, self.seed = module, settings, seed
        self.values, self.held, self.training = examples
        self.rows = torch.from_numpy(np.require(self.values, np.float64, ["C", "W"])).to(module.device)
        self.team = Team(module.device)
        self.loss = partial(_own_loss, module, self.team, settings.discriminative)
        self.steps = math.ceil(len(self.training) / settings.batch_size)

    def descend(self, folder: Any, report: Report) -> None:
        """Run the remaining epochs, and leave the parameters that did best on the held-out rows."""
        settings, best = self.settings, Best()
        # Adam's own epsilon would swamp the gradients of a loss that is a mean over many variables.
        scale = 1.0 if settings.discriminative else self.rows.shape[1]
        stepper = Stepper(self.module, lambda batch: self.loss(batch) * (scale / len(batch)), settings.memory)
        return_memory()
        state, checkpoint = self._begin(stepper, best, folder)
        if not state.losses:
            self._validate(state, stepper, best)
        while state.epoch < settings.epochs and state.stale < (settings.patience or math.inf):
            self._epoch(state.epoch, stepper, report)
            state.epoch += 1
            self._validate(state, stepper, best)
            if checkpoint is not None:
                checkpoint.save(state)
        report(settings.epochs * self.steps, settings.epochs * self.steps)
        parameters = stepper.parameters
        del stepper, checkpoint
        return_memory()
        if state.stale:
            if self.team.rank == 0:
                overwrite(parameters, best.flat())
            self.team.follow(parameters)

    def _begin(self, stepper: Stepper, best: Best, folder: Any) -> tuple[State, Checkpoint | None]:
        """Bring every worker to where the first one starts or resumes. That one alone keeps files."""
        team, state, checkpoint = self.team, State(), None
        if team.size > 1 or folder is not None:
            task = self._task(stepper)
            draws = digest((task, self.seed), [self.module.layout.links])
            if not team.agrees((draws, [own.shape for own in stepper.parameters])):
                raise DataError(
                    "the workers differ in their rows, circuit, settings, threads or seed: give each the whole "
                    "table, and the same fixed random_state"
                )
            if folder is not None and team.rank == 0:
                start = digest(draws, as_arrays([*stepper.parameters, *_constants(self.module)]))
                checkpoint = Checkpoint(folder, task, start, stepper, best)
                state = checkpoint.resume()
        state = team.first(state)
        team.follow([*stepper.parameters, *stepper.means, *stepper.squares])
        stepper.restart_at(state.epoch * self.steps)
        return state, checkpoint

    def _task(self, stepper: Stepper) -> str:
        """A digest of what is trained, and how, whatever the seed."""
        layout, size = self.module.layout, sum(map(torch.numel, stepper.parameters))
        plain = self.settings, self.module.target, self.values.shape, size
        return digest(plain, (self.values, layout.kinds, layout.widths))

    def _batches(self, indices: Ints) -> Iterator[Tensor]:
        chosen = torch.from_numpy(indices).to(self.rows.device)
        return (self.rows.index_select(0, part) for part in torch.split(chosen, self.settings.batch_size))

    def _epoch(self, epoch: int, stepper: Stepper, report: Report) -> None:
        settings, device, total = self.settings, self.rows.device, self.settings.epochs * self.steps
        # Each epoch has a stream of its own, so that a resumed run draws what an unbroken one would.
        rng = np.random.default_rng([self.seed, epoch])
        noise = torch.Generator(device).manual_seed(int(rng.integers(2**63)))
        chances = torch.full(self.rows.shape[1:], settings.dropout, device=device)
        if self.module.target is not None:
            chances[self.module.target] = 0.0
        for step, batch in enumerate(self._batches(rng.permutation(self.training)), epoch * self.steps):
            report(step, total)
            if settings.dropout:
                batch.masked_fill_(
                    torch.rand(batch.shape, generator=noise, device=device) < chances, math.nan
                )
            stepper.step(batch, settings.rate(step, total))
        if any(parameter.isnan().any() for parameter in stepper.parameters):
            raise DataError(
                f"training diverged in epoch {epoch + 1}: try a learning_rate below {settings.learning_rate}"
            )

    @torch.no_grad()
    def _validate(self, state: State, stepper: Stepper, best: Best) -> None:
        if len(self.held):
            total = self.team.total(torch.stack([*map(self.loss, self._batches(self.held))]).sum())
            state.losses.append(float(np.nan_to_num(float(total) / len(self.held), nan=1e300)))
            if state.stale == 0 and self.team.rank == 0:
                best.keep(as_arrays(stepper.parameters))

    def counts(self) -> Floats:
        """How many of the training rows reach each unit."""
        rows, weight = self.team.share(torch.from_numpy(self.training))
        counts = weight * self.module.counts(self._batches(rows.contiguous().numpy()))
        return self.team.total(torch.from_numpy(counts).to(self.rows.device)).cpu().numpy()
