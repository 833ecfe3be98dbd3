"""Keeping files safe: replacing one whole or not at all, and locking a second run out of a folder.

The lock is the system's `flock` on a file, which ends with its process however that ends. So a file that a
killed run left behind is in nobody's way.
"""

import errno
import os
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from weakref import WeakSet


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


_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL  # From a file system without any.
_open_files: WeakSet[BinaryIO] = WeakSet()


def _close_in_child() -> None:
    """A forked process shares its parent's locks, and a loader's worker may outlive its parent."""
    for file in _open_files:
        file.close()


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_close_in_child)


class Lock:
    """The lock of `folder`. Where the system has no locks, taking it always succeeds."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / ".lock"
        self._file: BinaryIO | None = None

    def take(self) -> None:
        """Take the lock, or take it anew if its file has been deleted."""
        if sys.platform == "win32":
            return
        while not self._is_held():  # Its last holder may delete the file between the opening and the locking.
            self.release()
            # NFS locks only a file that is open for writing, which one that another user left cannot be.
            is_anothers = self._path.exists() and not os.access(self._path, os.W_OK)
            file = self._path.open("rb" if is_anothers else "ab", buffering=0)
            _open_files.add(file)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                raise BlockingIOError(
                    f"another run is keeping its checkpoints in {self._path.parent}; "
                    "wait for it to end, or use another folder"
                ) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    file.close()
                    cause = "is read-only for this user" if is_anothers else f"failed ({error.strerror})"
                    raise OSError(
                        f"cannot tell whether another run is using {self._path.parent}, since its lock "
                        f"{cause}; if none is, delete {self._path}, or else use another folder"
                    ) from error
            self._file = file

    def release(self) -> None:
        """Give the lock up, and leave no file."""
        if self._is_held():
            with suppress(OSError):
                self._path.unlink()
        if self._file is not None:
            self._file.close()

    def _is_held(self) -> bool:
        if self._file is None or self._file.closed:
            return False
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except OSError:
            return False
