"""The driver for PostgreSQL, through psycopg's pipeline and directly on trio."""

import contextlib
import functools
import math
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import trio

from actors.model.errors import StoreAway, StoreError
from actors.store.calls import Call, Calls
from actors.store.clock import Clock
from actors.store.concurrency import unwrapped_nursery
from actors.store.drivers.address import Keywords
from actors.store.drivers.driver import Committed, InDoubt, Presence, Transact, Work
from actors.store.drivers.postgres import indexing, receipts
from actors.store.drivers.postgres.announcer import Announcer
from actors.store.drivers.postgres.connector import Connector
from actors.store.drivers.postgres.errors import explain, is_refusal
from actors.store.drivers.postgres.listener import Listener
from actors.store.drivers.postgres.pipeline import ERRORS, Pipeline, StatementFailed
from actors.store.drivers.postgres.pool import Pool
from actors.store.drivers.postgres.trips import Trips
from actors.store.drivers.threads import repeat_in_thread
from actors.store.sql.dialects import Dialect, Postgres
from actors.store.transaction import Surprise
from actors.store.wakeups import Wakeups

# A cancelled call still waits for the reply to its commit: until this long after it was sent,
# and for a moment in any case.
_COMMIT_GRACE, _SHORTEST_GRACE = 2.0, 0.3


class PostgresDriver:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._dialect = connector.dialect
        self.dialect: Dialect = self._dialect
        self.clock = Clock()
        self.presence = Presence()
        self.location = connector.location
        self.identity = self.location.rpartition("@")[2].removeprefix("postgresql://")
        self.commits = 0
        self.pool = Pool(connector)
        self.announcer = Announcer(self.pool)

    def connect_elsewhere(self, *, afresh: bool) -> Callable[[], Transact]:
        make_connector = self._connector.for_another_process(afresh=afresh)
        return functools.partial(_connect_blocking, make_connector)

    async def transact(self, work: Work, *, write: bool, timeout: float) -> Committed:
        pipeline = await self.pool.take(timeout)
        trips = Trips(pipeline, self._dialect, work, write=write)
        try:
            await self._run(pipeline, trips, timeout)
        finally:
            self.pool.give_back(pipeline)
        self.commits += write
        if trips.tx.wakeups:
            self.pool.note_busy()
        return trips.committed()

    async def _run(self, pipeline: Pipeline, trips: Trips, timeout: float) -> None:
        """Commit, or raise. Either way the connection is left closed, or fit for the next use."""
        try:
            while not trips.is_last:
                await self._make_trip(pipeline, trips, timeout)
        except ERRORS as error:
            raise self._recover(pipeline, trips, error) from None
        except Exception:  # From the operation itself.
            self._roll_back(pipeline)
            raise
        except BaseException:
            pipeline.close()  # It may be in the middle of a statement.
            raise

    async def _make_trip(self, pipeline: Pipeline, trips: Trips, timeout: float) -> None:
        group = trips.next_group()
        if not trips.is_last:
            pipeline.send(group)
            trips.take_replies(await pipeline.receive(timeout))
            return
        if trips.can_skip_last_reply and not trips.tx.wakeups:
            with contextlib.suppress(*ERRORS):
                pipeline.send(group)
            return
        await trio.lowlevel.checkpoint_if_cancelled()
        following = trips.reads_past_commit() + self.announcer.to_follow_commit(trips.tx.wakeups)
        pipeline.send(group + following)
        try:
            replies = await _receive_commit(pipeline, timeout)
        except StatementFailed as failure:
            if len(failure.replies) < trips.group_size:
                raise
            replies = failure.replies  # Only what followed the commit failed.
        trips.take_replies(replies)
        self.announcer.announce_the_rest(trips.tx.wakeups)

    def _recover(self, pipeline: Pipeline, trips: Trips, error: Exception) -> Exception:
        """Clear up after an error from the server or the connection, and return what to raise."""
        if isinstance(error, StatementFailed) and (assumed := trips.assumption_behind(error)):
            self._roll_back(pipeline)
            return Surprise(assumed)
        explained = explain(error, self.location)
        if not isinstance(explained, StoreAway):
            self._roll_back(pipeline)
            return explained
        pipeline.close()
        self.pool.close_idle()  # They have most likely gone too, and each would cost a timeout.
        if trips.receipt is None or is_refusal(error):
            return explained
        doubt = InDoubt(f"{explained}; the commit is in doubt: it may or may not have happened")
        doubt.find_out = functools.partial(self._find_out, trips)
        return doubt

    async def _find_out(self, trips: Trips, timeout: float) -> Committed | None:
        inquiry = Calls([Call(receipts.inquire, (trips.receipt,))])
        [rows] = (await self.transact(inquiry, write=True, timeout=timeout)).result
        if rows is None:
            return None
        trips.take_receipt(rows)
        self.announcer.announce_the_rest(trips.tx.wakeups)
        return trips.committed()

    def _roll_back(self, pipeline: Pipeline) -> None:
        try:
            pipeline.roll_back()
        except ERRORS:
            pipeline.close()

    async def repeat_apart(self, step: Callable[[Transact], float]) -> None:
        connection = _BlockingConnection(self._connector)
        try:
            await repeat_in_thread(
                "actors-heartbeat", lambda: step(connection.transact), connection.interrupt
            )
        finally:
            connection.close()

    async def build_indexes(self) -> None:
        await indexing.build_missing(self.pool, self.dialect, self.location)

    async def relay_wakeups(self, wakeups: Wakeups) -> None:
        await Listener(self.pool, self.announcer.name, wakeups).run()


async def _receive_commit(pipeline: Pipeline, timeout: float) -> list[Sequence[Any]]:
    """If the reply comes in spite of a cancel, it stands, and the next checkpoint raises."""
    sent_at = trio.current_time()
    try:
        return await pipeline.receive(timeout)
    except trio.Cancelled:
        deadline = max(sent_at + _COMMIT_GRACE, trio.current_time() + _SHORTEST_GRACE)
        with trio.move_on_at(deadline, shield=True):
            return await pipeline.receive(timeout)
        raise


class _BlockingConnection:
    """Runs repeatable writes from one thread, and connects again after a failure."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._location = connector.location
        self._pipeline: Pipeline | None = None
        self._interrupted = False
        self._lock = threading.Lock()  # The event loop's thread interrupts, and closes.

    def transact(self, work: Work, timeout: float) -> Committed:
        pipeline = self._pipeline or self._connect()
        trips = Trips(pipeline, self._connector.dialect, work, write=True)
        try:
            while not trips.is_last:
                pipeline.send(trips.next_group())
                trips.take_replies(pipeline.receive_blocking(timeout))
        except (*ERRORS, StoreError) as error:
            self.close()
            raise (
                error if isinstance(error, StoreError) else explain(error, self._location)
            ) from None
        return trips.committed()

    def _connect(self) -> Pipeline:
        pipeline = self._connector.connect()
        with self._lock:
            if not self._interrupted:
                self._pipeline = pipeline
                return pipeline
        pipeline.close()
        raise StoreAway(f"{self._location}: the connection is no longer wanted")

    def interrupt(self) -> bool:
        """Fail this transaction and all later ones. False if there is no connection to wait for.

        Nothing can cut connecting short, so that is left to end by itself.
        """
        with self._lock:
            self._interrupted = True
            if self._pipeline:
                self._pipeline.interrupt()
            return self._pipeline is not None

    def close(self) -> None:
        with self._lock:
            if pipeline := self._pipeline:
                self._pipeline = None
                pipeline.close()


def _connect_blocking(make_connector: Callable[[], Connector]) -> Transact:
    return _BlockingConnection(make_connector()).transact


@asynccontextmanager
async def open_postgres(
    conninfo: str, keywords: Keywords, location: str, schema: str | None
) -> AsyncIterator[PostgresDriver]:
    driver = PostgresDriver(Connector(conninfo, keywords, location, Postgres(schema)))
    trimming = trio.CancelScope()
    try:
        driver.pool.give_back(await driver.pool.take(math.inf))
        async with unwrapped_nursery() as nursery:
            try:
                nursery.start_soon(driver.announcer.serve)
                nursery.start_soon(driver.pool.close_unneeded, trimming)
                yield driver
            finally:
                driver.announcer.close()
                trimming.cancel()
    finally:
        driver.pool.close()
