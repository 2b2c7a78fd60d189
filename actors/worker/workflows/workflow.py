"""What an attempt keeps of its runs. Middleware that takes steps or calls twice makes several."""

import threading
import weakref
from typing import cast

from actors.model import history
from actors.model.errors import ConfigError, Suspended
from actors.model.steps import Changes, RunEnd, StepKind
from actors.model.work import Ending, Outcome
from actors.tasks.steering import RetryAfter, Snooze
from actors.worker.attempts.failures import leaves
from actors.worker.attempts.state import AttemptState
from actors.worker.workflows.calling import Caller
from actors.worker.workflows.conclusion import Conclusion
from actors.worker.workflows.names import Names
from actors.worker.workflows.run import Run

_USE_A_SLEEP = (
    "another attempt would only meet the same stored failure; "
    "to wait and try again, use job.sleep and take the step again"
)


class Workflow:
    run: Run | None = None
    so_far = Conclusion()
    """Of the runs that have ended."""

    def __init__(self, attempt: AttemptState) -> None:
        self._owner = weakref.ref(attempt)  # A cycle would leave both to the garbage collector.
        self._lock = threading.Lock()

    @property
    def _attempt(self) -> AttemptState:
        return cast(AttemptState, self._owner())

    def current_run(self) -> Run:
        if self.run:
            return self.run
        with self._lock:
            self.raise_if_over()
            self.run = self.run or Run(self._attempt, self.so_far)
            return self.run

    def caller(self, run: Run, library: str | None) -> Caller:
        attempt = self._attempt
        return Caller(attempt, run, run.new_waiter(library), attempt.context.codec)

    def raise_if_over(self) -> None:
        if self.run:
            self.run.raise_if_refusing()
        if fault := self.so_far.fault:
            raise type(fault)(*fault.args)
        if self.so_far.overrules:
            raise Suspended
        if self._attempt.has_returned:
            raise ConfigError("this attempt has ended, so it can take no more steps")

    def end_run(self, error: BaseException | None) -> Conclusion:
        with self._lock:
            if run := self.run:
                ending = run.conclude(error)
                # Middleware that takes a step on its way out does not undo the handler's verdict.
                if error and not ending.blamed:
                    ending = ending._replace(blamed=self.so_far.blamed, fatal=self.so_far.fatal)
                self.run, self.so_far = None, ending
        return self.so_far

    def go_back_to(self, names: Names | None) -> None:
        """Let the entries since then be asked for again. A suspension or a fault still stands."""
        self.so_far = self.so_far._replace(names=names, blamed={}, fatal=())

    def unstored(self) -> Changes | None:
        """All that the handler has been given, for a job that is being completed."""
        return self.run.unstored() if self.run else self.so_far.changes

    def for_outcome(self) -> RunEnd | None:
        changes, waits, blamed = self.so_far.changes, self.so_far.waits, self.so_far.blamed
        if changes and changes.is_progress:
            changes = self._attempt.note_progress(changes)
        return RunEnd(changes, waits, blamed) if changes or waits or blamed else None

    def without_needless_retry(self, failed: Outcome, cause: BaseException) -> Outcome:
        """An error that has been acted on is stored, so another attempt would meet it again."""
        fatal = self.so_far.fatal
        if not (fatal and failed.ending in (Ending.FAILED, Ending.SNOOZED)):
            return failed
        failure = failed.failure or history.describe(cause, leaves(cause)[0])
        if any(isinstance(each, Snooze | RetryAfter) for each in leaves(cause)):
            failure = failure._replace(message=f"{failure.message}: {_USE_A_SLEEP}")
        unhealthy = failed.unhealthy and any(row.kind != StepKind.CALL for row in fatal)
        return failed._replace(
            ending=Ending.FAILED, failure=failure, delay=None, unhealthy=unhealthy
        )
