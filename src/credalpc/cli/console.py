"""What a command shows: results on standard output; progress, notes and warnings on standard error."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

_MOST_WARNINGS = 10


def printable(text: object) -> str:
    """The text with control characters spelt out, so that a cell cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def say(text: str = "") -> None:
    """Print one line of a result."""
    print(printable(text))


def remark(text: str) -> None:
    """Print one line that is not part of the result."""
    print(printable(text), file=sys.stderr, flush=True)


def show_table(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    """Print rows in columns, with those at the positions ``right`` aligned to the right. Nothing is cut."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = (gaps[at] + cell if at in right else cell + gaps[at] for at, cell in enumerate(row))
        print(("  " + "  ".join(padded)).rstrip())


class Bar:
    """One progress bar that follows the task in hand. It suits the estimators' ``progress`` argument."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task: tuple[str, TaskID] | None = None

    def __call__(self, task: str, done: int = 0, total: int | None = None) -> None:
        if self._task is None or self._task[0] != task:
            if self._task is not None:
                self._progress.remove_task(self._task[1])
            self._task = task, self._progress.add_task(printable(task), total=total)
        self._progress.update(self._task[1], completed=done, total=total)


@contextmanager
def working(*, bar: bool = True) -> Iterator[Bar]:
    """Show progress on a terminal, say when numba compiles, and print each warning as one line."""
    console = Console(stderr=True, soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    progress = Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (bar and console.is_terminal),
    )
    with progress, _announcing_compilation(), _plain_warnings():
        yield Bar(progress)


@contextmanager
def _announcing_compilation() -> Iterator[None]:
    from numba.core import event

    class Announcer(event.Listener):
        silent = False

        def on_start(self, _: Any) -> None:
            if not self.silent:
                self.silent = True
                remark("Compiling for this machine. The result is kept, so later runs skip this step.")

        def on_end(self, _: Any) -> None:
            pass

    # numba sends this event only when its cache has no compiled form to load.
    with event.install_listener("numba:compile", Announcer()):
        yield


@contextmanager
def _plain_warnings() -> Iterator[None]:
    shown: set[str] = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        text = " ".join(str(message).split())
        if text not in shown and len(shown) <= _MOST_WARNINGS:
            shown.add(text)
            remark(f"warning: {text if len(shown) <= _MOST_WARNINGS else 'further warnings are not shown'}")

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
