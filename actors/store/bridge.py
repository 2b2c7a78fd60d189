"""The one file that knows trio-asyncio, which aiosqlite and asyncpg need."""

import logging
import warnings
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import trio
from outcome import capture
from trio.lowlevel import enable_ki_protection

from actors.nurseries import unwrapped_nursery

T = TypeVar("T")

logger = logging.getLogger("actors")

_MOST_CALLBACKS = 50


def _import() -> Any:
    """Imported late, because importing it patches asyncio for the whole process."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        import trio_asyncio

    # A KeyboardInterrupt inside the loop's own code would leave its futures unresolved for ever.
    # Protected, it is delivered to the main task instead.
    loop = trio_asyncio.BaseTrioEventLoop
    for name in ("_main_loop", "_io_task", "run_aio_coroutine"):
        enable_ki_protection(getattr(loop, name))
    return trio_asyncio


class Bridge:
    def __init__(self, loop: Any, current_loop: ContextVar[Any]) -> None:
        self._loop = loop
        self._current_loop = current_loop

    @enable_ki_protection
    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run asyncio code. Cancelling this cancels it, and waits until it has unwound."""
        result: T = await self._loop.run_aio_coroutine(coroutine)
        return result

    @enable_ki_protection
    async def finish(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run asyncio code to its end, whatever comes."""
        result: T = await _wait_out(self._loop.create_task(coroutine))
        return result

    @enable_ki_protection
    async def finish_one_step(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """`finish`, without the cost of a task, for code that awaits one future and returns it."""
        token = self._current_loop.set(self._loop)
        try:
            future = coroutine.send(None)
        finally:
            self._current_loop.reset(token)
        coroutine.close()
        result: T = await _wait_out(future)
        return result

    def of_caller(self) -> "Bridge":
        """The loop that the calling task opened, which its own connections belong to."""
        return Bridge(self._current_loop.get() or self._loop, self._current_loop)


@enable_ki_protection
async def _wait_out(future: Any) -> Any:
    """A shield would not do, since Ctrl-C reaches the main task through one. Here it waits."""
    task = trio.lowlevel.current_task()
    future.add_done_callback(lambda _: trio.lowlevel.reschedule(task, capture(future.result)))
    return await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)


@asynccontextmanager
async def open_bridge() -> AsyncIterator[Bridge]:
    """A loop in a shielded task of its own, so that it neither wraps nor hides the caller's."""
    trio_asyncio = _import()
    opened, closing = trio.Event(), trio.Event()
    loops = []

    @enable_ki_protection
    async def host() -> None:
        with trio.CancelScope(shield=True):
            async with trio_asyncio.open_loop() as loop:
                loop.set_exception_handler(_log_stray_error)
                # Ctrl-C can break a helper task of the loop as it starts. Nothing may be under way.
                await trio.lowlevel.checkpoint()
                await trio.lowlevel.checkpoint()
                with _fewer_turns(loop):
                    loops.append(loop)
                    opened.set()
                    await closing.wait()

    async with unwrapped_nursery() as nursery:
        try:
            # nursery.start would deadlock on the shield if the caller is already cancelled.
            nursery.start_soon(host)
            await opened.wait()
            yield Bridge(loops[0], trio_asyncio.current_loop)
        finally:
            closing.set()


@contextmanager
def _fewer_turns(loop: Any) -> Iterator[None]:
    """Run a chain of ready callbacks in one turn of trio's loop, not in one turn each.

    Every reply from a database is such a chain, and the turns cost more than the callbacks.
    """
    run_one = loop._main_loop_one

    @enable_ki_protection
    async def run_ready(no_wait: bool = False) -> None:
        await run_one(no_wait)
        with suppress(trio.WouldBlock):
            for _ in range(_MOST_CALLBACKS):
                await run_one(no_wait=True)

    @enable_ki_protection
    async def go_on() -> None:
        """A socket's reader would spend a further turn on waiting for its chain to run."""

    loop._main_loop_one, loop.synchronize = run_ready, go_on
    loop._check_callback = lambda callback, method: None  # asyncio checks only in debug mode.
    try:
        yield
    finally:
        del loop.synchronize  # Closing the loop needs the real one.


def _log_stray_error(loop: Any, context: dict[str, Any]) -> None:
    logger.debug("asyncio: %s", context["message"], exc_info=context.get("exception"))
