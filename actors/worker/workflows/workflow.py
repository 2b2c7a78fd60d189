"""What an attempt keeps of its runs. Middleware that takes steps or calls twice makes several."""

import threading
import weakref
from typing import TYPE_CHECKING, cast

from actors.model.errors import ConfigError
from actors.model.resets import Resets
from actors.model.steps import Changes, RunEnd
from actors.worker.workflows.conclusion import Conclusion
from actors.worker.workflows.names import Names
from actors.worker.workflows.run import Run
from actors.worker.workflows.tickets import Suspended

if TYPE_CHECKING:
    from actors.worker.handlers.attempt import Attempt


class Workflow:
    run: Run | None = None
    so_far = Conclusion()
    """Of the runs that have ended."""
    has_caught_up = False
    """Whether the handler has come as far as earlier attempts did."""
    began_afresh = False
    """Whether it is known that no earlier attempt left an entry."""
    has_progressed = False

    def __init__(self, attempt: "Attempt") -> None:
        self._owner = weakref.ref(attempt)  # A cycle would leave both to the garbage collector.
        self._claim = attempt.claim
        self._lock = threading.Lock()

    @property
    def _attempt(self) -> "Attempt":
        return cast("Attempt", self._owner())

    def current_run(self) -> Run:
        if self.run:
            return self.run
        with self._lock:
            self.raise_if_over()
            self.run = self.run or Run(self._attempt, self.so_far)
            return self.run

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
                blamed = ending.blamed or (self.so_far.blamed if error else {})
                self.run, self.so_far = None, ending._replace(blamed=blamed)
        return self.so_far

    def go_back_to(self, names: Names | None) -> None:
        """Let the entries since then be asked for again. A suspension or a fault still stands."""
        self.so_far = self.so_far._replace(names=names, blamed={})

    def unstored(self) -> Changes | None:
        """All that the handler has been given, for a job that is being completed."""
        return self.run.unstored() if self.run else self.so_far.changes

    def for_outcome(self) -> RunEnd | None:
        changes, waits = self.so_far.changes, self.so_far.waits
        if changes and changes.is_progress:
            changes = self.note_progress(changes)
        return RunEnd(changes, waits) if changes or waits else None

    def note_progress(self, changes: Changes) -> Changes:
        """Progress forgives the failures before it."""
        self.has_progressed, claim = True, self._claim
        if not claim.failures:
            return changes
        resets = Resets.read(claim.resets)._replace(
            forgiven=claim.failures, forgiven_in=claim.phase
        )
        return (
            changes if resets.write() == claim.resets else changes._replace(resets=resets.write())
        )

    def note_caught_up(self, *, began_afresh: bool = False) -> None:
        if not self.has_caught_up:
            self.has_caught_up, self.began_afresh = True, began_afresh
            if self._attempt.context.is_in_child:  # The worker has the job's log.
                self._attempt.open_outbox().note_caught_up(began_afresh)
