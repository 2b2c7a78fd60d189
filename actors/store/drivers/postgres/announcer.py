"""Telling the other clients of a PostgreSQL database what was committed, by `NOTIFY`."""

import contextlib
import math
import uuid
from collections.abc import Collection

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.errors import StoreError
from actors.store.drivers.postgres.pipeline import ERRORS, Statement
from actors.store.drivers.postgres.pool import Pool
from actors.store.wakeups import Topic, Wakeup

_FLUSH_SECONDS = 3.0
_FAREWELL_SECONDS = 1.0
_SECONDS_BETWEEN = 0.04


class Announcer:
    """Notifies outside the transactions, and seldom: each `NOTIFY` takes a server-wide lock."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.name = uuid.uuid4().hex
        self._next_at = -math.inf
        self._unannounced: set[Topic] = set()
        self._following: Collection[Topic] | None = None
        self._work = Wakeup()
        self._serving = trio.CancelScope(shield=True)

    def to_follow_commit(self, topics: Collection[Topic]) -> list[Statement]:
        """What to send after `COMMIT`, in the same round trip, if it is time for another."""
        if not topics or trio.current_time() < self._next_at:
            return []
        self._following = topics
        return [self._notify(topics)]

    def announce_the_rest(self, topics: Collection[Topic]) -> None:
        """After the commit: announce soon whatever did not follow it."""
        if topics and topics is not self._following:
            self._unannounced.update(topics)
            self._work.notify()

    def close(self) -> None:
        self._serving.cancel()

    @enable_ki_protection
    async def serve(self) -> None:
        with self._serving:
            while True:
                await self._work.wait()
                await trio.sleep_until(self._next_at)
                await self._flush(_FLUSH_SECONDS)
        with trio.CancelScope(shield=True):
            await self._flush(_FAREWELL_SECONDS)

    def _notify(self, topics: Collection[Topic]) -> Statement:
        self._next_at = trio.current_time() + _SECONDS_BETWEEN
        return "SELECT pg_notify($1, $2)", (
            self._pool.connector.channel,
            " ".join([self.name, *topics]),
        )

    async def _flush(self, timeout: float) -> None:
        topics, self._unannounced = self._unannounced, set()
        if not topics:
            return
        try:
            pipeline = await self._pool.take(timeout)
        except StoreError:
            return  # Listeners poll too.
        except trio.Cancelled:
            self._unannounced |= topics
            raise
        with contextlib.suppress(*ERRORS):
            pipeline.send([self._notify(topics)])  # Nobody needs to wait for the reply.
        self._pool.give_back(pipeline)
