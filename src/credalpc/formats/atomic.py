"""Writing a file so that a kill or a full disk leaves the old one whole."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty file to write to, which replaces ``path`` if the block ends without an error.

    The file lies beside ``path`` and ends like it, for writers that choose a format by name. Close it before
    the block ends. As with a plain write, links are followed and an existing file keeps its permissions.
    """
    destination = Path(path)
    if destination.exists() and not destination.is_file():
        # A pipe or a device has no old contents to protect, and must not be replaced.
        yield destination
        return
    destination = destination.resolve()
    draft = destination.with_name(f".{secrets.token_hex(6)}.{destination.name[-48:]}")
    try:
        if destination.exists() and not os.access(destination, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        if destination.exists():
            shutil.copymode(destination, draft)
        yield draft
        _sync(draft, os.O_WRONLY)
        draft.replace(destination)
    finally:
        draft.unlink(missing_ok=True)
    # This makes the rename itself survive a power cut. Not every system can do it for a folder.
    with suppress(OSError):
        _sync(destination.parent, os.O_RDONLY)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
