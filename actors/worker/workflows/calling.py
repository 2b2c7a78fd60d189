"""A caller's side of an entry: asking for it, waiting for its turn, and reading its outcome."""

import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Token
from typing import Any, NoReturn

from actors.client.results import result_of
from actors.model.errors import ConfigError, JobCancelled, JobFailed, PayloadError
from actors.model.policy import Retry
from actors.model.steps import StepKind, StepState, signals_of
from actors.model.work import Ending, Outcome
from actors.store.jobs.find import End
from actors.tasks.codec import Codec
from actors.tasks.steering import Snooze
from actors.tasks.task import Call
from actors.worker.attempts import failures
from actors.worker.attempts.state import AttemptState
from actors.worker.workflows import stored_errors
from actors.worker.workflows.run import Run
from actors.worker.workflows.tickets import Stage, Ticket
from actors.worker.workflows.tries import Try, ending_lock, running_try
from actors.worker.workflows.waiters import Waiter


class Caller:
    """One branch of a handler, for the length of one entry."""

    ticket: Ticket

    def __init__(self, attempt: AttemptState, run: Run, waiter: Waiter, codec: Codec) -> None:
        self._attempt = attempt
        self._run = run
        self._waiter = waiter
        self._codec = codec

    async def ask(self, kind: StepKind, name: str, within: Try | None = None, **more: Any) -> None:
        """Returns once the entry has its outcome, or its step is to run."""
        try:
            await self._waiter.raise_if_cancelled()
        except self._waiter.cancel_type as cancel:
            self.ticket = self._run.ask(kind, name, self._waiter, within, is_cancelled=True, **more)
            await self._hear_of_cancel(cancel)
        else:
            self.ticket = self._run.ask(kind, name, self._waiter, within, **more)
            if self._attempt.outbox:
                self._attempt.outbox.note_entry_begun()
            if self.ticket.stage is not Stage.RUNNING:
                await self._wait_for_turn()

    async def step(self, call: Callable[[], Awaitable[Any]], kind: Any, retry: Retry | None) -> Any:
        ticket, run = self.ticket, self._run
        value, error = None, None
        has_run = ticket.stage is Stage.RUNNING
        while ticket.stage is Stage.RUNNING:
            this_try, error = Try(self._attempt, ticket.row.name), None
            token = running_try.set(this_try)
            try:
                value = await call()
            except BaseException as raised:
                self._end_try(this_try, token, has_failed=True)
                if self._waiter.is_cancel(raised):
                    run.cancel(ticket, this_try)
                    await self._hear_of_cancel(raised)
                if not isinstance(error := raised, Exception):
                    run.abandon_step(ticket)
                    raise
                self._fail(this_try, error, retry)
            else:
                self._end_try(this_try, token, has_failed=False)
                value = self._finish(value, kind)
            await self._wait_for_turn()
        if ticket.row.state == StepState.FAILED:
            self._raise(error)
        return value if has_run else self._decode(kind, "its stored result")

    async def receive(self, kind: Any) -> tuple[str, Any]:
        """A signal that does not fit ends the job.

        If it still does not after a replay, the fault was the signal's and not the code's, and the
        receive waits for the next.
        """
        ticket, run = self.ticket, self._run
        while (row := ticket.row).signal is not None:
            try:
                value = self._codec.read_result(row.value or "", kind, "its value")
            except PayloadError as error:
                if row.state != StepState.REFUSED:
                    run.amend(ticket, StepState.REFUSED)
                    raise run.fault(error, row) from None
                run.receive_again(ticket)
                await self._wait_for_turn()
            else:
                if row.state == StepState.REFUSED:
                    run.amend(ticket, StepState.DONE)
                return row.signal, value
        self._raise(failures.no_signal(signals_of(row.name)))

    def results(self, calls: Sequence[Call[Any]], *, return_exceptions: bool) -> list[Any]:
        row = self.ticket.row
        if row.value is None:
            self._raise(None if row.error else TimeoutError(f"{row.label} did not end in time"))
        if (stored := len(json.loads(row.child_ids or ""))) != len(calls):
            misfit = ConfigError(f"it was stored with {stored} calls, and now has {len(calls)}")
            raise self._run.fault(misfit, row)
        results: list[Any] = []
        ends = list(map(End._make, json.loads(row.value)))
        for end, call in zip(ends, calls, strict=False):
            try:
                results.append(result_of(end, self._codec, call.task.result_type))
            except (JobFailed, JobCancelled) as error:
                self._run.note_raised(self.ticket, error)
                # Version 2 of the tables kept only the first failure.
                if not return_exceptions or len(ends) < len(calls):
                    raise
                results.append(error)
            except PayloadError as error:
                raise self._run.fault(error, row) from None
        return results

    async def _wait_for_turn(self) -> None:
        ticket = self.ticket
        try:
            while ticket.is_parked:
                await self._waiter.wait()
        except self._waiter.cancel_type as cancel:
            self._run.cancel(ticket)
            await self._hear_of_cancel(cancel)
        if ticket.refusal:
            raise ticket.refusal

    async def _hear_of_cancel(self, cancel: BaseException) -> None:
        """A cancel has its place in the order too. It may have come too late."""
        ticket = self.ticket
        while ticket.is_parked:
            await self._waiter.wait_despite_cancel()
        if ticket.refusal or ticket.row.state == StepState.CANCELLED:
            raise cancel
        self._waiter.keep_cancel(cancel)

    def _end_try(self, this_try: Try, token: Token[Try | None], *, has_failed: bool) -> None:
        running_try.reset(token)
        with ending_lock:
            this_try.is_over = True
        if has_failed and self._attempt.outbox:
            self._attempt.outbox.note_step_failed(this_try.name)

    def _finish(self, value: Any, kind: Any) -> Any:
        """Returns the value as later runs will get it."""
        try:
            text, copy = self._codec.write(value, kind, "its result")
        except BaseException as error:
            self._run.abandon_step(self.ticket)
            if isinstance(error, PayloadError):
                raise self._run.fault(error, self.ticket.row) from None
            raise
        self._run.finish_step(self.ticket, text)
        return copy

    def _fail(self, this_try: Try, error: Exception, retry: Retry | None) -> None:
        tries, delay, pause = 0, None, None
        if retry and self.ticket.has_turn and failures.without(error, Snooze):
            tries = self.ticket.row.failed_tries + 1
            # It is judged as an attempt would be, with the step's own count of failures.
            attempt = self._attempt
            claim = attempt.claim._replace(failures=tries - 1, resets=None)
            duration = attempt.context.now() - attempt.started_at
            failed = failures.judge(Outcome(claim, Ending.FAILED, duration=duration), error, retry)
            delay, pause = failed.delay, failed.pause
        text = stored_errors.write(error)
        self._run.fail_step(self.ticket, this_try, text, tries, delay, pause)

    def _decode(self, kind: Any, what: str) -> Any:
        try:
            return self._codec.read_result(self.ticket.row.value or "", kind, what)
        except PayloadError as error:
            raise self._run.fault(error, self.ticket.row) from None

    def _raise(self, error: BaseException | None) -> NoReturn:
        """The error of this run, or else the stored one."""
        row = self.ticket.row
        if error is None:
            error = stored_errors.read(row.error or "", functools.partial(self._run.fault, row=row))
        self._run.note_raised(self.ticket, error)
        raise error
