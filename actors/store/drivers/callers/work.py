"""One operation on a caller's connection: the path that every library shares."""

import contextlib
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from actors.model.errors import Contended
from actors.store.drivers.callers.adapter import Adapter, AsyncAdapter, Brackets
from actors.store.drivers.callers.errors import explained
from actors.store.drivers.callers.home import POSTGRES_PLACE, Home
from actors.store.drivers.postgres import committed
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

T = TypeVar("T")

Work = Callable[[Transaction], Operation[T]]

_MOST_TRIES = 20
_NOW = "SELECT {clock}"
_NOW_AND_PLACE = f"SELECT {{clock}}, {POSTGRES_PLACE}"


class JoinedWork(Generic[T]):
    def __init__(self, schema: str | None, work: Work[T], home: Home | None = None) -> None:
        self.schema = schema
        self.can_be_undone = False
        """Whether it is between its brackets, the only place where it is safe to interrupt."""
        self.is_in_thread = False
        """Whether it runs in another thread, where it would go on whatever became of its task."""
        self._work = work
        self._home = home
        self._failures = 0

    def run(self, adapter: Adapter) -> T:
        if self._home and not adapter.dialect.concurrent:
            # Ahead of the brackets, which wait for the file's lock and need our tables.
            [(_, _, path), *_] = adapter.execute(("PRAGMA database_list", {}))
            self._home.check_sqlite(path)
        while True:
            tx = Transaction(adapter.dialect, time.time(), of_caller=True)
            try:
                return tx.run(self._bracketed(tx, adapter.brackets), adapter.execute)
            except BaseException as error:
                self.can_be_undone = False
                with contextlib.suppress(Exception):
                    for statement in adapter.brackets.undo:
                        adapter.execute((statement, {}))
                if not self._is_worth_retrying(error):
                    raise

    async def run_async(self, adapter: AsyncAdapter) -> T:
        """Only PostgreSQL comes here: aiosqlite calls `run` in its thread."""
        while True:
            tx = Transaction(adapter.dialect, time.time(), of_caller=True)
            try:
                return await tx.run_async(self._bracketed(tx, adapter.brackets), adapter.execute)
            except BaseException as error:
                self.can_be_undone = False
                with contextlib.suppress(Exception):
                    for statement in adapter.brackets.undo:
                        await adapter.execute((statement, {}))
                if not self._is_worth_retrying(error):
                    raise

    def _is_worth_retrying(self, error: BaseException) -> bool:
        self._failures += 1
        return isinstance(explained(error), Contended) and self._failures < _MOST_TRIES

    def _bracketed(self, tx: Transaction, brackets: Brackets) -> Operation[T]:
        on_postgres = tx.dialect.concurrent
        for statement in brackets.begin:
            yield statement, {}

        self.can_be_undone = not self.is_in_thread
        if on_postgres:
            query = _NOW_AND_PLACE if self._home else _NOW
            [(tx.now, *place)] = yield query, {"schema": self.schema}
            if self._home:
                self._home.check_postgres(tuple(place))
        else:
            tx.now = time.time()  # Now that the write lock is ours.
        result = yield from self._work(tx)
        tx.write_counts()
        if on_postgres:
            committed.leave_wakeups(tx)
            yield []  # Sends what was deferred, which may wait for locks.
        self.can_be_undone = False

        for statement in brackets.end:
            yield statement, {}
        return result
