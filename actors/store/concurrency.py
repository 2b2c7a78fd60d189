"""Ways of using trio that the whole package shares."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import trio

T = TypeVar("T")


@asynccontextmanager
async def unwrapped_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery out of which a lone exception comes as itself, and not in a group."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        errors = [each for each in group.exceptions if not isinstance(each, trio.Cancelled)]
        # A second Ctrl-C while the first one unwinds is not news.
        if len(errors) > 1 and not all(isinstance(each, KeyboardInterrupt) for each in errors):
            raise
        lone = (errors or group.exceptions)[0]
    else:
        return
    context = lone.__context__
    try:
        raise lone
    finally:
        lone.__context__ = context


async def despite_cancel(wait: Callable[[], Awaitable[T]], grace: float) -> T:
    """Give a wait that can be resumed `grace` more seconds once it is cancelled.

    If it ends within them, its result stands, and the next checkpoint raises the cancel.
    """
    try:
        return await wait()
    except trio.Cancelled:
        with trio.move_on_after(grace, shield=True):
            return await wait()
        raise


async def send_promptly(channel: trio.MemorySendChannel[T], message: T) -> None:
    """`channel.send`, without its turn of the loop when there is room."""
    try:
        channel.send_nowait(message)
    except trio.WouldBlock:
        await channel.send(message)


class Mailbox:
    """Makes calls in another thread, in order. Waking it costs more than a call, so they share."""

    def __init__(self, wake: Callable[[Callable[[], None]], object]) -> None:
        self._wake = wake
        self._calls: deque[Callable[[], object]] = deque()
        self._is_woken = False

    def post(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        if not self._is_woken:
            self._is_woken = True
            with suppress(RuntimeError):  # That loop has ended, so nobody waits.
                self._wake(self._deliver)

    def _deliver(self) -> None:
        self._is_woken = False
        while self._calls:
            self._calls.popleft()()
