"""A client's connections to PostgreSQL: a main one, and spares for as long as it is busy.

A server has few connections, and a fleet has many idle workers. So the main connection listens for
wakeups, and also runs the transactions of a client that is only looking for work, one at a time.
"""

import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.errors import StoreAway, StoreError
from actors.store.drivers.postgres.connector import Connector
from actors.store.drivers.postgres.errors import explain
from actors.store.drivers.postgres.pipeline import ERRORS, Pipeline
from actors.store.wakeups import Wakeup

_MOST_SPARES = 10
_FRESH_SECONDS = 0.05  # A connection that was used this lately is not checked first.
# A client is busy for a while after it has changed jobs, or found one connection too few.
_BUSY_SECONDS = 2.0
_LONGEST_LINE, _LONGEST_WAIT = 3, 0.25
_LISTENERS_PATIENCE = 3.0


class Pool:
    def __init__(self, connector: Connector) -> None:
        self.connector = connector
        self._main: Pipeline | None = None
        self._turn = trio.Semaphore(1)  # At the main connection.
        self._listening: trio.CancelScope | None = None  # While whoever has the turn only waits.
        self._spares: list[Pipeline] = []
        self._has_spares = Wakeup()
        self._users = 0  # Transactions that have a connection, or wait for one.
        self._busy_until = -math.inf
        self._closed = False
        # Handlers may be using all of trio's default threads.
        self._threads = trio.CapacityLimiter(100)

    async def take(self, timeout: float) -> Pipeline:
        self._users += 1
        if self._users > _LONGEST_LINE:
            self.note_busy()
        try:
            pipeline = self._take_spare() or await self._wait_for_one(timeout)
        except BaseException:
            self._users -= 1
            raise
        if pipeline.pooled:
            try:
                await self._let_pooler_catch_up(pipeline, timeout)
            except BaseException:
                self.give_back(pipeline)
                raise
        return pipeline

    def give_back(self, pipeline: Pipeline) -> None:
        self._users -= 1
        if pipeline is self._main:
            self._turn.release()
            if self._closed:
                pipeline.close()
        else:
            self._keep_spare(pipeline)

    def note_busy(self) -> None:
        self._busy_until = trio.current_time() + _BUSY_SECONDS

    @asynccontextmanager
    @enable_ki_protection
    async def main(self) -> AsyncIterator[Pipeline]:
        """For the listener, which waits its turn however long that takes."""
        await self._turn.acquire()
        pipeline = await self._open_main(math.inf)
        try:
            if pipeline.pooled:
                await self._let_pooler_catch_up(pipeline, _LISTENERS_PATIENCE)
            yield pipeline
        finally:
            self._turn.release()

    async def listen_until_wanted(self, pipeline: Pipeline, seconds: float) -> None:
        """In `main`: wait for notifications, but give way to any transaction."""
        if self._turn.statistics().tasks_waiting:
            return
        try:
            with trio.CancelScope() as self._listening:
                await pipeline.wait_for_notifications(seconds)
        finally:
            self._listening = None

    async def connect(self, timeout: float) -> Pipeline:
        """In a thread, since libpq blocks while it looks a host up."""
        wanted, token = True, trio.lowlevel.current_trio_token()

        def connect() -> Pipeline | StoreError:
            try:
                pipeline = self.connector.connect()
            except StoreError as error:
                return error
            if not wanted:
                # Getting past a silent host to the next can take longer than any one caller waits.
                try:
                    token.run_sync_soon(self._keep_latecomer, pipeline)
                except trio.RunFinishedError:
                    pipeline.close()
            return pipeline

        try:
            with trio.move_on_after(timeout):
                made = await trio.to_thread.run_sync(
                    connect, abandon_on_cancel=True, limiter=self._threads
                )
                if isinstance(made, StoreError):
                    raise made
                return made
        finally:
            wanted = False
        raise explain(TimeoutError(), self.connector.location)

    @enable_ki_protection
    async def close_unneeded(self, scope: trio.CancelScope) -> None:
        with scope:
            while await self._has_spares.wait():
                while trio.current_time() < self._busy_until:
                    await trio.sleep_until(self._busy_until)
                self._close_spares()

    def close_idle(self) -> None:
        self._close_spares()
        if self._main and self._turn.value:
            self._main.close()

    def close(self) -> None:
        self._closed = True
        self.close_idle()

    async def _wait_for_one(self, timeout: float) -> Pipeline:
        if await self._wait_for_turn():
            return await self._open_main(timeout)
        self.note_busy()
        return await self._connect_spare(timeout)

    async def _let_pooler_catch_up(self, pipeline: Pipeline, timeout: float) -> None:
        """A pooler gives the server away when a transaction ends, even if the next has begun."""
        try:
            await pipeline.drop_replies(timeout)
        except ERRORS as error:
            pipeline.close()
            raise explain(error, self.connector.location) from None

    async def _wait_for_turn(self) -> bool:
        if self._turn.value:
            self._turn.acquire_nowait()
            return True
        if self._listening:
            self._listening.cancel()
            self._listening = None
        elif trio.current_time() < self._busy_until:
            return False
        with trio.move_on_after(_LONGEST_WAIT):
            await self._turn.acquire()
            return True
        return False

    async def _open_main(self, timeout: float) -> Pipeline:
        """With the turn, which this gives up if it fails."""
        try:
            if not (self._main and _is_usable(self._main)):
                self._main = self._take_spare() or await self.connect(timeout)
        except BaseException:
            self._turn.release()
            raise
        return self._main

    async def _connect_spare(self, timeout: float) -> Pipeline:
        try:
            return await self.connect(timeout)
        except StoreError as error:  # Whatever it is, the next try may get the main connection.
            raise StoreAway(str(error)) from None

    def _take_spare(self) -> Pipeline | None:
        while self._spares:
            if _is_usable(pipeline := self._spares.pop()):
                return pipeline
        return None

    def _keep_spare(self, pipeline: Pipeline) -> None:
        if pipeline.is_reusable and len(self._spares) < _MOST_SPARES and not self._closed:
            self._spares.append(pipeline)
            self._has_spares.notify()
        else:
            pipeline.close()

    def _keep_latecomer(self, pipeline: Pipeline) -> None:
        self.note_busy()
        self._keep_spare(pipeline)

    def _close_spares(self) -> None:
        while self._spares:
            self._spares.pop().close()


def _is_usable(pipeline: Pipeline) -> bool:
    """If not, it is closed."""
    is_fresh = time.monotonic() - pipeline.used_at < _FRESH_SECONDS
    if pipeline.is_reusable and (is_fresh or pipeline.is_alive()):
        return True
    pipeline.close()
    return False
