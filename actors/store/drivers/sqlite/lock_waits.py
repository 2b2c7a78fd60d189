"""How a worker shows that it is alive while other processes keep it from the write lock.

SQLite's lock is not fair: a waiter only polls for it. Beside busy writers a heartbeat can miss it
for the whole of a short lease, and those writers would take its worker for dead. So a heartbeat
that misses it touches an empty file beside the database, which needs no lock.
"""

import contextlib
import time
from pathlib import Path

from actors.store.drivers.driver import LockWaits


class LockWaitFiles(LockWaits):
    def __init__(self, database: str) -> None:
        self._database = database

    def note(self, worker_id: int) -> None:
        with contextlib.suppress(OSError):  # The worker is then judged by its heartbeats alone.
            self._mark(worker_id).touch()

    def forget(self, worker_id: int) -> None:
        with contextlib.suppress(OSError):
            self._mark(worker_id).unlink()

    def has_waited_within(self, worker_id: int, seconds: float) -> bool:
        try:
            return abs(time.time() - self._mark(worker_id).stat().st_mtime) < seconds
        except OSError:
            return False

    def _mark(self, worker_id: int) -> Path:
        return Path(f"{self._database}-waiting-{worker_id}")
