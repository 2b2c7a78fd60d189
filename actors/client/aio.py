"""The asyncio client. Its methods run on the caller's loop, and its hub in a thread."""

import asyncio
import contextlib
import functools
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import cattrs
import trio

from actors.client import client as trio_client
from actors.client.background import Crossing, HubThread
from actors.client.hub import Hub
from actors.client.link import Link, running_library, wrong_style
from actors.client.methods import Methods
from actors.client.options import Headers, check_options
from actors.late_cancels import cancel_at_next_await, owed_a_cancel
from actors.model.errors import StoreLost
from actors.store.drivers import callers
from actors.store.drivers.callers.request import Work

T = TypeVar("T")


class Client(Methods):
    """Made by `actors.aio.open_client`. Any number of asyncio tasks may share one."""


def wrap(client: trio_client.Client) -> Client:
    """An open trio client, for asyncio code in any thread. It works while that one is open."""
    return Client(_AsyncioLink(client._hub), client._options)


@asynccontextmanager
async def open_client(
    url: str | os.PathLike[str],
    *,
    converter: cattrs.Converter | None = None,
    max_pending: Mapping[str, int] | None = None,
    schema: str | None = None,
    create: bool = True,
    headers: Headers | None = None,
) -> AsyncIterator[Client]:
    """Open a SQLite file or a PostgreSQL database, and create or migrate its tables."""
    _check_style()
    options = check_options(converter, max_pending, headers)
    thread = HubThread(url, schema, create=create)
    try:
        yield Client(_AsyncioLink(await asyncio.wrap_future(thread.opened)), options)
    finally:
        thread.stop()
        await _wait_out(asyncio.wrap_future(thread.ended))


def _check_style() -> None:
    if running_library() != "asyncio":
        raise wrong_style("this client is for asyncio")


async def _wait_out(future: asyncio.Future[None]) -> None:
    """Wait for it whatever comes, and only then raise any cancel."""
    try:
        await asyncio.shield(future)
    finally:
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.shield(future)


class _AsyncioLink(Link):
    def __init__(self, hub: Hub) -> None:
        self.location = hub.store.driver.location
        self._hub = hub
        self._pid = os.getpid()
        self._ferry: _Ferry | None = None

    @property
    def commits(self) -> int:
        return self._hub.store.driver.commits

    async def run(self, function: Callable[[Hub], Awaitable[T]]) -> T:
        ferry = self._ferry_for_caller()
        task = asyncio.current_task(ferry.loop)
        assert task
        if task in owed_a_cancel:
            await asyncio.sleep(0)
        earlier_cancels = task.cancelling()
        reply = _Reply(ferry.loop)
        call = Crossing(self._hub, function, functools.partial(ferry.bring_back, reply))
        ferry.send(call)
        try:
            await reply.future
        except asyncio.CancelledError as cancel:
            earlier_cancels = min(earlier_cancels, task.cancelling() - 1)
            call.cancel()
            await reply.wait_despite_cancels()
            if call.answer is None:
                raise
            cancel_at_next_await(task, earlier_cancels, cancel.args[:1])
        assert call.answer
        return call.answer.unwrap()

    async def run_on(self, connection: Any, work: Work[T]) -> T:
        _check_style()
        return await callers.run_for_client_async(
            self._hub.store, connection, work, lambda look_up: self.run(lambda _: look_up())
        )

    async def checkpoint(self) -> None:
        _check_style()
        await asyncio.sleep(0)

    async def checkpoint_if_cancelled(self) -> None:
        """asyncio cannot ask that without letting other tasks run."""

    def _ferry_for_caller(self) -> "_Ferry":
        _check_style()
        loop, ferry = asyncio.get_running_loop(), self._ferry
        if ferry is None or ferry.loop is not loop:
            if os.getpid() != self._pid:
                raise StoreLost("this client was opened before a fork; open one in each process")
            ferry = self._ferry = _Ferry(self._hub, loop)
        return ferry


class _Reply:
    """Tells one task that its call is done. Unlike a future, it outlasts that task's cancel."""

    __slots__ = ("_has_come", "future")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.future: asyncio.Future[None] = loop.create_future()
        self._has_come = False

    def deliver(self) -> None:
        self._has_come = True
        if not self.future.done():
            self.future.set_result(None)

    async def wait_despite_cancels(self) -> None:
        while not self._has_come:
            self.future = self.future.get_loop().create_future()
            with contextlib.suppress(asyncio.CancelledError):
                await self.future


class _Ferry:
    """Carries calls from one asyncio loop to the hub, and replies back, many to a trip.

    Waking another thread costs more than most calls do. And calls that arrive together share
    one commit.
    """

    def __init__(self, hub: Hub, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._hub = hub
        self._calls: list[Crossing[Any]] = []
        self._replies: deque[_Reply] = deque()
        self._loop_is_told = False

    def send(self, call: Crossing[Any]) -> None:
        if not self._calls:
            self.loop.call_soon(self._depart)
        self._calls.append(call)

    def bring_back(self, reply: _Reply) -> None:
        """Called in the hub's thread."""
        self._replies.append(reply)
        if not self._loop_is_told:
            self._loop_is_told = True
            with contextlib.suppress(RuntimeError):  # The loop is closed, so nobody waits.
                self.loop.call_soon_threadsafe(self._deliver)

    def _depart(self) -> None:
        calls, self._calls = self._calls, []
        try:
            self._hub.token.run_sync_soon(_spawn_all, calls)
        except trio.RunFinishedError:
            for call in calls:
                call.refuse()

    def _deliver(self) -> None:
        self._loop_is_told = False
        while self._replies:
            self._replies.popleft().deliver()


def _spawn_all(calls: list[Crossing[Any]]) -> None:
    for call in calls:
        call.spawn()
