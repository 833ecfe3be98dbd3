"""Replacing a file whole or not at all."""

import os
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str], draft: str = "", model: Path | None = None) -> Iterator[BinaryIO]:
    """A file named `draft` beside `path`, which is renamed to `path` once it is on the disk.

    It gets the permissions of `model`, which by default is the file that it replaces. Until then it is
    open to its owner alone. If there is no such file, it has the permissions of any new one.
    """
    target, old = Path(path).resolve(), None
    partial = target.with_name(draft or f".{uuid.uuid4().hex}.part")
    with suppress(FileNotFoundError):
        old = (model or target).stat()
    mode = 0o666 if old is None else old.st_mode & 0o600
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if old is not None:
                _copy_permissions(old, file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # The new name should outlast a power cut too. Windows cannot sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    """Copy what this user may. Only root can give a file away, and some file systems have no modes."""
    if sys.platform == "win32":
        return
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
        os.fchown(descriptor, old.st_uid, -1)
