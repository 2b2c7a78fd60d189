"""How a worker on SQLite shows that it is alive: an empty file beside the database.

The worker locks its file, and touches it at each heartbeat. That takes one turn at the GIL, needs
no write lock and wakes no other process. Others read two things from the file:

- Its time says when the worker was last heard from, as `heartbeat_at` does.
- A free lock proves that the process is dead, so its jobs need not wait for the lease. A held or
  missing one proves nothing.
"""

import contextlib
import glob
import io
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Collection

from actors.store.drivers.driver import Presence
from actors.store.drivers.forking import keep_from_children

if sys.platform != "win32":
    import fcntl

# Not in any client, since a file stays locked for as long as its worker's threads may run.
_held: dict[str, io.FileIO] = {}
_changing = threading.Lock()


class WorkerFiles(Presence):
    def __init__(self, database: str) -> None:
        self._database = database

    def begin(self, instance: str) -> None:
        if sys.platform != "win32":
            with _changing, contextlib.suppress(OSError):  # Then its heartbeats alone count.
                _hold(_path(self._database, instance))

    def touch(self, instance: str) -> bool:
        if (path := _path(self._database, instance)) not in _held:
            return False
        try:
            os.utime(path, (now := time.time(), now))
        except OSError:  # Someone has tidied the folder.
            with _changing, contextlib.suppress(OSError):
                if path in _held:
                    _hold(path)
            return False
        return True

    def end(self, instance: str) -> None:
        with _changing:
            if file := _held.pop(path := _path(self._database, instance), None):
                with file, contextlib.suppress(OSError):
                    os.unlink(path)

    def sweep(self, registered: Collection[str]) -> None:
        needed = {_path(self._database, instance) for instance in registered}
        for path in glob.glob(_path(glob.escape(self._database), "[0-9a-f]" * 12)):
            if path not in needed and _is_free(path):
                with contextlib.suppress(OSError):
                    os.unlink(path)


def add_sql_functions(connection: sqlite3.Connection, database: str | None) -> None:
    """Those that the dialect's `{heard_at}` and `{is_dead}` call. In memory there are no files."""

    def touched_at(instance: str) -> float | None:
        return _touched_at(_path(database, instance)) if database else None

    def is_dead(instance: str) -> bool:
        return _is_free(_path(database, instance)) if database else False

    connection.create_function("actors_touched_at", 1, touched_at)
    connection.create_function("actors_is_dead", 1, is_dead)


def _path(database: str, instance: str) -> str:
    return f"{database}-worker-{instance}"


def _hold(path: str) -> None:
    """The file gets its name only once it is locked, or others could find it free."""
    with contextlib.ExitStack() as undo:
        descriptor = os.open(draft := f"{path}-new", os.O_CREAT | os.O_RDONLY, 0o660)
        file = undo.enter_context(io.FileIO(descriptor))
        undo.callback(os.unlink, draft)
        keep_from_children(file)
        # Not `lockf`, whose locks go when any descriptor of the file is closed.
        fcntl.flock(file, fcntl.LOCK_EX)
        os.utime(draft, (now := time.time(), now))
        os.rename(draft, path)
        undo.pop_all()
    if old := _held.get(path):
        old.close()
    _held[path] = file


def _touched_at(path: str) -> float | None:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return None


def _is_free(path: str) -> bool:
    if sys.platform == "win32":
        return False
    try:
        with io.FileIO(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # Others may be asking too.
            # A worker that leaves in good order deletes its file, and then lets go of it.
            return os.fstat(file.fileno()).st_nlink > 0
    except OSError:
        return False
