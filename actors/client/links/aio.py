"""The link of an asyncio client: it hands calls to the hub's thread, and awaits their replies."""

import asyncio
import contextlib
import copy
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import outcome
import trio

from actors.client.links.background import Crossing
from actors.client.links.hub import Hub
from actors.client.links.link import Link, check_style
from actors.model.errors import StoreLost
from actors.model.work import BATCH_BYTES
from actors.store.calls import Call
from actors.store.commit_queue import Request
from actors.store.concurrency import Mailbox
from actors.store.drivers import callers
from actors.store.drivers.callers.home import Home
from actors.store.drivers.callers.late_cancels import cancel_at_next_await, owed_a_cancel
from actors.store.drivers.callers.work import Work
from actors.store.retry import CALLERS_PATIENCE, Patience
from actors.store.sql.operation import Operation

T = TypeVar("T")

# More groups would each take a connection. Calls that come meanwhile share commits in the store.
_MOST_GROUPS = 2
_MOST_IN_GROUP = 2000
_GROUP_TIMEOUT = 5.0  # For a server's silence.
# How long a cancelled member still waits to learn whether a server has committed its group.
_GROUP_GRACE = 2.5


class AsyncioLink(Link):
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
        caller = _Caller(ferry.loop)
        await self.checkpoint_if_cancelled()
        crossing = ferry.send(function, caller.wake)
        await caller.wait(crossing.cancel)
        caller.settle_cancel(too_late=crossing.answer is not None)
        assert crossing.answer
        return crossing.answer.unwrap()

    async def write_joined(
        self,
        operation: Callable[..., Operation[list[T]]],
        items: Sequence[Any],
        size: int,
        *args: Any,
    ) -> list[T]:
        """Try once in a `_Group`. After any failure that has stored nothing, go on alone."""
        ferry = self._ferry_for_caller()
        await self.checkpoint_if_cancelled()
        if len(items) == 1 and (group := ferry.group_for(operation, args, size)):
            caller = _Caller(ferry.loop)
            place = group.join(caller, items[0], size)
            is_server = self._hub.store.driver.dialect.concurrent
            await caller.wait(group.withdraw, _GROUP_GRACE if is_server else None)
            answer = group.leave()
            if isinstance(answer, outcome.Value):
                caller.settle_cancel(too_late=True)
                own: list[T] = answer.value[place : place + 1]  # A slice keeps the list's type.
                return own
            if answer and getattr(answer.error, "in_doubt", False):
                caller.settle_cancel(too_late=True)
                raise copy.copy(answer.error)
            caller.settle_cancel(too_late=False)
        return await super().write_joined(operation, items, size, *args)

    def home(self) -> Home:
        self._ferry_for_caller()
        return self._hub.home

    async def join(self, connection: Any, work: Work[T], home: Home) -> T:
        return await callers.run_async(connection, home.schema, work, home)

    async def checkpoint(self) -> None:
        check_style("asyncio")
        await asyncio.sleep(0)

    async def checkpoint_if_cancelled(self) -> None:
        if owed_a_cancel and asyncio.current_task() in owed_a_cancel:
            await asyncio.sleep(0)

    def _ferry_for_caller(self) -> "_Ferry":
        check_style("asyncio")
        loop, ferry = asyncio.get_running_loop(), self._ferry
        if ferry is None or ferry.loop is not loop:
            if os.getpid() != self._pid:
                raise StoreLost("this client was opened before a fork; open one in each process")
            ferry = self._ferry = _Ferry(self._hub, loop)
        return ferry


class _Caller:
    """A task that waits for the hub. A cancel does not end the wait, which would lose the reply."""

    __slots__ = ("_cancel", "_earlier_cancels", "_future", "_is_woken", "_loop", "_task")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        task = asyncio.current_task(loop)
        assert task
        self._loop = loop
        self._task = task
        self._earlier_cancels = task.cancelling()
        self._future: asyncio.Future[None] = loop.create_future()
        self._is_woken = False
        self._cancel: asyncio.CancelledError | None = None

    def wake(self) -> None:
        self._is_woken = True
        if not self._future.done():
            self._future.set_result(None)

    async def wait(self, stop_call: Callable[[], None], grace: float | None = None) -> None:
        """Wait to be woken. After a cancel, stop the call and wait on, for `grace` at most."""
        try:
            return await self._future
        except asyncio.CancelledError as cancel:
            self._cancel = cancel
        self._earlier_cancels = min(self._earlier_cancels, self._task.cancelling() - 1)
        stop_call()
        if grace:
            self._loop.call_later(grace, self.wake)
        while not self._is_woken:
            self._future = self._loop.create_future()
            with contextlib.suppress(asyncio.CancelledError):
                await self._future

    def settle_cancel(self, *, too_late: bool) -> None:
        """Raise the cancel that came during the wait, if any, or leave it to the next await."""
        if self._cancel and too_late:
            cancel_at_next_await(self._task, self._earlier_cancels, self._cancel.args[:1])
        elif self._cancel:
            raise self._cancel


class _Group:
    """The single enqueues of one turn of the loop, as one call to the store.

    A trio task for each would cost more than storing its job does.
    """

    def __init__(
        self, ferry: "_Ferry", operation: Callable[..., Operation[Any]], args: tuple[Any, ...]
    ) -> None:
        self._ferry = ferry
        self._items: list[Any] = []
        self._call = Call(operation, args, self._items)
        self._callers: list[_Caller] = []
        self._left = 0
        self._crossing = ferry.send(self._commit, self._wake_all)

    def takes(self, operation: object, args: tuple[Any, ...], size: int) -> bool:
        is_alike = operation is self._call.operation and args == self._call.arguments
        has_room = len(self._items) < _MOST_IN_GROUP and self._call.size + size <= BATCH_BYTES
        return is_alike and has_room

    def join(self, caller: _Caller, item: Any, size: int) -> int:
        """Returns the item's place among the results."""
        self._callers.append(caller)
        self._items.append(item)
        self._call.size += size
        return len(self._items) - 1

    def withdraw(self) -> None:
        """Roll the whole group back, unless it is too late."""
        self._call.withdrawn = True

    def leave(self) -> "outcome.Maybe[Any] | None":
        self._left += 1
        if self._left == len(self._callers) and not self._crossing.is_done:
            self._crossing.cancel()
        return self._crossing.answer

    def _commit(self, hub: Hub) -> Awaitable[Any]:
        patience = Patience(trio.current_time() + CALLERS_PATIENCE)
        return hub.store.try_once(Request(self._call, patience, _GROUP_TIMEOUT))

    def _wake_all(self) -> None:
        self._ferry.groups_under_way -= 1
        for caller in self._callers:
            caller.wake()


class _Ferry:
    """Carries calls from one asyncio loop to the hub, and replies back, many to a trip.

    Waking another thread costs more than most calls do.
    """

    def __init__(self, hub: Hub, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.groups_under_way = 0
        self._hub = hub
        self._boarding: list[Crossing[Any]] = []
        self._boarding_group: _Group | None = None
        self._replies = Mailbox(loop.call_soon_threadsafe)

    def send(
        self, function: Callable[[Hub], Awaitable[T]], on_reply: Callable[[], None]
    ) -> Crossing[T]:
        """Start a call at the end of this turn of the loop. `on_reply` is called on the loop."""
        if not self._boarding:
            self.loop.call_soon(self._depart)
        crossing = Crossing(self._hub, function, lambda: self._replies.post(on_reply))
        self._boarding.append(crossing)
        return crossing

    def group_for(
        self, operation: Callable[..., Operation[Any]], args: tuple[Any, ...], size: int
    ) -> _Group | None:
        if group := self._boarding_group:
            return group if group.takes(operation, args, size) else None
        if self.groups_under_way < _MOST_GROUPS:
            self.groups_under_way += 1
            self._boarding_group = _Group(self, operation, args)
        return self._boarding_group

    def _depart(self) -> None:
        crossings, self._boarding, self._boarding_group = self._boarding, [], None
        try:
            self._hub.token.run_sync_soon(_spawn_all, crossings)
        except trio.RunFinishedError:
            for crossing in crossings:
                crossing.refuse()


def _spawn_all(crossings: list[Crossing[Any]]) -> None:
    for crossing in crossings:
        crossing.spawn()
