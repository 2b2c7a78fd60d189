"""Runs transactions on a SQLite file that other code may read, delete or replace meanwhile.

SQLite goes on writing to a file that has been deleted, and reports success. So the guard
remembers which three files it opened (the database, its log and the log's index), and raises
`StoreLost` once any of them is no longer at its path. All of this is plain blocking code:

    guard = Guard("jobs.db", create=True)
    guard.check_unclaimed()
    connection = sqlite3.connect(guard.uri, uri=True, isolation_level=None)
    connection.execute("PRAGMA journal_mode = WAL")
    guard.start(connection)
    guard.write(connection, work)
    guard.close(connection)
"""

import contextlib
import hashlib
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from actors.model.errors import StoreAway, StoreError, StoreLost
from actors.store.drivers.driver import Committed, Work
from actors.store.drivers.sqlite.connection import (
    LOCKED,
    Fetch,
    check_library,
    run_and_commit,
    transact,
)
from actors.store.drivers.sqlite.locks import Locks

_FileId = tuple[int, int]  # Device and inode.

_ABSENT = (FileNotFoundError, NotADirectoryError)
_MOST_READS = 5
# In a run of commits, the look after one also serves as the look before the next.
_FRESH_SECONDS = 0.0005
_creating = threading.Lock()


class _Files(NamedTuple):
    """Which file is at each path, if any."""

    database: _FileId | None
    log: _FileId | None
    log_index: _FileId | None

    def claim(self) -> int:
        """A number for this set. It leaves out devices, which containers may number differently."""
        inodes = repr([file and file[1] for file in self])
        return int.from_bytes(hashlib.sha256(inodes.encode()).digest()[:8])


class Guard:
    """One for each client. One thread at a time may write, while others read."""

    def __init__(self, location: str, *, create: bool) -> None:
        self._location = location
        check_library(location)
        try:
            # Links are followed anew at each check, since one may come to point elsewhere.
            self._given = str(Path(location).expanduser().absolute())
            self._path = Path(self._given).resolve()
            _check_path(self._path, location, create=create)
            if create:
                _create(self._path)
            self._database = _identify(self._given)
        except (OSError, RuntimeError, ValueError) as error:
            raise StoreError(f"{location}: {error}") from None
        self.path = str(self._path)
        # `as_uri` loads `email` on Python 3.14, and a project may have a file of that name.
        self.uri = f"file:{quote(os.fsencode(self._path), safe='/:')}?mode=rw"
        """What to connect to. SQLite may not create the file: it would let everyone read it."""
        self._log_path = f"{self._path}-wal"
        self._index_path = f"{self._path}-shm"
        self._set_aside_path = f"{self._path}-wal-set-aside"
        with self._explaining_os_errors():
            self._locks = _locks_for(self._path, Path(self._log_path), Path(self._index_path))
        self._opened: _Files | None = None
        self._loss: str | None = None
        self._checked_at = 0.0
        self._noticing = threading.Lock()

    def check_unclaimed(self) -> None:
        """Call this before the first read, which would apply a stale log to a restored file."""
        with self._explaining_os_errors():
            if self._locks.claimed_by_others(self._look().claim()):
                raise StoreAway(
                    f"{self._location}: one of its files was deleted or replaced while "
                    "another client had it open; stop that client first"
                )

    def start(self, connection: sqlite3.Connection) -> None:
        """Guard the files that `connection`, which is in WAL mode, has open."""
        connection.execute("PRAGMA schema_version").fetchall()  # A read opens the log.
        with self._explaining_os_errors():
            files = self._look()
            if files.database != self._database or None in files:
                raise StoreLost(f"{self._location}: it was deleted or replaced as it was opened")
            if not self._locks.hold(files.claim()):
                raise StoreAway(f"{self._location}: {LOCKED}")
        self._opened = files
        self.check(connection)  # The first look, for later ones to compare with.

    def read(self, connection: sqlite3.Connection, work: Work) -> Committed:
        """Run `work` on one snapshot. It is run again if a checkpoint may have disturbed that."""
        for _ in range(_MOST_READS):
            self.check(connection)
            is_whole = self._locks.watch_snapshot()
            try:
                result = transact(connection, work, time.time, write=False)
            except Exception:
                self.check(connection)
                if is_whole():
                    raise
            else:
                if is_whole():
                    return result
        raise StoreAway(f"{self._location}: checkpoints kept interrupting a read")

    def write(
        self, connection: sqlite3.Connection, work: Work, fetch: Fetch = sqlite3.Cursor.fetchall
    ) -> Committed:
        """Run `work` once, and return only if its commit is in the files at the path."""
        changes = connection.total_changes
        self._begin_write(connection)
        try:
            result = run_and_commit(connection, work, time.time, fetch)
        finally:
            self.abandon_write(connection)
        if connection.total_changes != changes:
            try:
                self.check(connection, after_commit=True)
            except StoreError as error:
                error.in_doubt = True
                raise
        return result

    @contextlib.contextmanager
    def checkpointing(self, connection: sqlite3.Connection) -> Iterator[None]:
        """Hold the write lock on `connection`, while another connection checkpoints."""
        self._begin_write(connection)
        try:
            yield
            self._locks.wait_for_checkpoints()
        finally:
            self.abandon_write(connection)
        self.check(connection)  # As in `start`, since the checkpoint has changed the file.

    def close(self, connection: sqlite3.Connection) -> None:
        """Close the client's last connection."""
        tidy = False
        try:
            with contextlib.suppress(StoreError):
                self.check(connection)
                tidy = True
        finally:
            # SQLite deletes the log by name, which after a loss may be another database's.
            self._locks.close(connection, tidy=tidy)

    def log_size(self) -> int:
        return self._locks.log_size()

    def _begin_write(self, connection: sqlite3.Connection) -> None:
        if self._loss or time.monotonic() > self._checked_at + _FRESH_SECONDS:
            self.check(connection)
        try:
            if not self._locks.begin_write(connection):
                raise StoreAway(f"{self._location}: {LOCKED}")
        except OSError as error:
            connection.commit()  # Nothing was written. `begin_write` says why not a rollback.
            raise StoreError(f"{self._location}: {error}") from None

    def abandon_write(self, connection: sqlite3.Connection) -> None:
        """Undo whatever is not committed, and give up the write lock."""
        try:
            connection.rollback()
        finally:
            self._locks.end_write()

    def _look(self) -> _Files:
        return _Files(
            _identify(self._given), _identify(self._log_path), _identify(self._index_path)
        )

    def check(self, connection: sqlite3.Connection, *, after_commit: bool = False) -> None:
        if self._opened is None:
            return
        try:
            if self._loss is None and self._is_in_place(self._opened, after_commit):
                self._checked_at = time.monotonic()
                return
        except OSError as error:
            raise StoreError(f"{self._location}: {error}") from None
        with self._noticing, self._explaining_os_errors():
            if self._loss is None:
                self._give_up(connection, self._opened)
        raise StoreLost(
            f"{self._location}: {self._loss} while this client had it open; open a new client"
        )

    def _is_in_place(self, opened: _Files, after_commit: bool) -> bool:
        has_its_name = after_commit and self._locks.log_has_its_name()
        try:
            database = os.stat(self._given)
        except _ABSENT:
            return False
        return (
            (database.st_dev, database.st_ino) == opened.database
            and (has_its_name or _identify(self._log_path) == opened.log)
            and _identify(self._index_path) == opened.log_index
            and not self._locks.was_overwritten(database.st_mtime_ns)
        )

    def _give_up(self, connection: sqlite3.Connection, opened: _Files) -> None:
        """Note what happened. Keep the log's commits, and keep them out of any other database."""
        now = self._look()
        overwritten = _identify(self._set_aside_path) == opened.log or (
            now.database == opened.database
            and self._locks.was_overwritten(os.stat(self._given).st_mtime_ns)
        )
        self._loss = "the database file was overwritten" if overwritten else _change(opened, now)
        with contextlib.suppress(sqlite3.Error, OSError):
            if overwritten:
                self._clear_path(opened, keep_log=True)
            elif _identify(str(self._path)) != opened.database:
                with contextlib.suppress(sqlite3.Error):
                    _empty_log(connection)  # Into the old file, which may only have been renamed.
                self._clear_path(opened, keep_log=False)
            else:
                # A checkpoint is safe only if nobody has written to a new log meanwhile.
                same_index = now.log_index == opened.log_index
                if now.log is None or (same_index and os.path.getsize(self._log_path) == 0):
                    _empty_log(connection)
                # Otherwise SQLite would hand the lost index to a new client in this process.
                if same_index:
                    self._locks.drop_claim()

    def _clear_path(self, opened: _Files, *, keep_log: bool) -> None:
        """Left in place, our log would be applied to whichever database is there next."""
        if _identify(self._log_path) == opened.log:
            if keep_log:
                os.replace(self._log_path, self._set_aside_path)
            else:
                os.unlink(self._log_path)
        if _identify(self._index_path) == opened.log_index:
            os.unlink(self._index_path)
        self._locks.drop_claim()

    @contextlib.contextmanager
    def _explaining_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"{self._location}: {error}") from None


def _locks_for(database: Path, log: Path, index: Path) -> Locks:
    if sys.platform == "linux":
        from actors.store.drivers.sqlite.file_locks import has_descriptor_locks
        from actors.store.drivers.sqlite.locks_linux import DescriptorLocks

        if has_descriptor_locks(database.parent):
            return DescriptorLocks(database, log, index)
    return Locks(log)


def _identify(path: str) -> _FileId | None:
    try:
        stat = os.stat(path)
    except _ABSENT:
        return None
    return stat.st_dev, stat.st_ino


def _change(opened: _Files, now: _Files) -> str:
    names = ("the database file", "its -wal file", "its -shm file")
    for name, ours, found in zip(names, opened, now, strict=True):
        if found != ours:
            return f"{name} was {'replaced' if found else 'deleted or moved'}"
    return "one of its files was moved"  # And moved back since.


def _empty_log(connection: sqlite3.Connection) -> None:
    connection.execute("PRAGMA busy_timeout = 5000")  # There will be no second chance.
    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _check_path(path: Path, location: str, *, create: bool) -> None:
    if path.is_dir():
        raise StoreError(f"{location}: it is a directory, not a database file")
    if not path.exists() and not create:
        raise StoreError(f"{location}: no such file")
    if not path.parent.is_dir():
        raise StoreError(f"{location}: there is no directory {path.parent}")
    if not all(os.access(each, os.W_OK) for each in (path, path.parent) if each.exists()):
        raise StoreError(f"{location}: the file and its directory must be writable")
    # SQLite would take a file of one byte for an empty database, and overwrite it.
    if path.exists() and path.stat().st_size == 1:
        raise StoreError(f"{location}: file is not a database")


def _create(path: Path) -> None:
    """Make an empty file that others cannot read. SQLite gives -wal and -shm the same mode."""
    # Another thread's client must not lock the file before we have closed it.
    with _creating, contextlib.suppress(FileExistsError):
        path.touch(0o660, exist_ok=False)
