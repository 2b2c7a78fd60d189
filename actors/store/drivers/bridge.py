"""Calling asyncio libraries, such as aiosqlite, from trio."""

import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import trio
from outcome import capture
from trio.lowlevel import enable_ki_protection

from actors.model.errors import ConfigError
from actors.store.concurrency import unwrapped_nursery

T = TypeVar("T")

logger = logging.getLogger("actors")


class Bridge:
    def __init__(self, loop: Any) -> None:
        self.loop = loop

    @enable_ki_protection
    async def finish(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run asyncio code to its end, whatever comes."""
        result: T = await _wait_out(self.loop.create_task(coroutine))
        return result


@enable_ki_protection
async def run_on_callers_loop(function: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run asyncio code on the loop that the calling task opened, which its connections belong to.

    Cancelling this cancels it, and waits until it has unwound.
    """
    from actors.store.drivers.asyncio_loop import loop_of_caller

    if (loop := loop_of_caller()) is None:
        raise ConfigError("use connection= inside the trio_asyncio.open_loop() block that it is of")
    result: T = await loop.run_aio_coroutine(function())
    return result


@enable_ki_protection
async def _wait_out(future: Any) -> Any:
    """A shield would not do, since Ctrl-C reaches the main task through one. Here it waits."""
    task = trio.lowlevel.current_task()
    future.add_done_callback(lambda _: trio.lowlevel.reschedule(task, capture(future.result)))
    return await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)


@asynccontextmanager
async def open_bridge() -> AsyncIterator[Bridge]:
    """A loop in a shielded task of its own, so that it neither wraps nor hides the caller's."""
    # Imported late, so that a program that opens no client does not load asyncio.
    from actors.store.drivers.asyncio_loop import open_loop

    opened, closing = trio.Event(), trio.Event()
    loops = []

    @enable_ki_protection
    async def host() -> None:
        with trio.CancelScope(shield=True):
            async with open_loop() as loop:
                loop.set_exception_handler(_log_stray_error)
                loops.append(loop)
                opened.set()
                await closing.wait()

    async with unwrapped_nursery() as nursery:
        try:
            # nursery.start would deadlock on the shield if the caller is already cancelled.
            nursery.start_soon(host)
            await opened.wait()
            yield Bridge(loops[0])
        finally:
            closing.set()


def _log_stray_error(loop: Any, context: dict[str, Any]) -> None:
    logger.debug("asyncio: %s", context["message"], exc_info=context.get("exception"))
