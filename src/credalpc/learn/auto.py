"""From a structure, or ``"auto"``, and training rows to a circuit."""

from dataclasses import dataclass, field, replace

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.circuit import Circuit
from credalpc.learn.base import Structure
from credalpc.learn.blend import choose_density
from credalpc.learn.forest import Forest
from credalpc.learn.search import choose_classifier
from credalpc.learn.validation import HeldOut, folds_of
from credalpc.model.leaves.kernel import KernelDensity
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


def _is_auto(structure: object) -> bool:
    if not isinstance(structure, Structure) and not (isinstance(structure, str) and structure == "auto"):
        raise ValueError(f"structure must be 'auto' or a structure such as Forest(), not {structure!r}")
    return isinstance(structure, str)


def _circuit(structure: Structure, data: TrainingSet, rng: np.random.Generator) -> Circuit:
    return Circuit(structure.build(data, rng), data.variables)


def _learned(structure: Structure, data: TrainingSet, rng: np.random.Generator, reason: str = "") -> Learned:
    description = " ".join(repr(structure).split())
    circuit = _circuit(structure, data, rng)
    keeps_rows = "; it keeps the training rows, in bins" * (KernelDensity in circuit.layout.families)
    return Learned(circuit, structure, description + reason + keeps_rows)


def learn_classifier(
    structure: Structure | str,
    data: TrainingSet,
    rng: np.random.Generator,
    *,
    costs: Floats | None = None,
    held_out: bool = False,
) -> Learned:
    """Learn a circuit over the features and the class. ``held_out`` asks for folds, and changes nothing else."""
    assert data.target is not None
    automatic = _is_auto(structure)
    final, trials = (np.random.default_rng(seed) for seed in rng.integers(2**63, size=2))
    folds = folds_of(data, trials) if automatic or held_out else []
    rows = sum(len(fold.held) for fold in folds)
    if automatic and rows >= _FEWEST_ROWS and len(data.variables) > 1:
        choice = choose_classifier(HeldOut.of(data, folds, costs, trials), trials)
        learned = _learned(choice.structure, data, final, f", chosen on {rows:,} held-out rows")
        circuits = choice.circuits
    else:
        given, circuits = structure if isinstance(structure, Structure) else Forest(), []
        learned = _learned(given, data, final, ", as there are too few rows to choose" * automatic)
        for fold in folds if held_out else ():
            fitted = np.sort(trials.permutation(fold.fitted)[:_MOST_ROWS])
            circuits.append(_circuit(given, data.take(fitted), trials))
            data.progress("Cross-validating", len(circuits), len(folds))
    if not held_out:
        return learned
    return replace(
        learned, folds=[(circuit, fold.held) for circuit, fold in zip(circuits, folds, strict=True)]
    )


def learn_density(structure: Structure | str, data: TrainingSet, rng: np.random.Generator) -> Learned:
    """Learn a circuit over all columns."""
    if _is_auto(structure):
        return _learned(choose_density(data, rng), data, rng, ", chosen automatically")
    assert isinstance(structure, Structure)
    return _learned(structure, data, rng)
