"""Linux's two kinds of byte-range lock, and descriptors that are safe to close.

A process lock (POSIX) is what SQLite takes. Closing any descriptor of a file drops every process
lock on that file, whoever in the process took it. A descriptor lock (open file description lock)
lasts until it is released. The two kinds conflict with each other, even within one process.
"""

import fcntl
import os
import struct
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

from actors.store.drivers.forking import after_fork_from_c

READ, WRITE, UNLOCK = fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK

# A Python that was built against old headers lacks these names.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi0q")  # Type, whence, start, length, pid.


class Span(NamedTuple):
    start: int
    length: int = 1


WHOLE_FILE = Span(0, 0)


class LockFile:
    """A descriptor to take locks through. Get one from `open_lock_file`."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.stat = os.fstat(descriptor)

    def lock(self, kind: int, span: Span) -> bool:
        """Set a descriptor lock, without waiting. False if another lock is in the way."""
        return self._set(_F_OFD_SETLK, kind, span)

    def lock_for_process(self, kind: int, span: Span) -> bool:
        """Set a process lock, in place of any that the process has on these bytes."""
        return self._set(fcntl.F_SETLK, kind, span)

    def is_locked(self, span: Span) -> bool:
        """Whether any of these bytes is locked, other than by this descriptor's own locks."""
        request = _FLOCK.pack(WRITE, os.SEEK_SET, *span, 0)
        kind: int = _FLOCK.unpack(fcntl.fcntl(self.descriptor, _F_OFD_GETLK, request))[0]
        return kind != UNLOCK

    def read(self, size: int) -> bytes:
        return os.pread(self.descriptor, size, 0)

    def release(self) -> None:
        """Drop the descriptor locks, and leave the descriptor to `close_released`."""
        with _mutex:
            if self in _in_use:
                self.lock(UNLOCK, WHOLE_FILE)
                _in_use.remove(self)
                _released.add(self)

    def _set(self, command: int, kind: int, span: Span) -> bool:
        try:
            fcntl.fcntl(self.descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, *span, 0))
        except (BlockingIOError, PermissionError):
            return False
        return True


_mutex = threading.Lock()
_in_use: set[LockFile] = set()
_released: set[LockFile] = set()


def open_lock_file(path: Path) -> LockFile:
    """Reuses a released descriptor of the same file, so that they do not pile up."""
    with _mutex:
        stat = path.stat()
        file = next((each for each in _released if os.path.samestat(each.stat, stat)), None)
        file = file or LockFile(os.open(path, os.O_RDWR))
        _released.discard(file)
        _in_use.add(file)
        return file


def has_descriptor_locks(directory: Path) -> bool:
    """Some sandboxes that pass for Linux have none."""
    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            return LockFile(file.fileno()).lock(READ, WHOLE_FILE)
        except OSError:
            return False


def close_released() -> None:
    """Close each released descriptor whose file nobody has locked. The rest wait for a later call.

    Closing one sooner would drop the locks of the application's own SQLite connections.
    """
    with _mutex:
        for file in list(_released):
            # Getting this lock proves that there is no other, and lets none in until the close.
            if file.lock(WRITE, WHOLE_FILE):
                _released.remove(file)
                os.close(file.descriptor)


def _close_in_child() -> None:
    """A child shares its parent's descriptor locks, and would keep them if the parent died."""
    for file in _in_use | _released:
        os.close(file.descriptor)
        file.descriptor = -1
    _in_use.clear()
    _released.clear()
    _mutex.release()


def _forget_late() -> None:
    """By now the child may have locks of its own on these files, which a close would drop."""
    global _mutex
    _mutex = threading.Lock()
    for file in _in_use | _released:
        file.descriptor = -1
    _in_use.clear()
    _released.clear()


after_fork_from_c(_forget_late)
os.register_at_fork(
    before=lambda: _mutex.acquire(),
    after_in_parent=lambda: _mutex.release(),
    after_in_child=_close_in_child,
)
