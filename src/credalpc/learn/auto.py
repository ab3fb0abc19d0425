"""From a structure, or ``"auto"``, and training rows to a circuit."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.circuit import Circuit
from credalpc.learn.base import Structure
from credalpc.learn.blend import choose_density
from credalpc.learn.forest import Forest
from credalpc.learn.search import choose_classifier
from credalpc.learn.validation import Fold, HeldOut, folds_of
from credalpc.model.leaves.kernel import KernelDensity
from credalpc.recipes import is_auto
from credalpc.train.data import TrainingSet

#: With fewer held-out rows than this, a choice among structures would be noise.
_FEWEST_ROWS = 20
#: A fold of a given structure is fitted on at most this many rows.
_MOST_ROWS = 100_000


@dataclass(frozen=True)
class Learned:
    """A circuit and how it came about.

    Attributes
    ----------
    folds : list of pairs
        Circuits like it, each with the indices of rows whose classes it never saw.
    """

    circuit: Circuit
    structure: Structure
    description: str
    folds: list[tuple[Circuit, Ints]] = field(default_factory=list)


def _trainer(structure: Structure, training: Any) -> Any:
    return structure.default_training() if is_auto(training) else training


def _learned(
    structure: Structure, training: Any, data: TrainingSet, rng: np.random.Generator, reason: str = ""
) -> Learned:
    circuit = structure.learn(data, rng, _trainer(structure, training))
    keeps_rows = "; it keeps the training rows, in bins" * (KernelDensity in circuit.layout.families)
    return Learned(circuit, structure, f"{structure!r}{reason}{keeps_rows}")


def _refitted(
    structure: Structure, trainer: Any, data: TrainingSet, folds: list[Fold], rng: np.random.Generator
) -> list[Circuit]:
    """The structure's circuit on each fold. Training is worth doing on just one, and on all its rows."""
    if trainer is not None:
        parts = (replace(data, values=data.values[fold.fitted]) for fold in folds[:1])
        return [structure.learn(part, rng, trainer) for part in parts]
    circuits = []
    for fold in folds:
        circuits.append(
            structure.learn(data.take(np.sort(rng.permutation(fold.fitted)[:_MOST_ROWS])), rng, None)
        )
        data.progress("Cross-validating", len(circuits), len(folds))
    return circuits


def learn_classifier(
    structure: Structure | str,
    data: TrainingSet,
    rng: np.random.Generator,
    *,
    training: Any = "auto",
    costs: Floats | None = None,
    held_out: bool = False,
) -> Learned:
    """Learn a circuit over the features and the class. ``held_out`` asks for folds, and changes nothing else."""
    assert data.target is not None
    automatic = is_auto(structure)
    final, trials = (np.random.default_rng(seed) for seed in rng.integers(2**63, size=2))
    folds = folds_of(data, trials) if automatic or held_out else []
    rows, circuits = sum(len(fold.held) for fold in folds), list[Circuit]()
    if automatic and rows >= _FEWEST_ROWS and len(data.variables) > 1:
        choice = choose_classifier(HeldOut.of(data, folds, costs, trials), trials)
        chosen, circuits, reason = choice.structure, choice.circuits, f", cross-validated on {rows:,} rows"
    else:
        chosen = structure if isinstance(structure, Structure) else Forest()
        reason = ", as there are too few rows to choose" * automatic
    learned, trainer = _learned(chosen, training, data, final, reason), _trainer(chosen, training)
    if not held_out:
        return learned
    if trainer is not None or not circuits:
        circuits = _refitted(chosen, trainer, data, folds, trials)
    return replace(
        learned, folds=[(circuit, fold.held) for circuit, fold in zip(circuits, folds, strict=False)]
    )


def learn_density(
    structure: Structure | str, data: TrainingSet, rng: np.random.Generator, *, training: Any = "auto"
) -> Learned:
    """Learn a circuit over all columns."""
    if isinstance(structure, Structure):
        return _learned(structure, training, data, rng)
    return _learned(choose_density(data, rng), training, data, rng, ", chosen automatically")
