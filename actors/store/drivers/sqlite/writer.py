"""The one connection through which a client writes. Any thread may use it, one at a time."""

import contextlib
import os
import pickle
import sqlite3
import sys
import time
import traceback

from actors.model.errors import ActorsError, StoreAway, StoreError
from actors.store.drivers.driver import Committed, Work
from actors.store.drivers.sqlite.connection import Fetch, explain
from actors.store.drivers.sqlite.forks import Connection
from actors.store.drivers.sqlite.guard import Guard
from actors.store.drivers.sqlite.stand_in import StandIn, StarvationWatch, Starved
from actors.store.drivers.sqlite.worker_files import add_sql_functions

# A wait for the lock cannot be interrupted, so each is short and the store tries again.
BUSY_SECONDS = 0.1
# Under the 1,000 pages at which other programs' connections checkpoint by default.
_WAL_BYTES = 3_500_000
# Writes that follow each other this closely show that the GIL is easy to get.
_RUN_SECONDS = 0.05


def make_durable(connection: sqlite3.Connection) -> None:
    """For each connection that may commit or checkpoint."""
    connection.execute("PRAGMA synchronous = FULL")
    # On macOS a plain fsync leaves the data in the drive's cache. Other systems ignore this.
    connection.execute("PRAGMA fullfsync = ON")


class Writer:
    def __init__(self, guard: Guard, location: str, connection: Connection) -> None:
        make_durable(connection)
        for setting in (
            "journal_mode = WAL",
            "wal_autocheckpoint = 0",
            f"journal_size_limit = {_WAL_BYTES}",
            "cache_size = -4000",
            "temp_store = MEMORY",
        ):
            connection.execute(f"PRAGMA {setting}").fetchall()
        guard.start(connection)
        add_sql_functions(connection, guard.path)
        self.commits = 0
        """Those that changed anything."""
        self._guard = guard
        self._location = location
        self._connection = connection
        self._lock = connection.lock
        self._closed = False
        self._stand_in = StandIn(guard.path)
        self._wrote_here_at = 0.0
        self._checkpoint_at = _WAL_BYTES

    def write(self, work: Work) -> Committed:
        with self._lock:
            try:
                committed, changed = self._write_here_or_apart(work)
            except sqlite3.Error as error:
                raise explain(error, self._location) from None
            self.commits += changed
            return committed

    def write_for_caller(self, work: Work) -> Committed:
        """`write`, in a thread that is not ours: a signal's handler may raise at any point."""
        with self._lock:
            if self._closed:
                raise StoreAway(f"{self._location}: the client is closing")
            try:
                return self.write(work)
            except BaseException as error:
                if not isinstance(error, ActorsError):
                    traceback.clear_frames(error.__traceback__)  # Ends a half-entered block.
                    self._stand_in.close()  # Its reply may be unread.
                self._guard.abandon_write(self._connection)
                raise

    def others_version(self) -> int:
        """A number that changes whenever another connection commits."""
        with self._lock:
            version: int = self._connection.execute("PRAGMA data_version").fetchall()[0][0]
            return version

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stand_in.close()

    def _write_here_or_apart(self, work: Work) -> tuple[Committed, bool]:
        if not self._stand_in.is_needed:
            try:
                written = self._write_here(work, unless_starved=self._stand_in.can_start)
            except Starved:
                if not self._stand_in.start():
                    return self._write_here(work, unless_starved=False)
            else:
                self._stand_in.close()
                return written
        self._guard.check(self._connection)
        return self._stand_in.write(work)

    def _write_here(self, work: Work, *, unless_starved: bool) -> tuple[Committed, bool]:
        changes = self._connection.total_changes
        fetch: Fetch = sqlite3.Cursor.fetchall
        if unless_starved:
            watch = StarvationWatch()
            fetch = watch.fetch
            if time.monotonic() > self._wrote_here_at + _RUN_SECONDS:
                watch.try_the_gil()
        committed = self._guard.write(self._connection, work, fetch)
        self._wrote_here_at = time.monotonic()
        if changed := self._connection.total_changes != changes:
            # The commit stands whatever becomes of this, and the next one tries again.
            with contextlib.suppress(sqlite3.Error, OSError, StoreError):
                self._checkpoint()
        return committed, changed

    def _checkpoint(self) -> None:
        """Checkpoint with the write lock held.

        Before 3.51.3, SQLite can lose commits when a checkpoint overlaps another connection's
        reset of the log. Its own checkpoints go ahead without the lock when they cannot get it.
        """
        size = self._guard.log_size()
        if size <= _WAL_BYTES:
            self._checkpoint_at = _WAL_BYTES
        if size <= self._checkpoint_at:
            return
        with (
            self._guard.checkpointing(self._connection),
            contextlib.closing(sqlite3.connect(self._guard.uri, uri=True, timeout=0)) as other,
        ):
            make_durable(other)
            # Readers of an older state keep the log from being reset. Ours end soon.
            for pause in (0.002, 0.008, 0.04, 0):
                _, frames, copied = other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
                if copied == frames:
                    return
                time.sleep(pause)
            self._checkpoint_at = size + _WAL_BYTES


def serve_as_stand_in(path: str) -> None:
    """The other end of `StandIn`. It commits each request, until its parent is gone."""

    def reply(message: object) -> None:
        sys.stdout.buffer.write(pickle.dumps((message, time.monotonic())))
        sys.stdout.buffer.flush()

    guard = Guard(path, create=False)
    # Its writes come seldom, so each waits longer for the lock.
    connection = Connection(guard.uri, uri=True, isolation_level=None, timeout=1.0)
    writer = Writer(guard, path, connection)
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        reply("ready")
        while True:
            work = pickle.load(sys.stdin.buffer)
            try:
                reply(writer._write_here(work, unless_starved=False))
            except sqlite3.Error as error:
                reply(explain(error, path))
            except Exception as error:
                reply(error)
    os._exit(0)  # Closing the last connection is for the parent, if it lives, and not for us.
