"""The dispatcher runs handlers, each in a cancel scope. It never touches the store."""

import contextvars
import math
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.work import Claim, Ending, Outcome
from actors.worker.handlers.attempt import Attempts, left_scope_open
from actors.worker.handlers.context import JobContext, current

T = TypeVar("T")

_THREAD_GRACE = 1.0
# trio has no public way to tell that a handler has left a scope open.
_SCOPE = "_cancel_status"
# How long handlers that never wait may keep the loop from heartbeats and the like.
SLICE_SECONDS = 0.01
# Shorter, where each statement of a transaction needs the loop: the server then works meanwhile.
SERVER_SLICE_SECONDS = 0.0001


class Dispatcher:
    """Runs at most `concurrency` jobs, on long-lived runner tasks.

    A new task and scope for each job would cost more than all the rest of a short job. So a runner
    takes job after job in one scope, and wakes others as soon as a handler has to wait.
    """

    def __init__(
        self,
        attempts: Attempts,
        concurrency: int,
        on_keyboard_interrupt: Callable[[], None],
        slice_seconds: float = SLICE_SECONDS,
    ) -> None:
        self._attempts = attempts
        self._concurrency = concurrency
        self._slice_seconds = slice_seconds
        self._on_keyboard_interrupt = on_keyboard_interrupt
        self._context = contextvars.copy_context()
        self._ready: deque[Claim] = deque()
        self._surroundings = attempts.surroundings
        self._now = trio.lowlevel.current_clock().current_time
        self._idle = trio.lowlevel.ParkingLot()
        self._runners = self._waking = 0
        self._last_end = -math.inf
        self._taken = trio.Event()
        self._scopes: dict[Claim, trio.CancelScope] = {}
        self._closed = self._interrupted = False
        self.batch = 0

    def stop(self, claims: Iterable[Claim]) -> None:
        """Cancel the attempts at these jobs, whether they have started or not."""
        for claim in claims:
            claim.stopped = True
            if scope := self._scopes.get(claim):
                scope.cancel()
                self._attempts.hurry(claim)

    def interrupt(self) -> None:
        """Cancel every attempt, and start no more."""
        self._interrupted = True
        self._attempts.threads.abandon_after(_THREAD_GRACE)
        self.stop(self._scopes)

    @enable_ki_protection
    async def run(
        self,
        claimed: trio.MemoryReceiveChannel[list[Claim]],
        outcomes: trio.MemorySendChannel[Outcome],
    ) -> None:
        self._outcomes = outcomes
        with claimed, outcomes:
            async with trio.open_nursery() as self._nursery:
                try:
                    await self._hand_out(claimed)
                except BaseException:  # Another actor has died. No thread may keep that quiet.
                    self.interrupt()
                    raise

    async def _hand_out(self, claimed: trio.MemoryReceiveChannel[list[Claim]]) -> None:
        async for batch in claimed:
            self.batch = len(batch)
            self._ready += batch
            self._wake_runners(1)
            while len(self._ready) > self._concurrency:
                self._taken = trio.Event()
                await self._taken.wait()
        self._closed = True
        self._idle.unpark_all()

    def _wake_runners(self, wanted: int) -> None:
        """See to it that this many runners are on their way to the ready jobs."""
        if (wanted := wanted - self._waking) > 0:
            woken = len(self._idle.unpark(count=wanted))
            started = min(wanted - woken, self._concurrency - self._runners)
            for _ in range(started):
                self._nursery.start_soon(self._runner)
            self._runners += started
            self._waking += woken + started

    @enable_ki_protection
    async def _runner(self) -> None:
        self._waking -= 1
        while self._ready or not self._closed:
            try:
                with trio.CancelScope() as scope:
                    await self._run_slice(scope)
            except RuntimeError as error:
                if not left_scope_open(error):
                    raise
            if self._ready:
                await trio.lowlevel.checkpoint()
            elif not self._closed:
                # The last job's context would keep its payload alive.
                trio.lowlevel.current_task().context = self._context.copy()
                await self._idle.park()
                self._waking -= 1

    async def _run_slice(self, scope: trio.CancelScope) -> None:
        """Run ready jobs until there are none, or it is time to yield, or the scope is spent."""
        task, ready = trio.lowlevel.current_task(), self._ready
        innermost, yield_at = getattr(task, _SCOPE, None), self._now() + self._slice_seconds
        while ready and self._last_end < yield_at and getattr(task, _SCOPE, None) is innermost:
            if len(ready) > self._concurrency:
                self._taken.set()
            attempt = self._attempt(ready.popleft(), scope)
            # trio enters the new context from the task's next step. This step is ours.
            context = task.context = self._context.copy()
            try:
                trap = context.run(attempt.send, None)
            except StopIteration as stop:
                outcome = stop.value
            else:
                self._wake_runners(len(ready))
                outcome = await _resume(attempt, trap)
            try:
                if outcome:
                    self._outcomes.send_nowait(outcome)
            except trio.WouldBlock:
                with trio.CancelScope(shield=True):
                    await self._outcomes.send(outcome)
            if scope.cancel_called:
                return

    async def _attempt(self, claim: Claim, scope: trio.CancelScope) -> Outcome | None:
        if self._interrupted or claim.stopped:
            return Outcome(claim, Ending.RELEASED)
        job = JobContext(claim, self._surroundings)
        current.set(job)
        self._scopes[claim] = scope
        started = self._now()
        if claim.timeout:
            scope.deadline = started + claim.timeout
        try:
            outcome = await self._attempts.run(job)
        except BaseException as error:
            try:
                outcome = self._after_error(claim, error, scope, self._now() - started)
            except Exception as trouble:  # The error is the handler's, and may break any rule.
                outcome = self._attempts.failed(claim, trouble, self._now() - started)
        finally:
            del self._scopes[claim]
            if claim.timeout:
                scope.deadline = math.inf
        if claim.abandoned:
            return None
        self._last_end = self._now()
        outcome.duration = self._last_end - started
        outcome.progress = job._progress
        return outcome

    def _after_error(
        self, claim: Claim, error: BaseException, scope: trio.CancelScope, duration: float
    ) -> Outcome:
        if isinstance(error, Exception) and not scope.cancel_called:
            return self._attempts.failed(claim, error, duration)
        group = error if isinstance(error, BaseExceptionGroup) else BaseExceptionGroup("", [error])
        if group.subgroup(KeyboardInterrupt):
            self._on_keyboard_interrupt()
            return Outcome(claim, Ending.RELEASED)
        if scope.cancel_called:
            if claim.stopped:
                # What a handler raises as it is torn down is not a failure of the job.
                return Outcome(claim, Ending.RELEASED)
            _, rest = group.split(trio.Cancelled)
            if rest is None:
                timeout = TimeoutError(f"the attempt timed out after {claim.timeout:g} s")
                error = timeout.with_traceback(error.__traceback__)
            elif error is group:
                error = rest
        return self._attempts.failed(claim, error, duration)


@types.coroutine
def _resume(coroutine: Coroutine[Any, Any, T], trap: Any) -> Generator[Any, Any, T]:
    """Await a coroutine that has been started by hand, and has yielded `trap` to trio."""
    try:
        while True:
            try:
                reply = yield trap
            except BaseException as error:
                trap = coroutine.throw(error)
            else:
                trap = coroutine.send(reply)
    except StopIteration as stop:
        result: T = stop.value
        return result
