"""Lets a forked child open a database that its parent has open.

SQLite keeps one record of locks for each file in a process. A child that inherits it believes
that it holds its parent's locks: it would wait for ever for a write that was under way, or go on
using a log that has been deleted. So a fork waits until our connections are idle, and the child
closes its copies of them, which clears that record. The parent's locks keep the log in place.
"""

import contextlib
import os
import sqlite3
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from actors.store.drivers.forking import after_fork_from_c

T = TypeVar("T")

_opening = threading.RLock()
_connections: weakref.WeakSet["Connection"] = weakref.WeakSet()
_paused: list["Connection"] = []


class Connection(sqlite3.Connection):
    """Hold `lock` while using it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.lock = threading.RLock()
        with _opening:
            super().__init__(*args, **kwargs)
            _connections.add(self)

    def call(self, function: Callable[["Connection"], T]) -> T:
        with self.lock:
            return function(self)

    def close(self) -> None:
        with self.lock:
            super().close()


def _pause() -> None:
    _opening.acquire()
    for connection in list(_connections):
        connection.lock.acquire()
        _paused.append(connection)


def _resume() -> None:
    while _paused:
        _paused.pop().lock.release()
    _opening.release()


def _close_in_child() -> None:
    global _opening
    _opening = threading.RLock()
    _connections.clear()
    while _paused:
        connection = _paused.pop()
        connection.lock = threading.RLock()
        with contextlib.suppress(sqlite3.Error):
            # If this very thread forked in mid-transaction, a close would roll the parent's back.
            if not connection.in_transaction:
                connection.close()


def _close_late() -> None:
    _paused.extend(each for each in _connections if each.lock.acquire(blocking=False))
    _close_in_child()


after_fork_from_c(_close_late)
if sys.platform == "linux":
    # A transaction may need that module's lock, so its hook has to run after ours: add it first.
    import actors.store.drivers.sqlite.file_locks  # noqa: F401
if sys.platform != "win32":
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_close_in_child)
