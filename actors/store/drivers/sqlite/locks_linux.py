"""Keeps SQLite's locks in force when other code in the process opens the database's files.

Suppose that a handler makes a checksum of jobs.db-shm. When it closes the file, the kernel drops
the process's locks on it, and SQLite does not know. Another process can now write in the middle
of our commit, or take itself for the last user and delete the log. So each lock that matters is
doubled with a descriptor lock (see `file_locks`), which no other close affects.

The offsets are part of SQLite's file format: https://www.sqlite.org/walformat.html
"""

import contextlib
import os
import secrets
import sqlite3
import struct
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from actors.store.drivers.sqlite import file_locks
from actors.store.drivers.sqlite.file_locks import READ, UNLOCK, WRITE, LockFile, Span
from actors.store.drivers.sqlite.locks import Locks

# In the database file. Whoever can lock this for writing may delete the log.
_DATABASE_OPEN = Span(0x40000002, 510)

# In the log's index, the -shm file.
_WRITER = Span(120)
_CHECKPOINT_COPYING = Span(123)
_INDEX_OPEN = Span(128)  # Whoever finds this unlocked empties the index.
_HEADER_BYTES = 96  # Every commit changes them.
_LOG_STATE = struct.Struct("=16xI12x8s56xI28xI")

# Two ranges of our own, far beyond any byte that SQLite locks.
_CANARIES = Span(1 << 60, 1 << 60)
_CLAIMS = Span(1 << 61, 1 << 60)

_MOST_TRIES = 20
_SAMPLE_BYTES = 256 * 1024  # Enough for the first page of each of our tables.


class _Checkpoints(NamedTuple):
    """How far checkpoints have come. SQLite changes the database file only after changing this."""

    salt: bytes  # New each time that the log is restarted.
    copied: int  # Frames of the log that are in the database file.
    begun: int  # The same, counting a checkpoint that is under way.


class _Sample(NamedTuple):
    checkpoints: _Checkpoints
    modified: int
    checksum: int


class DescriptorLocks(Locks):
    def __init__(self, database: Path, log: Path, index: Path) -> None:
        super().__init__(log)
        self._database_path = database
        self._index_path = index
        self._database: LockFile
        self._index: LockFile
        self._log: LockFile
        self._held = False
        self._sample: _Sample | None = None
        # A process lock that only we know of. While it stands, no close has dropped SQLite's.
        self._canary = Span(_CANARIES.start + secrets.randbelow(_CANARIES.length))

    def claimed_by_others(self, claim: int) -> bool:
        ours = _claim_span(claim).start
        below = Span(_CLAIMS.start - 1, ours - _CLAIMS.start + 1)
        above = Span(ours + 1, _CLAIMS.length)
        for path in (self._database_path, self._index_path):
            with contextlib.suppress(FileNotFoundError):
                file = file_locks.open_lock_file(path)
                try:
                    if file.is_locked(below) or file.is_locked(above):
                        return True
                finally:
                    file.release()
        return False

    def hold(self, claim: int) -> bool:
        with contextlib.ExitStack() as undo:
            self._database = file_locks.open_lock_file(self._database_path)
            undo.callback(self._database.release)
            self._index = file_locks.open_lock_file(self._index_path)
            undo.callback(self._index.release)
            self._log = file_locks.open_lock_file(self._log_path)
            undo.callback(self._log.release)
            self._held = (
                self._database.lock(READ, _DATABASE_OPEN)
                and self._index.lock(READ, _INDEX_OPEN)
                and self._database.lock(READ, _claim_span(claim))
                and self._index.lock(READ, _claim_span(claim))
                and self._index.lock_for_process(READ, self._canary)
            )
            if self._held:
                undo.pop_all()
        return self._held

    def drop_claim(self) -> None:
        self._database.lock(UNLOCK, _CLAIMS)
        self._index.lock(UNLOCK, _CLAIMS)

    def begin_write(self, connection: sqlite3.Connection) -> bool:
        index, header = self._index, None
        for _ in range(_MOST_TRIES):
            connection.execute("BEGIN IMMEDIATE")
            # SQLite's write lock leaves no room for ours. As a read lock it does, and it
            # still keeps writers out, so there is no moment at which the byte is free.
            if index.lock_for_process(READ, _WRITER) and index.lock(READ, _WRITER):
                if index.is_locked(self._canary):
                    return True
                # SQLite's lock may have lapsed before ours began. This second test lets
                # us through even if some thread closes the file all the time.
                if header is not None and self._is_sole_writer_since(header):
                    return True
            index.lock(UNLOCK, _WRITER)
            # Nothing was written. A rollback would adopt the other writer's header but keep
            # our cached pages, and the next commit would undo theirs.
            connection.execute("COMMIT")
            index.lock_for_process(READ, self._canary)
            header = index.read(_HEADER_BYTES)
        return False

    def _is_sole_writer_since(self, header: bytes) -> bool:
        """Whether nobody else is writing, and nobody has committed since `header` was read."""
        self._index.lock_for_process(UNLOCK, _WRITER)
        return self._index.lock(WRITE, _WRITER) and self._index.read(_HEADER_BYTES) == header

    def end_write(self) -> None:
        self._index.lock(UNLOCK, _WRITER)

    def watch_snapshot(self) -> Callable[[], bool]:
        # A reader's lock keeps the log from being restarted, and later commits from being
        # copied into the database. We cannot tell which lock is ours, so we look for those two.
        if not self._held:
            return super().watch_snapshot()
        frames, before = self._log_state()

        def is_whole() -> bool:
            _, after = self._log_state()
            return after.salt == before.salt and after.begun <= frames

        return is_whole

    def was_overwritten(self, modified: int) -> bool:
        _, checkpoints = self._log_state()
        last = self._sample
        if last and last.checkpoints == checkpoints and last.modified == modified:
            return False
        if checkpoints.copied != checkpoints.begun:
            return False
        checksum = zlib.crc32(self._database.read(_SAMPLE_BYTES))
        if self._log_state()[1] != checkpoints:
            return False
        if last and last.checkpoints == checkpoints and last.checksum != checksum:
            return True
        self._sample = _Sample(checkpoints, modified, checksum)
        return False

    def _log_state(self) -> tuple[int, _Checkpoints]:
        """How many frames the log has, and what has become of them."""
        data = self._index.read(_LOG_STATE.size).ljust(_LOG_STATE.size, b"\0")
        frames, salt, copied, begun = _LOG_STATE.unpack(data)
        return frames, _Checkpoints(salt, copied, begun)

    # After a `stat` of the log, Linux gives its next write a new time, which the sync then has to
    # store too. These two follow every commit, and so ask in other ways.

    def log_size(self) -> int:
        return os.lseek(self._log.descriptor, 0, os.SEEK_END)

    def log_has_its_name(self) -> bool:
        try:
            return os.readlink(f"/proc/self/fd/{self._log.descriptor}") == str(self._log_path)
        except OSError:
            return False

    def wait_for_checkpoints(self) -> None:
        # If our checkpoint lost its lock, another program's may have begun beside it. The next
        # writer would restart the log while that one is still copying from it.
        deadline = time.monotonic() + 5
        while not self._index.lock(READ, _CHECKPOINT_COPYING) and time.monotonic() < deadline:
            time.sleep(0.001)
        self._index.lock(UNLOCK, _CHECKPOINT_COPYING)

    def close(self, connection: sqlite3.Connection, *, tidy: bool) -> None:
        held, self._held = self._held, False
        # In a forked child the descriptors are closed already, and the locks are the parent's.
        if held and self._index.descriptor >= 0:
            self._index.lock_for_process(UNLOCK, self._canary)
            # Give back what SQLite believes it holds, for the process's other connections.
            self._database.lock_for_process(READ, _DATABASE_OPEN)
            self._index.lock_for_process(READ, _INDEX_OPEN)
            if not tidy:
                connection.close()  # Our locks make SQLite think that it is not the last user.
            self._database.release()
            self._index.release()
            self._log.release()
        connection.close()
        file_locks.close_released()


def _claim_span(claim: int) -> Span:
    return Span(_CLAIMS.start + claim % _CLAIMS.length)
