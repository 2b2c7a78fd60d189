"""A process that writes in a client's stead while busy threads keep the client from the GIL.

Python's SQLite gives the GIL up at every row. Beside a hundred threads that compute, getting it
back takes half a second each time, so a transaction of a millisecond would hold the write lock for
minutes, against every other process. Operations are plain data in and out. So a transaction that
finds itself starved is rolled back and sent here, where it has an interpreter to itself.
"""

import io
import pickle
import sqlite3
import subprocess
import threading
import time
from collections.abc import Sequence
from typing import Any

from actors.model.errors import StoreAway, StoreError
from actors.store.drivers.driver import Committed, Work
from actors.store.drivers.subprocesses import end_process, start_python

# A transaction is starved once it has waited this long while other threads computed.
_STARVED_SECONDS = 0.25
_ROWS_BETWEEN_CHECKS = 16
# Beside fewer threads, a transaction that finds itself starved gives the lock back soon enough.
_CROWD = 32
_TRIAL_TURNS, _TRIAL_SECONDS = 4, 0.00005
# Starting it takes a while, so it stays in use for this long after the last sign of starvation.
_STAYS_SECONDS = 10.0
_LATE_SECONDS = 0.02

_DIED = "the process that was writing for this one died"

_PROGRAM = """
from actors.store.drivers.sqlite.writer import serve_as_stand_in
serve_as_stand_in(argument)
"""


class Starved(Exception):
    pass


class StarvationWatch:
    """Raises `Starved` rather than let one transaction drag on."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._own_before, self._all_before = time.thread_time(), time.process_time()
        self._check_at = self._began + _STARVED_SECONDS

    def check(self) -> None:
        if (now := time.monotonic()) > self._check_at:
            own = time.thread_time() - self._own_before
            others = time.process_time() - self._all_before - own
            waited = now - self._began - own
            if waited > _STARVED_SECONDS and others > max(own, _STARVED_SECONDS / 4):
                raise Starved
            self._check_at = now + _STARVED_SECONDS / 4

    def try_the_gil(self) -> None:
        """Find out before taking the write lock: even to give that back takes a dozen turns."""
        if threading.active_count() >= _CROWD:
            for _ in range(_TRIAL_TURNS):
                time.sleep(_TRIAL_SECONDS)  # After a mere system call, we often keep the GIL.
                self.check()

    def fetch(self, cursor: sqlite3.Cursor) -> Sequence[Any]:
        """`fetchall`, with checks."""
        rows: list[Any] = []
        while True:
            rows += (some := cursor.fetchmany(_ROWS_BETWEEN_CHECKS))
            try:
                self.check()
            except Starved:
                cursor.close()
                raise
            if len(some) < _ROWS_BETWEEN_CHECKS:
                return rows


class _PlainPickler(pickle.Pickler):
    """Sends users' enums and the like as their values: the stand-in cannot import users' code."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, str | int | float) and not _is_ours(type(value)):
            if isinstance(value, str):
                return str, (str.__str__(value),)
            return (int, (int(value),)) if isinstance(value, int) else (float, (float(value),))
        return NotImplemented


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("actors.")


class StandIn:
    def __init__(self, location: str) -> None:
        self._location = location
        self._process: subprocess.Popen[bytes] | None = None
        self._needed_until = 0.0
        self.can_start = True

    @property
    def is_needed(self) -> bool:
        return self._process is not None and time.monotonic() < self._needed_until

    def start(self) -> bool:
        """False if it cannot be had, as where Python is embedded in another program."""
        self._needed_until = time.monotonic() + _STAYS_SECONDS
        if self._process is None:
            try:
                self._process = start_python(_PROGRAM, self._location)
                self._read_reply()
            except (OSError, EOFError, pickle.UnpicklingError):
                self.can_start = False
                self.close()
        return self.can_start

    def write(self, work: Work) -> tuple[Committed, bool]:
        """The commit, and whether it changed anything."""
        request = io.BytesIO()
        _PlainPickler(request).dump(work)
        try:
            reply, sent_at = self._ask(request.getvalue())
        except BrokenPipeError:  # It never had the request, so the store can try again.
            self.close()
            raise StoreAway(f"{self._location}: {_DIED}") from None
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            error = StoreError(f"{self._location}: {_DIED}")
            error.in_doubt = True
            raise error from None
        if (now := time.monotonic()) - sent_at > _LATE_SECONDS:  # The GIL is still hard to get.
            self._needed_until = now + _STAYS_SECONDS
        if isinstance(reply, Exception):
            raise reply
        result: tuple[Committed, bool] = reply
        return result

    def close(self) -> None:
        if process := self._process:
            self._process = None
            end_process(process)  # It has no transaction open between requests.

    def _ask(self, request: bytes) -> Any:
        assert self._process and self._process.stdin
        self._process.stdin.write(request)
        self._process.stdin.flush()
        return self._read_reply()

    def _read_reply(self) -> Any:
        assert self._process and self._process.stdout
        return pickle.load(self._process.stdout)
