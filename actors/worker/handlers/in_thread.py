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
from actors.worker.handlers.thread_control import Interruptible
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
        self.is_ending = False
        self.thread = Interruptible()
        self.done = trio.Event()
        self.is_left_behind = False
        self.value: Any = None
        self.error: BaseException | None = None


_Job = Attempt | _Call
# An outcome, a call that is done, or an attempt that has a coroutine left to await.
_Result = Outcome | _Call | Attempt


async def _is_set_within(event: trio.Event, seconds: float) -> bool:
    with trio.move_on_after(seconds):
        await event.wait()
    return event.is_set()


@enable_ki_protection
async def _keep_interrupting(thread: Interruptible, done: trio.Event) -> None:
    while not done.is_set():
        await _is_set_within(done, _REPEAT_SECONDS if thread.interrupt() else _RETRY_SECONDS)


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
        self._overdue: dict[Claim, trio.Event] = {}  # Each is set when its thread returns.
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
            call.is_ending = True
            await self._wait_out(call)
            if not call.done.is_set():
                if call.is_left_behind:
                    raise error_if_interrupted().with_traceback(call.thread.traceback) from None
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

    def time_out(self, attempt: Attempt) -> None:
        if not (attempt.claim in self._attempts and (thread := attempt.thread)):
            return

        def leave_behind() -> None:
            if attempt.claim in self._attempts and not attempt.has_returned:
                del self._attempts[attempt.claim]
                self._clock.note_busy_threads(-1)
                error = attempt.timeout_error().with_traceback(thread.traceback)
                self._report([attempt.raised(error, cancelled=True)])

        done = self._overdue[attempt.claim] = trio.Event()
        enforce = self._enforce_timeout
        self._nursery.start_soon(enforce, attempt, attempt.deadline, thread, done, leave_behind)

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
        def leave_behind() -> None:
            call.is_left_behind = True
            wait.cancel()

        with trio.CancelScope(shield=True) as wait:
            if self._closed:
                return
            self._waits.add(wait)
            try:
                about = call.attempt, call.deadline, call.thread, call.done
                self._nursery.start_soon(self._enforce_timeout, *about, leave_behind)
                await call.done.wait()
            finally:
                self._waits.remove(wait)

    @enable_ki_protection
    async def _enforce_timeout(
        self,
        attempt: Attempt,
        deadline: float,
        thread: Interruptible,
        done: trio.Event,
        leave_behind: Callable[[], None],
    ) -> None:
        """Runs until `done`. It calls `leave_behind` if the attempt may go on without that."""
        with trio.move_on_at(deadline + _SECONDS_PAST_TIMEOUT):
            await done.wait()
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_keep_interrupting, thread, done)
            if not await _is_set_within(done, _SECONDS_TO_UNWIND):
                await self._stuck_threads.see_out(attempt, deadline, leave_behind, done.wait)

    def _take_results(self, results: list[_Result]) -> None:
        outcomes, to_await, count = [], [], len(self._attempts)
        for result in results:
            if isinstance(result, _Call):
                result.done.set()
                continue
            if self._overdue and result.claim in self._overdue:
                self._overdue.pop(result.claim).set()
            if self._attempts.pop(result.claim, None) is None:
                pass  # It was abandoned, or left behind.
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
                result: _Result = job
                if isinstance(job, Attempt):
                    result = self._context.copy().run(self._run_attempt, job)
                else:
                    job.context.run(self._run_call, job)
                # It may have been cut off with locks held or thread-local state half changed.
                return result, not (job.thread and job.thread.was_interrupted)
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
        call = attempt.call_handler
        if attempt.claim.timeout:
            attempt.thread = Interruptible()
            call = functools.partial(attempt.thread.run, call)
        attempt.started_at = self._worker.now()
        try:
            value = django_connections.recycle_round(call)
            if attempt.thread and attempt.thread.was_interrupted:
                raise thread_control.TimedOut  # The handler has swallowed it.
            if inspect.iscoroutine(value):
                attempt.coroutine = value
                return attempt
            return attempt.returned(value)
        except BaseException as error:
            if attempt.thread and attempt.thread.was_interrupted:
                return self._timed_out(attempt, error)
            if is_ctrl_c(error):  # It broke into a function that the handler had trio run.
                self._saw_ctrl_c = attempt.stopped = True
            return attempt.raised(error, cancelled=attempt.is_ending)

    def _timed_out(self, attempt: Attempt, error: BaseException) -> Outcome | Attempt:
        if attempt.claim not in self._attempts:  # It has its outcome already.
            return attempt
        timeout = attempt.timeout_error().with_traceback(error.__traceback__)
        return attempt.raised(timeout, cancelled=True)

    def _run_call(self, call: _Call) -> None:
        sniffio.current_async_library_cvar.set(None)
        try:
            if call.is_ending:
                thread_control.raise_cancelled()
            call.value = django_connections.recycle_round(lambda: call.thread.run(call.function))
        except BaseException as error:
            call.error = error
