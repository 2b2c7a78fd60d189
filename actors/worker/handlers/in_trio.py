"""Running attempts in trio, on long-lived tasks.

A new task and cancel scope for each job would cost more than all the rest of a short job. So one
task takes attempt after attempt in one scope. It steps each coroutine by hand, and only when one
has to wait does it wake other tasks for the attempts behind.
"""

import contextlib
import contextvars
import inspect
import math
import types
from collections import deque
from collections.abc import Coroutine, Generator, Sequence
from typing import Any, TypeVar

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from actors.client.waiting import current_job_var
from actors.model.work import Ending, Outcome
from actors.store.drivers.trio_private import innermost_scope
from actors.worker.attempts.failures import is_ctrl_c
from actors.worker.attempts.state import WorkerContext
from actors.worker.handlers import middleware
from actors.worker.handlers.attempt import Attempt, OnOutcomes
from actors.worker.handlers.context import JobContext, Middleware

T = TypeVar("T")

_ENDED = object()
# How long handlers that never wait may keep the loop to themselves. It is shorter with a server,
# which can work on one batch while the next runs. SQLite's thread could not: it needs the GIL.
# Any shorter, and the batches that it splits would cost more in commits than that saves.
_SLICE_SECONDS, _SLICE_SECONDS_WITH_SERVER = 0.01, 0.003
# Moving a scope's deadline costs as much as a short job. So until a handler first waits, it keeps
# the one before's, if that is earlier by no more than this.
_NEAR_ENOUGH = 0.001


class TrioRunner:
    def __init__(
        self,
        nursery: trio.Nursery,
        all_middleware: Sequence[Middleware],
        context: WorkerContext,
        report: OnOutcomes,
    ) -> None:
        self._nursery = nursery
        self._middleware = all_middleware
        self._report = report
        self._now = context.now
        has_server = context.store.driver.dialect.concurrent
        self._slice_seconds = _SLICE_SECONDS_WITH_SERVER if has_server else _SLICE_SECONDS
        self._context = contextvars.copy_context()
        self._ready: deque[Attempt] = deque()
        self._outcomes: list[Outcome] = []
        self._idle = trio.lowlevel.ParkingLot()
        self._tasks_on_their_way = 0  # Woken or spawned, but not yet running.
        self._last_start = -math.inf

    def start(self, attempts: list[Attempt]) -> None:
        self._ready += attempts
        self._wake_tasks(1)

    def stop(self, attempt: Attempt) -> None:
        """Cancel an attempt, whether it has started or not, and wherever its handler runs."""
        attempt.stopped = True
        if attempt.scope:
            attempt.scope.cancel()
            middleware.hurry(attempt)
        elif attempt.runner:
            attempt.runner.stop(attempt)

    def _wake_tasks(self, wanted: int) -> None:
        """See to it that this many tasks are on their way to the ready attempts."""
        if (missing := wanted - self._tasks_on_their_way) > 0:
            for _ in range(missing - len(self._idle.unpark(count=missing))):
                self._nursery.start_soon(self._serve)
            self._tasks_on_their_way = wanted

    @enable_ki_protection
    async def _serve(self) -> None:
        """One long-lived task. It runs slices of attempts, and parks while none is ready."""
        self._tasks_on_their_way -= 1
        while True:
            try:
                with trio.CancelScope() as scope:
                    await self._run_slice(scope)
            except RuntimeError as error:
                if not middleware.left_scope_open(error):
                    raise
            self._report_outcomes()
            if self._ready:
                await trio.lowlevel.checkpoint()
            else:
                # The last job's context would keep its payload alive.
                trio.lowlevel.current_task().context = self._context.copy()
                await self._idle.park()
                self._tasks_on_their_way -= 1

    async def _run_slice(self, scope: trio.CancelScope) -> None:
        """Run ready attempts until there are none, it is time to yield, or the scope is spent.

        It is spent once it has been cancelled, or a handler has left another open inside it.
        """
        task, ready = trio.lowlevel.current_task(), self._ready
        innermost, yield_at = innermost_scope(task), self._now() + self._slice_seconds
        deadline = math.inf  # The scope's.
        while ready and self._last_start < yield_at and innermost_scope(task) is innermost:
            if (attempt := ready.popleft()).stopped:
                self._outcomes.append(_unstarted(attempt))
                continue
            self._last_start = self._now()
            if not attempt.coroutine:
                attempt.started_at = self._last_start
            due = attempt.deadline
            if attempt.runner or not due - _NEAR_ENOUGH <= deadline <= due:
                scope.deadline = deadline = due
            # trio enters a new context only at the task's next step, so enter it by hand for this.
            run, context = self._run(attempt, scope), self._context.copy()
            task.context = context
            if (trap := context.run(next, run, _ENDED)) is not _ENDED:
                # It waits, and `trap` tells trio for what. Nothing else must wait behind it.
                if deadline != due:
                    scope.deadline = due
                attempt.waits_in = task
                self._wake_tasks(len(ready))
                self._report_outcomes()
                await _resume(run, trap)
                deadline = scope.deadline
            is_past = deadline < math.inf and self._now() >= deadline
            if (is_past or attempt.stopped) and scope.cancel_called:
                return

    def _report_outcomes(self) -> None:
        if self._outcomes:
            outcomes, self._outcomes = self._outcomes, []
            self._report(outcomes)

    @types.coroutine
    def _run(self, attempt: Attempt, scope: trio.CancelScope) -> Generator[Any, Any, None]:
        """Run an attempt, and keep its outcome. A generator is cheaper to end than a coroutine."""
        current_job_var.set(job := JobContext(attempt))
        attempt.scope = scope
        try:
            if self._middleware:
                through = middleware.call_through(self._middleware, job, attempt, _call_handler)
                value = yield from _unprotected(through)
            else:
                value = yield from _call_handler(attempt)
            outcome = attempt.returned(value)
        except BaseException as error:
            if is_ctrl_c(error) and not attempt.abandoned:
                self._report([], ctrl_c=True)
                outcome = attempt.outcome(Ending.RELEASED)
            else:
                outcome = attempt.raised(error, cancelled=scope.cancel_called)
        finally:
            attempt.scope = None
        self._outcomes.append(outcome)


def _unstarted(attempt: Attempt) -> Outcome:
    if attempt.coroutine:
        attempt.coroutine.close()
    return attempt.outcome(Ending.RELEASED if attempt.coroutine else Ending.UNSTARTED)


# Ctrl-C must be able to break into a handler, or a middleware, that never yields.
@disable_ki_protection
async def _call_handler(attempt: Attempt) -> Any:
    if attempt.runner is None:
        function, args, kwargs = attempt.read_call()
        try:
            return await function(*args, **kwargs)
        finally:
            if attempt.workflow and attempt.workflow.run:
                await attempt.workflow.run.wind_down("trio")
    value = attempt.coroutine or await attempt.runner.call(attempt)
    # A plain wrapper round an async function looks like a plain function.
    return await value if inspect.iscoroutine(value) else value


@disable_ki_protection
async def _unprotected(coroutine: Coroutine[Any, Any, T]) -> T:
    return await coroutine


@types.coroutine
def _resume(run: Generator[Any, Any, None], trap: Any) -> Generator[Any, Any, None]:
    """Await a run that has been started by hand, and has yielded `trap` to trio."""
    with contextlib.suppress(StopIteration):
        while True:
            try:
                reply = yield trap
            except BaseException as error:
                trap = run.throw(error)
            else:
                trap = run.send(reply)
