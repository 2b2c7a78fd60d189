"""Running handlers on an asyncio loop: the application's own, or else one that runs on trio.

All of a worker's asyncio jobs share that loop, and so can share whatever belongs to a loop, such
as an engine's pool of connections. Each handler is an asyncio task, and is stopped by its cancel.
The application's loop is in another thread than the worker, so the two only post each other calls.
"""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import outcome
import trio
from trio.lowlevel import enable_ki_protection

from actors.client.waiting import current_job_var
from actors.model.work import Ending, Outcome
from actors.store.concurrency import Mailbox
from actors.store.drivers import asyncio_loop
from actors.store.drivers.bridge import open_bridge
from actors.worker.attempts.state import WorkerContext
from actors.worker.handlers import django_connections
from actors.worker.handlers.attempt import Attempt, OnOutcomes
from actors.worker.handlers.context import JobContext
from actors.worker.workflows.branches import on_asyncio

logger = logging.getLogger("actors")

# asyncio delivers a cancel once. A handler that swallows it gets another after this long.
_REPEAT_SECONDS = 5.0
_CANCELLED_FROM_OUTSIDE = "something that the handler awaited was cancelled"

host_loop: contextvars.ContextVar[asyncio.AbstractEventLoop] = contextvars.ContextVar("host_loop")
"""Set where an asyncio program has opened the worker."""


@asynccontextmanager
async def open_asyncio_runner(
    context: WorkerContext, report: OnOutcomes
) -> AsyncIterator["AsyncioRunner"]:
    # If the program has opened a loop, then the objects in the worker's `state` belong to that.
    if loop := host_loop.get(None):
        yield AsyncioRunner(loop, context, report, is_apart=True)
        return
    if loop := asyncio_loop.loop_of_caller():
        yield AsyncioRunner(loop, context, report)
        return
    async with open_bridge() as bridge:
        asyncio_loop.behave_as_stock_loop(bridge.loop)
        bridge.loop.set_exception_handler(_log_stray_error)
        yield AsyncioRunner(bridge.loop, context, report)


def _log_stray_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    logger.error("asyncio: %s", context["message"], exc_info=context.get("exception"))


async def _call_to_end(attempt: Attempt) -> Any:
    try:
        return await attempt.call_handler()
    finally:  # `gather` leaves its other tasks running when one raises.
        if attempt.workflow and attempt.workflow.run:
            await attempt.workflow.run.wind_down("asyncio")


def _call_now(call: Callable[[], object]) -> None:
    call()


class AsyncioRunner:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        context: WorkerContext,
        report: OnOutcomes,
        *,
        is_apart: bool = False,
    ) -> None:
        self._loop = loop
        on_asyncio.watch_loop(loop)
        self._on_loop = Mailbox(loop.call_soon_threadsafe).post if is_apart else _call_now
        self._on_trio = Mailbox(context.token.run_sync_soon).post if is_apart else _call_now
        self._now = context.now
        self._report = report
        self._has_django = django_connections.is_in_use()
        self._context = contextvars.copy_context()
        self._tasks: dict[asyncio.Task[None], Attempt] = {}  # The loop holds them only weakly.
        self._running: dict[Attempt, asyncio.Task[Any]] = {}  # Those that are in their handler.
        self._cancelled: set[Attempt] = set()
        self._outcomes: list[Outcome] = []

    def start(self, attempts: list[Attempt]) -> None:
        self._on_loop(partial(self._start_tasks, attempts))

    @enable_ki_protection
    async def call(self, attempt: Attempt) -> Any:
        """If cancelled, this waits for the handler. One that then returns has still returned."""
        await trio.lowlevel.checkpoint_if_cancelled()
        done, context = trio.Event(), contextvars.copy_context()
        ending: outcome.Maybe[Any] = outcome.Error(RuntimeError(_CANCELLED_FROM_OUTSIDE))

        async def call_handler() -> None:
            nonlocal ending
            ending = await outcome.acapture(self._call_handler, attempt)

        def start() -> None:
            task = asyncio.Task(call_handler(), loop=self._loop, context=context)
            self._tasks[task] = attempt
            task.add_done_callback(self._tasks.pop)
            task.add_done_callback(lambda _: self._on_trio(done.set))

        self._on_loop(start)
        try:
            await done.wait()
        except trio.Cancelled as cancel:
            # A turn later, when the task has begun.
            self._on_loop(partial(self._loop.call_soon, self._cancel, attempt))
            with trio.CancelScope(shield=True):
                await done.wait()
            try:
                return ending.unwrap()
            except asyncio.CancelledError as error:
                raise cancel.with_traceback(error.__traceback__) from None
        return ending.unwrap()

    def stop(self, attempt: Attempt) -> None:
        self._on_loop(partial(self._cancel, attempt))

    def time_out(self, attempt: Attempt) -> None:
        self.stop(attempt)

    def close(self) -> None:
        self._on_loop(self._cancel_all)

    # On the asyncio loop

    def _start_tasks(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            coroutine = self._run_attempt(attempt)
            task = asyncio.Task(coroutine, loop=self._loop, context=self._context.copy())
            self._tasks[task] = attempt
            task.add_done_callback(self._release)

    def _release(self, task: asyncio.Task[None]) -> None:
        """For a task that never began, as when the application cancels all tasks on its way out."""
        self._end(self._tasks.pop(task).outcome(Ending.UNSTARTED))

    def _cancel(self, attempt: Attempt) -> None:
        if attempt in self._running and attempt not in self._cancelled:
            self._cancelled.add(attempt)
            self._keep_cancelling(attempt)

    def _cancel_all(self) -> None:
        for attempt in self._running:
            self._cancel(attempt)

    def _keep_cancelling(self, attempt: Attempt) -> None:
        if attempt in self._cancelled:
            self._running[attempt].cancel()
            self._loop.call_later(_REPEAT_SECONDS, self._keep_cancelling, attempt)

    async def _run_attempt(self, attempt: Attempt) -> None:
        if attempt.stopped:
            ending = attempt.outcome(Ending.UNSTARTED)
        else:
            current_job_var.set(JobContext(attempt))
            attempt.started_at = self._now()
            try:
                ending = attempt.returned(await self._call_handler(attempt))
            except BaseException as error:
                if attempt.is_overdue and isinstance(error, asyncio.CancelledError):
                    error = attempt.timeout_error().with_traceback(error.__traceback__)
                ending = attempt.raised(error, cancelled=attempt.stopped)
        task = asyncio.current_task(self._loop)
        assert task
        task.remove_done_callback(self._release)
        del self._tasks[task]
        self._end(ending)

    def _end(self, ending: Outcome) -> None:
        if not self._outcomes:
            self._loop.call_soon(self._hand_back, context=self._context.copy())
        self._outcomes.append(ending)

    async def _call_handler(self, attempt: Attempt) -> Any:
        task = asyncio.current_task(self._loop)
        assert task
        self._running[attempt] = task
        on_asyncio.made_by_handler.set(on_asyncio.Made(task))
        try:
            if self._has_django:
                return await django_connections.with_own_thread(partial(_call_to_end, attempt))
            return await _call_to_end(attempt)
        except asyncio.CancelledError as error:
            if attempt in self._cancelled:
                raise
            # As itself it is no `Exception`, and so would end the job without a retry.
            raise RuntimeError(_CANCELLED_FROM_OUTSIDE) from error
        finally:
            del self._running[attempt]
            self._cancelled.discard(attempt)

    def _hand_back(self) -> None:
        outcomes, self._outcomes = self._outcomes, []
        self._on_trio(partial(self._report, outcomes))
