"""Writing a file so that a kill or a full disk leaves the old one whole."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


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
    try:
        with file:
            if destination.exists():
                shutil.copymode(destination, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(destination)
    finally:
        draft.unlink(missing_ok=True)
    # This makes the rename itself survive a power cut. Not every system can do it for a folder.
    with suppress(OSError):
        folder = os.open(destination.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
