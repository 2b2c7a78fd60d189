"""Hearing what other clients have committed, on the pool's main connection."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import trio

from actors.model.errors import StoreAway, StoreError
from actors.store.drivers.postgres import committed
from actors.store.drivers.postgres.errors import explain
from actors.store.drivers.postgres.pipeline import ERRORS, Pipeline, Statement, StatementFailed
from actors.store.drivers.postgres.pool import Pool
from actors.store.retry import Patience
from actors.store.schema.migrate import NoTables
from actors.store.wakeups import Topic, Wakeups

logger = logging.getLogger("actors")

# A connection can go silent without closing. Each look also shows that it has not.
_LOOK_SECONDS, _LOOK_SECONDS_OF_WORKER = 0.5, 0.08
_SILENT_SECONDS = 3.0
_SECONDS_AFTER_REFUSAL = 10.0


class Listener:
    def __init__(self, pool: Pool, own_name: str, wakeups: Wakeups) -> None:
        self._pool = pool
        self._connector = pool.connector
        self._own_name = own_name
        self._wakeups = wakeups
        self._subscribed: Pipeline | None = None
        self._snapshot: str | None = None
        self._look_at = -math.inf
        self._has_warned = False

    async def run(self) -> None:
        patience, failures = Patience(longest_wait=2.0), 0
        while True:
            try:
                async with self._pool.main() as pipeline:
                    await self._take_turn(pipeline)
                failures = 0
            except StoreError:  # Those who wait for news also poll, and so meet the error.
                failures += 1
                await trio.sleep(patience.delay(failures))

    async def _take_turn(self, pipeline: Pipeline) -> None:
        try:
            if pipeline is not self._subscribed:
                await self._subscribe(pipeline)
            elif trio.current_time() >= self._look_at:
                await self._look(pipeline)
            self._pass_on_notifications(pipeline)
            seconds = max(self._look_at - trio.current_time(), 0)
            await self._pool.listen_until_wanted(pipeline, seconds)
            self._pass_on_notifications(pipeline)
        except ERRORS as error:
            pipeline.close()
            raise StoreAway(str(error)) from None

    async def _subscribe(self, pipeline: Pipeline) -> None:
        if not pipeline.pooled:  # A pooler would give the subscription to whoever is next.
            await self._ask(pipeline, (f"LISTEN {self._connector.channel}", ()))
        self._subscribed, self._snapshot = pipeline, None  # It may be another server.
        await self._look(pipeline)
        self._wakeups.notify()  # Of anything that happened while nobody listened.

    async def _look(self, pipeline: Pipeline) -> None:
        is_worker = self._wakeups.has_listeners(Topic.READY)
        seconds = _LOOK_SECONDS_OF_WORKER if is_worker else _LOOK_SECONDS
        look = self._connector.dialect.translate(committed.look(self._snapshot))
        if rows := await self._ask(pipeline, look):
            [(self._snapshot, topics)] = rows
            self._notify(topics.split())
        self._look_at = trio.current_time() + (seconds if rows else _SECONDS_AFTER_REFUSAL)

    async def _ask(self, pipeline: Pipeline, statement: Statement) -> Sequence[Any]:
        """No rows if it is refused, as on a standby. The connection is still good for the rest."""
        pipeline.send([statement])
        try:
            return (await pipeline.receive(_SILENT_SECONDS))[0]
        except StatementFailed as failure:
            error = explain(failure, self._connector.location)
            if type(error) in (StoreError, NoTables) and not self._has_warned:
                self._has_warned = True
                logger.warning("news of jobs may come up to a second late: %s", error)
            return ()
        except trio.Cancelled:
            pipeline.close()  # It is in the middle of a statement.
            raise

    def _pass_on_notifications(self, pipeline: Pipeline) -> None:
        for payload in pipeline.take_notifications():
            sender, *topics = payload.split(" ")
            if sender != self._own_name:
                self._notify(topics)

    def _notify(self, topics: Sequence[str]) -> None:
        self._wakeups.notify(topic for topic in Topic if topic in topics)
