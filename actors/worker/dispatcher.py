"""The dispatcher starts and stops attempts, each where its task runs. It never uses the store.

An attempt is one run of a claimed job's handler. It goes to the runner for its place: trio, a
thread, asyncio or a child process. Every runner calls `_report` with the outcomes, which go on to
the finalizer.
"""

import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager

import trio
from trio.lowlevel import enable_ki_protection

from actors.client import sentry
from actors.model.errors import ConfigError
from actors.model.work import Claim, Outcome
from actors.tasks.places import Place
from actors.tasks.task import AnyTask
from actors.worker import messages
from actors.worker.attempts.state import WorkerContext
from actors.worker.handlers import django_connections, trio_threads
from actors.worker.handlers.attempt import Attempt, Runner
from actors.worker.handlers.batch import BatchAttempt
from actors.worker.handlers.context import Middleware
from actors.worker.handlers.in_thread import ThreadRunner
from actors.worker.handlers.in_trio import TrioRunner
from actors.worker.handlers.sentry_scopes import in_own_scopes
from actors.worker.handlers.stuck import StuckThreads
from actors.worker.handlers.timeouts import Timeouts
from actors.worker.settings import Settings

# How long an interrupted worker waits for handlers that cannot be cancelled.
_SECONDS_BEFORE_ABANDONING = 1.0


class Dispatcher:
    def __init__(
        self,
        tasks: Mapping[str, AnyTask],
        middleware: Sequence[Middleware],
        context: WorkerContext,
        stuck_threads: StuckThreads,
        on_ctrl_c: Callable[[], None],
    ) -> None:
        self._tasks = tasks
        self._middleware = [in_own_scopes, *middleware] if sentry.active_sdk() else middleware
        self._context = context
        self._stuck_threads = stuck_threads
        self._on_ctrl_c = on_ctrl_c
        self._attempts: dict[Claim, Attempt] = {}
        self._runners: dict[Place, Runner] = {}  # Those other than trio's.
        self._timeouts = Timeouts(self._attempts.values(), self._time_out)
        self._interrupted = False
        self.batch = 0
        """How many jobs the last command started."""

    def needs_its_row(self, claim: Claim) -> bool:
        attempt = self._attempts.get(claim)
        return bool(attempt and not (attempt.stopped or attempt.uses_complete_on))

    @asynccontextmanager
    async def open_children(self, settings: Settings) -> AsyncIterator[None]:
        """Start child processes before `run`, so that a task they cannot import fails early."""
        if not (tasks := {task for task in self._tasks.values() if "process" in task.places}):
            yield
            return
        if sys.platform == "win32":
            raise ConfigError('runs_in="process" needs Linux, macOS or another Unix')
        from actors.worker.processes.pool import open_pool
        from actors.worker.processes.runner import ProcessRunner

        async with open_pool(tasks, settings, self._context.store.clock) as pool:
            self._runners["process"] = ProcessRunner(
                pool, self._context, lambda attempts: self._in_trio.start(attempts)
            )
            yield

    @enable_ki_protection
    async def run(
        self,
        *,
        commands: trio.MemoryReceiveChannel[messages.Command],
        outcomes: trio.MemorySendChannel[list[Outcome]],
    ) -> None:
        """Runs until `commands` closes, which the scheduler does once no attempt is left."""
        self._outcomes = outcomes
        with commands, outcomes:
            async with self._open_asyncio_loop(), trio.open_nursery() as self._nursery:
                self._in_trio = TrioRunner(
                    self._nursery, self._middleware, self._context, self._report
                )
                threads = ThreadRunner(
                    self._nursery,
                    self._context,
                    self._stuck_threads,
                    self._report,
                    self._in_trio.start,
                )
                self._runners["thread"] = threads
                self._context.call_step_in_thread = threads.call_step
                self._nursery.start_soon(self._timeouts.run)
                try:
                    async for command in commands:
                        self._obey(command)
                        del command  # It would keep payloads alive while the worker is idle.
                finally:
                    # Should another actor have died, no thread may keep that quiet.
                    self._close_runners()
                self._nursery.cancel_scope.cancel()

    @asynccontextmanager
    async def _open_asyncio_loop(self) -> AsyncIterator[None]:
        if not any("asyncio" in task.places for task in self._tasks.values()):
            yield
            return
        from actors.worker.handlers.in_asyncio import open_asyncio_runner

        async with open_asyncio_runner(self._context, self._report) as self._runners["asyncio"]:
            yield

    def _close_runners(self) -> None:
        for runner in self._runners.values():
            runner.close()

    def _obey(self, command: messages.Command) -> None:
        match command:
            case messages.Start(claims, stopped):
                self._start(claims, stopped)
            case messages.Stop(claims):
                for claim in claims:
                    if attempt := self._attempts.get(claim):
                        self._in_trio.stop(attempt)
            case messages.Interrupt():
                self._interrupt()

    def _start(self, claims: Sequence[Claim], stopped: bool) -> None:
        self.batch = len(claims)
        django_connections.check_those_of_other_threads()
        in_trio: list[Attempt] = []
        elsewhere: dict[Runner, list[Attempt]] = {}
        for claim in claims:
            task = self._tasks[claim.origin.task]
            runner = self._runners.get(task.places[claim.phase])
            kind = BatchAttempt if task.batching else Attempt
            attempt = self._attempts[claim] = kind(claim, task, runner, self._context)
            if stopped or self._interrupted:
                attempt.stopped = True
            # Middleware takes a trio task, which then waits for the runner.
            if runner is None or self._middleware or attempt.stopped:
                in_trio.append(attempt)
            else:
                elsewhere.setdefault(runner, []).append(attempt)
        for other, attempts in elsewhere.items():
            other.start(attempts)
        if in_trio:
            self._in_trio.start(in_trio)
        if timeouts := [claim.timeout for claim in claims if claim.timeout]:
            self._timeouts.look_within(min(timeouts))

    def _time_out(self, attempt: Attempt) -> None:
        """Where a trio task runs the attempt, its cancel scope has seen to the timeout itself."""
        if not attempt.runner:
            self._nursery.start_soon(trio_threads.watch, attempt, self._stuck_threads, self._report)
        elif not attempt.scope:
            attempt.runner.time_out(attempt)

    def _interrupt(self) -> None:
        if not self._interrupted:
            self._interrupted = True
            for attempt in self._attempts.values():
                self._in_trio.stop(attempt)
            self._nursery.start_soon(self._abandon_threads)

    @enable_ki_protection
    async def _abandon_threads(self) -> None:
        await trio.sleep(_SECONDS_BEFORE_ABANDONING)
        self._close_runners()

    def _report(self, outcomes: list[Outcome], ctrl_c: bool = False) -> None:
        # A handler that was left behind may end after all.
        outcomes = [each for each in outcomes if self._attempts.pop(each.claim, None)]
        if ctrl_c:
            self._interrupt()
            self._on_ctrl_c()
        try:
            self._outcomes.send_nowait(outcomes)
        except trio.WouldBlock:
            self._nursery.start_soon(self._outcomes.send, outcomes)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            pass  # An actor has died, and the worker is on its way down with that error.
