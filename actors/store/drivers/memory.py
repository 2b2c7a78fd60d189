"""The driver for tests: real SQLite in memory, in trio's own thread and on trio's clock.

With no thread to wait for, an autojumping clock cannot mistake a query for idleness.
"""

import sqlite3
from collections.abc import Collection
from typing import TypeVar

import trio

from actors.store.drivers.driver import Work
from actors.store.drivers.sqlite.connection import DIALECT, explain, transact
from actors.store.sql.dialects import Dialect
from actors.store.wakeups import Topic, Wakeups

T = TypeVar("T")


class MemoryDriver:
    dialect: Dialect = DIALECT
    location = "memory"

    def __init__(self, now: float) -> None:
        self.commits = 0
        self.connection = sqlite3.connect(":memory:", isolation_level=None, cached_statements=512)
        self._offset = now - trio.current_time()

    def now(self) -> float:
        return self._offset + trio.current_time()

    async def transact(self, work: Work[T], *, write: bool, timeout: float) -> T:
        await trio.lowlevel.cancel_shielded_checkpoint()
        changes = self.connection.total_changes
        try:
            result = transact(self.connection, work, self.now, write=write)
        except sqlite3.Error as error:
            raise explain(error, self.location) from None
        self.commits += self.connection.total_changes != changes
        return result

    def announce(self, topics: Collection[Topic]) -> None:
        """No other process can reach this database."""

    async def relay_wakeups(self, wakeups: Wakeups) -> None:
        """No other process can reach this database."""

    def close(self) -> None:
        self.connection.close()
