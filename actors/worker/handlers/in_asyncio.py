"""Running handlers on an asyncio loop, which itself runs on the worker's trio loop.

All of a worker's asyncio jobs share that loop, and so can share whatever belongs to a loop, such
as an engine's pool of connections. Each handler is an asyncio task, and is stopped by its cancel.
"""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import outcome
import trio
from trio.lowlevel import enable_ki_protection

from actors.client.waiting import current_job_var
from actors.model.work import Ending, Outcome
from actors.store.drivers import asyncio_loop
from actors.store.drivers.bridge import open_bridge
from actors.worker.handlers.attempt import Attempt, WorkerContext
from actors.worker.handlers.context import JobContext
from actors.worker.handlers.runner import Report

logger = logging.getLogger("actors")

# asyncio delivers a cancel once. A handler that swallows it gets another after this long.
_REPEAT_SECONDS = 5.0

host_loop: contextvars.ContextVar[asyncio.AbstractEventLoop] = contextvars.ContextVar("host_loop")
"""Set where trio runs as a guest on an asyncio loop."""


@asynccontextmanager
async def open_asyncio_runner(
    context: WorkerContext, report: Report
) -> AsyncIterator["AsyncioRunner"]:
    # If the program has opened a loop, then the objects in the worker's `state` belong to that.
    if loop := host_loop.get(None) or asyncio_loop.loop_of_caller():
        yield AsyncioRunner(loop, context, report)
        return
    async with open_bridge() as bridge:
        asyncio_loop.behave_as_stock_loop(bridge.loop)
        bridge.loop.set_exception_handler(_log_stray_error)
        yield AsyncioRunner(bridge.loop, context, report)


def _log_stray_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    logger.error("asyncio: %s", context["message"], exc_info=context.get("exception"))


class AsyncioRunner:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, context: WorkerContext, report: Report
    ) -> None:
        self._loop = loop
        self._now = context.now
        self._report = report
        self._context = contextvars.copy_context()
        self._tasks: set[asyncio.Task[None]] = set()  # The loop holds them only weakly.
        self._running: dict[Attempt, asyncio.Task[Any]] = {}  # Those that are in their handler.
        self._cancelled: set[Attempt] = set()
        self._outcomes: list[Outcome] = []

    def start(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            coroutine = self._run_attempt(attempt)
            self._tasks.add(asyncio.Task(coroutine, loop=self._loop, context=self._context.copy()))

    @enable_ki_protection
    async def call(self, attempt: Attempt) -> Any:
        """If cancelled, this waits for the handler. One that then returns has still returned."""
        await trio.lowlevel.checkpoint_if_cancelled()
        done = trio.Event()
        task = self._loop.create_task(outcome.acapture(self._call_handler, attempt))
        task.add_done_callback(lambda _: done.set())
        try:
            await done.wait()
        except trio.Cancelled as cancel:
            self._loop.call_soon(self.stop, attempt)  # By then the task has begun.
            with trio.CancelScope(shield=True):
                await done.wait()
            try:
                return task.result().unwrap()
            except asyncio.CancelledError as error:
                raise cancel.with_traceback(error.__traceback__) from None
        return task.result().unwrap()

    def stop(self, attempt: Attempt) -> None:
        if attempt in self._running and attempt not in self._cancelled:
            self._cancelled.add(attempt)
            self._keep_cancelling(attempt)

    def close(self) -> None:
        for attempt in self._running:
            self.stop(attempt)

    def _keep_cancelling(self, attempt: Attempt) -> None:
        if attempt in self._cancelled:
            self._running[attempt].cancel()
            self._loop.call_later(_REPEAT_SECONDS, self._keep_cancelling, attempt)

    # In asyncio tasks

    async def _run_attempt(self, attempt: Attempt) -> None:
        if attempt.stopped:
            ending = attempt.outcome(Ending.RELEASED)
        else:
            current_job_var.set(JobContext(attempt))
            attempt.started_at = self._now()
            try:
                ending = attempt.returned(await self._call_handler(attempt))
            except BaseException as error:
                ending = attempt.raised(error, cancelled=attempt.stopped)
        self._tasks.discard(asyncio.current_task(self._loop))
        if not self._outcomes:
            self._loop.call_soon(self._hand_back, context=self._context.copy())
        self._outcomes.append(ending)

    async def _call_handler(self, attempt: Attempt) -> Any:
        task = asyncio.current_task(self._loop)
        assert task
        self._running[attempt] = task
        try:
            return await attempt.call_handler()
        except asyncio.CancelledError as error:
            if attempt in self._cancelled:
                raise
            # As itself it is no `Exception`, and so would end the job without a retry.
            raise RuntimeError("something that the handler awaited was cancelled") from error
        finally:
            del self._running[attempt]
            self._cancelled.discard(attempt)

    def _hand_back(self) -> None:
        outcomes, self._outcomes = self._outcomes, []
        self._report(outcomes)
