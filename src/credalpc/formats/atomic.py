"""Writing a file without loss: never over an input, and so that a kill or a full disk leaves the old one whole."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from credalpc.errors import DataError

_STANDARD_INPUT, _STANDARD_OUTPUT = 0, 1
_drafts: set[Path] = set()


def check_output(path: Path | None, inputs: Iterable[str | Path]) -> None:
    """Refuse, before any work is done, an output that is one of the inputs or has nowhere to go.

    None is standard output and ``-`` is standard input, either of which a shell may have tied to a file.
    """
    if path is not None and path.is_dir():
        raise DataError(f"cannot write {path}: it is a folder")
    if path is not None and not path.parent.is_dir():
        raise DataError(f"cannot write {path}: there is no folder {path.parent}")
    for source in inputs:
        with suppress(OSError):  # What does not exist cannot be overwritten.
            read = os.stat(_STANDARD_INPUT if source == "-" else source)  # noqa: PTH116
            written = os.stat(path or _STANDARD_OUTPUT)  # noqa: PTH116
            if stat.S_ISREG(read.st_mode) and os.path.samestat(read, written):
                name = path or "standard output"
                raise DataError(f"writing to {name} would overwrite the input {source}; choose another file")


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces ``path`` if the block ends without an error. Leave it open.

    As with a plain write, links are followed, a new file gets the usual permissions and an old one keeps its.
    """
    destination = Path(path)
    if destination.exists() and not destination.is_file():
        # A pipe or a device has no old contents to protect, and must not be replaced.
        with destination.open("wb") as stream:
            yield stream
        return
    destination = destination.resolve()
    draft = destination.with_name(f".{destination.name[:48]}.{secrets.token_hex(6)}.part")
    try:
        if destination.exists() and not os.access(destination, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        file = draft.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    _drafts.add(draft)
    try:
        with file:
            if destination.exists():
                shutil.copymode(destination, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(destination)
    except OSError as error:
        # A full disk is reported without a name.
        if error.errno and not error.filename:
            error.filename = os.fspath(path)
        raise
    finally:
        draft.unlink(missing_ok=True)
        _drafts.discard(draft)
    # This makes the rename itself survive a power cut. Not every system can do it for a folder.
    with suppress(OSError):
        folder = os.open(destination.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_drafts() -> None:
    """Remove the unfinished files of every thread, before the process ends without unwinding."""
    for draft in list(_drafts):
        with suppress(OSError):
            draft.unlink()
