"""Saved models of each kind, as the commands see them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import credalpc
from credalpc.cli.console import remark
from credalpc.data.variables import Variable
from credalpc.tables.options import ReadOptions

if TYPE_CHECKING:
    from credalpc.tables.scoring import ScoringTable


def is_classifier(model: Any) -> bool:
    """Whether the model decides on classes."""
    return hasattr(model, "decide")


def circuit_of(model: Any) -> Any:
    """An estimator's circuit, or the model itself if it is one."""
    return getattr(model, "circuit_", model)


def load_model(path: Path, jobs: int | None = None, epsilon: float | None = None) -> Any:
    """Load a model, to run on this machine's threads and perhaps at another level of imprecision."""
    model = credalpc.load(path)
    if hasattr(model, "materialize"):
        model = model.materialize()
    model.n_jobs = jobs
    if epsilon is not None:
        need_classifier(model, path, "--epsilon")
        model.epsilon = model.epsilon_ = epsilon
    return model


def need_classifier(model: Any, path: Path, purpose: str) -> None:
    """Refuse a model that has no classes."""
    if not is_classifier(model):
        raise ValueError(f"{purpose} needs a classifier, but {path} holds a {type(model).__name__}")


@contextmanager
def open_for(
    model: Any,
    table: str | Path,
    options: ReadOptions,
    *,
    labelled: bool = False,
    target: str | None = None,
    carry: Sequence[str] = (),
) -> Iterator["ScoringTable"]:
    """Open a table for a model, and afterwards pass on what the reader noticed.

    With ``labelled``, the classes are read too: from the column ``target``, or else the one used in training.
    """
    from credalpc.tables.scoring import open_scoring

    variables, unread = list(circuit_of(model).layout.variables), set()
    if hasattr(model, "columns_"):
        variables = [Variable(column.name, column.kind, column.categories) for column in model.columns_]
        unread = {column.name for column in model.columns_ if column.set_aside}
    if is_classifier(model):
        layout = model.circuit_.layout
        variables.append(layout.variables[layout.index[model.target_]])
        unread |= set() if labelled else {model.target_}
    places = {} if target is None else {model.target_: target}
    with open_scoring(table, variables, options, unread=unread, carry=carry, places=places) as opened:
        yield opened
    show_notes(opened.source.notes)


def features(model: Any, frame: Any) -> Any:
    """The frame with exactly the model's columns, which one fitted on an array insists on."""
    if not hasattr(model, "columns_"):
        return frame
    return frame.reindex(columns=[column.name for column in model.columns_])


def show_notes(notes: Sequence[str]) -> None:
    """Print the reader's remarks."""
    for note in notes:
        remark(f"note: {note}")
