"""Running plain functions in threads, which can be asked to stop, and at a timeout made to."""

import contextlib
import contextvars
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import sniffio
import trio
from trio.lowlevel import enable_ki_protection

from actors.client.waiting import current_job_var
from actors.model.work import Claim, Ending, Outcome
from actors.worker.attempts.failures import is_ctrl_c
from actors.worker.attempts.state import WorkerContext
from actors.worker.handlers import django_connections, thread_control
from actors.worker.handlers.attempt import Attempt, OnOutcomes
from actors.worker.handlers.context import JobContext
from actors.worker.handlers.stuck import StuckThreads
from actors.worker.handlers.thread_pool import ThreadPool

# From a timeout until its thread is interrupted, and from then until that is taken to be stuck.
_SECONDS_PAST_TIMEOUT, _SECONDS_TO_UNWIND = 1.0, 0.5
# A thread that is in our own code is tried again soon. One that swallows the error, much later.
_RETRY_SECONDS, _REPEAT_SECONDS = 0.002, 5.0


class _Call:
    """One call of a handler or of a workflow's step, for a trio task that waits for it."""

    def __init__(self, attempt: Attempt, function: Callable[[], Any], deadline: float) -> None:
        self.attempt = attempt
        self.function = function
        self.deadline = min(deadline, attempt.deadline)
        self.context = contextvars.copy_context()
        self.stopped = False
        self.thread = thread_control.Interruptible()
        self.done = trio.Event()
        self.is_left_behind = False
        self.value: Any = None
        self.error: BaseException | None = None


_Job = Attempt | _Call
# An outcome, a call that is done, or an attempt that has a coroutine left to await.
_Result = Outcome | _Call | Attempt


async def _is_done_within(call: _Call, seconds: float) -> bool:
    with trio.move_on_after(seconds):
        await call.done.wait()
    return call.done.is_set()


class ThreadRunner:
    def __init__(
        self,
        nursery: trio.Nursery,
        context: WorkerContext,
        stuck_threads: StuckThreads,
        report: OnOutcomes,
        await_in_trio: Callable[[list[Attempt]], None],
    ) -> None:
        self._nursery = nursery
        self._worker = context
        self._stuck_threads = stuck_threads
        self._clock = context.store.clock
        self._report = report
        self._await_in_trio = await_in_trio
        self._context = contextvars.copy_context()
        self._context.run(sniffio.current_async_library_cvar.set, None)
        self._pool: ThreadPool[_Job, _Result] = ThreadPool(self._open_thread, self._take_results)
        self._attempts: dict[Claim, Attempt] = {}  # Those without a trio task, by claim.
        self._waits: set[trio.CancelScope] = set()
        self._closed = self._saw_ctrl_c = False

    # On the event loop

    def start(self, attempts: list[Attempt]) -> None:
        self._attempts.update((attempt.claim, attempt) for attempt in attempts)
        self._clock.note_busy_threads(len(attempts))
        self._pool.submit(attempts)

    async def call(self, attempt: Attempt) -> Any:
        call = _Call(attempt, attempt.call_handler, attempt.deadline)
        return await self._call(call, attempt.timeout_error)

    async def call_step(
        self, attempt: Attempt, function: Callable[[], Any], deadline: float = math.inf
    ) -> Any:
        """Run a plain function that an async handler takes as a step.

        `deadline` is that of the caller's cancel scope, if the step has a timeout of its own.
        """
        call = _Call(attempt, functools.partial(thread_control.call_step, function), deadline)
        # An interrupt finds the thread's calls into trio by this object. With the handler's own,
        # it would find those of the handler's other branches too.
        call.context.run(current_job_var.set, JobContext(attempt))
        # The handler sees a cancel, as at any await. It might catch a `TimeoutError` and go on.
        return await self._call(call, thread_control.cancelled)

    async def _call(self, call: _Call, error_if_interrupted: Callable[[], BaseException]) -> Any:
        """If cancelled, this waits for the thread, unless that is stuck past a timeout.

        One that returns meanwhile has still returned.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        self._clock.note_busy_threads(1)
        self._pool.submit([call])
        try:
            await call.done.wait()
        except (trio.Cancelled, thread_control.TimedOut):  # The latter if a thread asked for it.
            call.stopped = True
            await self._wait_out(call)
            if not call.done.is_set():
                if call.is_left_behind:
                    raise error_if_interrupted().with_traceback(call.thread.traceback()) from None
                call.attempt.abandoned = True
                raise
        finally:
            self._clock.note_busy_threads(-1)
        error, call.error = call.error, None
        try:
            if call.thread.was_interrupted:
                raise error_if_interrupted().with_traceback(error.__traceback__ if error else None)
            if error:
                raise error
        finally:
            del error
        return call.value

    def stop(self, attempt: Attempt) -> None:
        """A thread finds that out for itself, in `trio.from_thread.check_cancelled`."""

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        never_started = {job for job in self._pool.close() if isinstance(job, Attempt)}
        for wait in self._waits:
            wait.cancel()
        attempts, self._attempts = self._attempts.values(), {}
        if attempts:
            self._clock.note_busy_threads(-len(attempts))
            self._report(
                [
                    x.outcome(Ending.UNSTARTED if x in never_started else Ending.ABANDONED)
                    for x in attempts
                ]
            )

    async def _wait_out(self, call: _Call) -> None:
        with trio.CancelScope(shield=True) as wait:
            if self._closed:
                return
            self._waits.add(wait)
            try:
                self._nursery.start_soon(self._enforce_timeout, call, wait)
                await call.done.wait()
            finally:
                self._waits.remove(wait)

    @enable_ki_protection
    async def _enforce_timeout(self, call: _Call, wait: trio.CancelScope) -> None:
        """Runs until the call is done. It ends `wait` if the attempt may go on without that."""

        def leave_behind() -> None:
            call.is_left_behind = True
            wait.cancel()

        with trio.move_on_at(call.deadline + _SECONDS_PAST_TIMEOUT):
            await call.done.wait()
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_interrupting, call)
            if not await _is_done_within(call, _SECONDS_TO_UNWIND):
                stuck = self._stuck_threads
                await stuck.see_out(call.attempt, call.deadline, leave_behind, call.done.wait)

    @enable_ki_protection
    async def _keep_interrupting(self, call: _Call) -> None:
        while not call.done.is_set():
            interrupted = call.thread.interrupt(call.context.get(current_job_var))
            await _is_done_within(call, _REPEAT_SECONDS if interrupted else _RETRY_SECONDS)

    def _take_results(self, results: list[_Result]) -> None:
        outcomes, to_await, count = [], [], len(self._attempts)
        for result in results:
            if isinstance(result, _Call):
                result.done.set()
            elif self._attempts.pop(result.claim, None) is None:
                pass  # It was abandoned.
            elif isinstance(result, Attempt):
                to_await.append(result)
            else:
                outcomes.append(result)
        if count > len(self._attempts):
            self._clock.note_busy_threads(len(self._attempts) - count)
        if to_await:
            self._await_in_trio(to_await)
        if outcomes:
            self._report(outcomes, self._saw_ctrl_c)

    # In the pool's threads

    @contextlib.contextmanager
    def _open_thread(self) -> Iterator[Callable[[_Job], tuple[_Result, bool]]]:
        cancels = thread_control.pass_for_trio_thread(self._worker.token)

        def run(job: _Job) -> tuple[_Result, bool]:
            cancels.job = job
            try:
                if isinstance(job, Attempt):
                    return self._context.copy().run(self._run_attempt, job), True
                job.context.run(self._run_call, job)
                # It may have been cut off with locks held or thread-local state half changed.
                return job, not job.thread.was_interrupted
            finally:
                cancels.job = None

        try:
            yield run
        finally:
            django_connections.close_all()

    def _run_attempt(self, attempt: Attempt) -> Outcome | Attempt:
        if attempt.stopped:
            return attempt.outcome(Ending.UNSTARTED)
        current_job_var.set(JobContext(attempt))
        attempt.started_at = self._worker.now()
        try:
            value = django_connections.recycle_round(attempt.call_handler)
            if inspect.iscoroutine(value):
                attempt.coroutine = value
                return attempt
            return attempt.returned(value)
        except BaseException as error:
            if is_ctrl_c(error):  # It broke into a function that the handler had trio run.
                self._saw_ctrl_c = attempt.stopped = True
            return attempt.raised(error, cancelled=attempt.stopped)

    def _run_call(self, call: _Call) -> None:
        sniffio.current_async_library_cvar.set(None)
        try:
            if call.stopped:
                thread_control.raise_cancelled()
            call.value = django_connections.recycle_round(lambda: call.thread.run(call.function))
        except BaseException as error:
            call.error = error
