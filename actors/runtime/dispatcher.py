"""The dispatcher runs handlers, each in a cancel scope. It never touches the store."""

import contextvars
import math
from collections import deque
from collections.abc import Callable, Iterable

import trio
from trio.lowlevel import Abort, enable_ki_protection

from actors.rules.work import Claim, Ending, Outcome
from actors.runtime.attempt import Attempts
from actors.runtime.threads import Abandoned

_THREAD_GRACE = 1.0


class Dispatcher:
    """Runners are long-lived tasks that keep their scope until it is cancelled.

    A new task and scope for each job would cost more than all the rest of a short job.
    """

    def __init__(
        self, attempts: Attempts, concurrency: int, on_keyboard_interrupt: Callable[[], None]
    ) -> None:
        self._attempts = attempts
        self._concurrency = concurrency
        self._on_keyboard_interrupt = on_keyboard_interrupt
        self._context = contextvars.copy_context()
        self._ready: deque[Claim] = deque()
        self._idle: list[trio.lowlevel.Task] = []
        self._runners = 0
        self._taken = trio.Event()
        self._scopes: dict[tuple[int, int], trio.CancelScope] = {}  # By job and token.
        self._stopped: set[tuple[int, int]] = set()
        self._closed = self._interrupted = False
        self.batch = 0

    def stop(self, attempts: Iterable[tuple[int, int]]) -> None:
        """Cancel these attempts, by job and token, whether they have started or not."""
        for attempt in attempts:
            self._stopped.add(attempt)
            if scope := self._scopes.get(attempt):
                scope.cancel()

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
        with claimed, outcomes:
            async with trio.open_nursery() as nursery:
                async for batch in claimed:
                    self.batch = len(batch)
                    self._ready += batch
                    for _ in batch:
                        if self._idle:
                            trio.lowlevel.reschedule(self._idle.pop())
                        elif self._runners < self._concurrency:
                            self._runners += 1
                            nursery.start_soon(self._runner, outcomes)
                    while len(self._ready) > self._concurrency:
                        self._taken = trio.Event()
                        await self._taken.wait()
                self._closed = True
                while self._idle:
                    trio.lowlevel.reschedule(self._idle.pop())

    @enable_ki_protection
    async def _runner(self, outcomes: trio.MemorySendChannel[Outcome]) -> None:
        task = trio.lowlevel.current_task()

        def leave_idle(_: object) -> Abort:
            self._idle.remove(task)
            return Abort.SUCCEEDED

        while self._ready or not self._closed:
            with trio.CancelScope() as scope:
                while not scope.cancel_called and (self._ready or not self._closed):
                    # trio switches to the new context when this task next runs.
                    task.context = self._context.copy()
                    if self._ready:
                        await trio.lowlevel.checkpoint()
                    else:
                        self._idle.append(task)
                        await trio.lowlevel.wait_task_rescheduled(leave_idle)
                    # Whichever runner wakes first takes the first job, so they start in order.
                    if self._ready and (outcome := await self._attempt(self._next(), scope)):
                        try:
                            outcomes.send_nowait(outcome)
                        except trio.WouldBlock:
                            with trio.CancelScope(shield=True):
                                await outcomes.send(outcome)

    def _next(self) -> Claim:
        if len(self._ready) > self._concurrency:
            self._taken.set()
        return self._ready.popleft()

    async def _attempt(self, claim: Claim, scope: trio.CancelScope) -> Outcome | None:
        name = claim.id, claim.origin.token
        if self._interrupted or (self._stopped and name in self._stopped):
            self._stopped.discard(name)
            return Outcome(claim, Ending.RELEASED)
        job = self._attempts.begin(claim)
        self._scopes[name] = scope
        started = trio.current_time()
        if claim.timeout:
            scope.deadline = started + claim.timeout
        try:
            outcome = await self._attempts.run(job)
        except Abandoned:
            return None
        except BaseException as error:
            outcome = self._after_error(claim, error, scope, trio.current_time() - started)
        finally:
            del self._scopes[name]
            if self._stopped:
                self._stopped.discard(name)
            if claim.timeout:
                scope.deadline = math.inf
        outcome.duration = trio.current_time() - started
        outcome.progress = job._progress
        return outcome

    def _after_error(
        self, claim: Claim, error: BaseException, scope: trio.CancelScope, duration: float
    ) -> Outcome:
        group = error if isinstance(error, BaseExceptionGroup) else BaseExceptionGroup("", [error])
        if group.subgroup(KeyboardInterrupt):
            self._on_keyboard_interrupt()
            return Outcome(claim, Ending.RELEASED)
        if scope.cancel_called:
            if self._interrupted or (claim.id, claim.origin.token) in self._stopped:
                # What a handler raises as it is torn down is not a failure of the job.
                return Outcome(claim, Ending.RELEASED)
            _, rest = group.split(trio.Cancelled)
            if rest is None:
                timeout = TimeoutError(f"the attempt timed out after {claim.timeout:g} s")
                error = timeout.with_traceback(error.__traceback__)
            elif error is group:
                error = rest
        return self._attempts.failed(claim, error, duration)
