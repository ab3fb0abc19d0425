"""Training by gradients, in torch."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from credalpc.circuit import Circuit
from credalpc.model.layout import Layout
from credalpc.model.leaves.gaussian import Gaussian
from credalpc.recipes import check_range, check_whole
from credalpc.train.base import Trainer
from credalpc.train.copies import held_count, hold_out
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import table_marginals

if TYPE_CHECKING:
    from credalpc.deep.module import Differentiable


class Pace(NamedTuple):
    """What suits one kind of parameters: the default rate, Adam's second beta, and the steps to reach that rate."""

    rate: float
    memory: float
    warm_up: int


_PACE = Pace(rate=0.05, memory=0.999, warm_up=0)
# With few rows, batches shrink so that an epoch still has this many steps.
_LEAST_STEPS, _BATCH, _LEAST_BATCH = 16, 256, 16
_TASK = "Training with Adam"


class Adam(Trainer):
    """Fit a circuit's own weights and leaves by Adam. It needs torch, from the ``deep`` extra.

    The loss of a row is ``discriminative * -log P(class | cells)`` plus ``(1 - discriminative)`` times its
    negative log-likelihood per variable (Peharz et al., "Random Sum-Product Networks", 2019). Missing cells are
    marginalised. The trained circuit has the counts that `ImpreciseDirichlet` needs.

    Parameters
    ----------
    epochs : int
        The most passes over the rows.
    batch_size : int, optional
        By default 256, or a sixteenth of a smaller table.
    learning_rate : float, optional
        Where the rate starts; it falls along a cosine to a fiftieth of that. By default 0.05, or for the
        networks of a `PIC` 0.005 on tables and 0.01 on images.
    discriminative : float from 0 to 1
        0 is maximum likelihood, and 1 the cross-entropy of the class alone.
    device : str
        ``"cpu"``, ``"cuda"`` or ``"cuda:1"``.
    dropout : float from 0 to 0.99
        The chance that a cell is marginalised in a step. The class never is.
    validation : float from 0 to 0.99
        The share of the rows that is held out, each with its copies, if that is ten or more. The epoch with
        the least loss on them is the one returned.
    patience : int or None
        Stop after this many epochs without a new best.
    restart : int, optional
        Start the cosine again after this many steps. By default it spans all the epochs; 1 keeps the
        rate constant.
    checkpoint : folder, optional
        Each epoch is saved there. The same call, with the same fixed ``random_state``, resumes from the last
        one and ends as if it had not been interrupted.
    """

    def __init__(
        self,
        epochs: int = 30,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        discriminative: float = 0.0,
        device: Any = "cpu",
        *,
        dropout: float = 0.0,
        validation: float = 0.1,
        patience: int | None = 10,
        restart: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.discriminative = discriminative
        self.device = device
        self.dropout = dropout
        self.validation = validation
        self.patience = patience
        self.restart = restart
        self.checkpoint = checkpoint

    def train(self, circuit: Circuit, data: TrainingSet, rng: np.random.Generator) -> Circuit:
        from credalpc.deep.module import CircuitModule

        self.check(data)
        floors = None
        if Gaussian in circuit.layout.families:
            table = table_marginals(data)
            floors = table.scale * np.sqrt(table.floor)
        module = CircuitModule(circuit.layout, data.target, self.device, floors=floors)
        # The module has its own copy, so a start that the caller does not hold is freed here.
        n_jobs = circuit.n_jobs
        del circuit
        trained = Circuit.from_layout(self.run(module, data, rng, _PACE))
        trained.n_jobs = n_jobs
        return trained

    def run(
        self,
        module: "Differentiable",
        data: TrainingSet,
        rng: np.random.Generator,
        pace: Pace,
        model: str = "",
    ) -> Layout:
        """Train a module in place, and return the circuit that it then stands for.

        ``model`` describes whatever the circuit's shape does not tell, for the name of a checkpoint.
        """
        from credalpc.deep.devices import limited_threads
        from credalpc.deep.training import Examples, Settings, train

        settings = Settings(
            model=model,
            epochs=int(self.epochs),
            batch_size=int(
                self.batch_size or np.clip(len(data.values) // _LEAST_STEPS, _LEAST_BATCH, _BATCH)
            ),
            learning_rate=float(self.learning_rate or pace.rate),
            memory=pace.memory,
            warm_up=pace.warm_up,
            discriminative=float(self.discriminative),
            dropout=float(self.dropout),
            validation=float(self.validation),
            patience=self.patience and int(self.patience),
            restart=self.restart and int(self.restart),
        )
        if not any(parameter.requires_grad for parameter in module.parameters()):
            return module.to_layout()
        seed = int(rng.integers(2**63))
        rows = Examples(data.values, *hold_out(data, held_count(settings.validation, len(data.values)), seed))
        with limited_threads(data.threads):
            return train(module, rows, settings, seed, self.checkpoint, partial(data.progress, _TASK))

    def check(self, data: TrainingSet) -> None:
        """Refuse parameters that are out of range, or that these rows cannot be trained with."""
        check_whole("epochs", self.epochs, least=0)
        for name in ("batch_size", "patience", "restart"):
            if getattr(self, name) is not None:
                check_whole(name, getattr(self, name))
        if self.learning_rate is not None:
            check_range("learning_rate", self.learning_rate, 0, 1e6, above=True)
        check_range("discriminative", self.discriminative, 0, 1)
        check_range("dropout", self.dropout, 0, 0.99)
        check_range("validation", self.validation, 0, 0.99)
        if self.discriminative and data.target is None:
            raise ValueError(f"discriminative={self.discriminative} needs a class column, and there is none")
