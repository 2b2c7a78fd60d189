"""All that an attempt reports as it runs waits in its outbox, until the store is known to have it.

It gets there by `maintenance/reports.py`, and what is left goes with the attempt's outcome. Adding
to an outbox never waits, and works in any thread. So one that floods drops its oldest.
"""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

import trio

from actors.model.limit import Costs
from actors.model.logs import MOST_LINES, NewLine, NewLines
from actors.model.records import Progress
from actors.model.states import Phase
from actors.model.steps import Changes, StepKind
from actors.model.streams import MOST_BYTES, OUTSIDE, Change, StreamChange, StreamChanges
from actors.model.work import Claim, Report
from actors.store.sql.operation import count_fitting
from actors.store.wakeups import Wakeup


class Owner(Protocol):
    """The attempt, as its outbox sees it."""

    claim: Claim
    has_caught_up: bool
    began_afresh: bool
    uses_complete_on: bool

    def note_caught_up(self, began_afresh: bool) -> None: ...


class Outboxes:
    """Those of one worker that hold something new."""

    def __init__(self, token: trio.lowlevel.TrioToken, date: Callable[[], float]) -> None:
        self.date = date
        self.urgent: set[Outbox] = set()
        """With stream items or costs, for which a reader or another job may be waiting."""
        self.routine: set[Outbox] = set()
        self.news = Wakeup()
        self._token = token

    def note(self, outbox: "Outbox", among: "set[Outbox]") -> None:
        if outbox not in among:
            among.add(outbox)
            self._token.run_sync_soon(self.news.notify, idempotent=True)


class Outbox:
    def __init__(self, attempt: Owner, outboxes: Outboxes) -> None:
        self._attempt = attempt
        self._outboxes = outboxes
        self._lock = threading.RLock()  # A `__del__` may log in the middle of any method.
        self._is_closed = False
        self._progress: Progress | None = None
        self._costs: Costs | None = None
        self._lines: deque[NewLine] = deque(maxlen=MOST_LINES)
        self._lines_added = self._lines_stored = 0
        self._changes: deque[StreamChange] = deque()
        self._changes_gone = self._bytes_of_changes = self._turn = 0
        self._settled_turn: int | None = None

    # Adding

    def set_progress(self, progress: Progress) -> None:
        with self._lock:
            self._progress = progress
            self._note(self._outboxes.routine)

    def set_cost(self, limit: str, cost: int) -> None:
        with self._lock:
            self._costs = {**(self._costs or {}), limit: cost}
            self._note(self._outboxes.urgent)

    def add_line(self, level: str, text: str) -> None:
        # Before its first step, nothing here tells a resumed workflow from any other job.
        may_repeat = self._attempt.claim.phase == Phase.RUN and not self._attempt.has_caught_up
        with self._lock:
            self._lines_added += 1
            at = self._outboxes.date()
            self._lines.append(NewLine(self._lines_added, at, level, text, may_repeat))
            self._note(self._outboxes.routine)

    def emit(self, step: str, value: str, is_workflow: bool) -> None:
        with self._lock:
            if is_workflow and not self._has_stream:
                self._change(StreamChange(Change.ENTRY_BEGUN))
            self._turn += step == OUTSIDE
            self._change(StreamChange(Change.EMIT, step, value, 0 if step else self._turn))

    def note_entry_begun(self) -> None:
        with self._lock:
            if self._has_stream and self._settled_turn != self._turn:
                self._settled_turn = self._turn
                self._change(StreamChange(Change.ENTRY_BEGUN, turn=self._turn))

    def note_step_failed(self, step: str) -> None:
        with self._lock:
            if self._has_stream:
                self._change(StreamChange(Change.STEP_FAILED, step))

    def note_caught_up(self, began_afresh: bool) -> None:
        """Of a workflow in a child process, whose later lines are no repeats."""
        self._attempt.note_caught_up(began_afresh)

    def note_begun_again(self) -> None:
        with self._lock:
            if self._has_stream:
                self._turn, self._settled_turn = 0, None
                self._change(StreamChange(Change.BEGUN_AGAIN))

    @property
    def _has_stream(self) -> bool:
        return bool(self._changes or self._changes_gone)

    def _change(self, change: StreamChange) -> None:
        if not self._is_closed:
            self._changes.append(change)
            self._bytes_of_changes += change.size()
            while self._bytes_of_changes - self._changes[0].size() > MOST_BYTES:
                self._drop_change()
            self._note(self._outboxes.urgent)

    def _drop_change(self) -> None:
        self._bytes_of_changes -= self._changes.popleft().size()
        self._changes_gone += 1

    def _note(self, among: "set[Outbox]") -> None:
        if not self._is_closed:
            self._outboxes.note(self, among)

    # Taking

    def report(self, *, urgent_only: bool = False, most: float = math.inf) -> Report | None:
        """What the store may lack. Of the stream it takes about `most` bytes, and at least one."""
        attempt = self._attempt
        with self._lock:
            report = Report(
                attempt.claim,
                None if urgent_only else self._progress,
                self._costs,
                None if urgent_only else self._new_lines(),
                self._new_changes(most) if self._changes else None,
                attempt.uses_complete_on,
            )
        return report if report.progress or report.costs or report.lines or report.stream else None

    def _new_lines(self) -> NewLines | None:
        lines = tuple(self._lines)
        if self._attempt.began_afresh:
            lines = tuple(line._replace(may_repeat=False) for line in lines)
        return NewLines(lines, self._lines_stored) if lines else None

    def report_with_steps(self, changes: Changes) -> Report | None:
        """What must be stored in one transaction with these changes to the job's history."""
        with self._lock:
            stream = self._stream_with(changes) if self._has_stream else None
        return Report(self._attempt.claim, stream=stream) if stream and stream.succeeded else None

    def report_with_end(self, changes: Changes | None, *, has_succeeded: bool) -> Report | None:
        """What must be stored in one transaction with the attempt's end, and its last changes."""
        with self._lock:
            report = self.report()
            if not self._has_stream:
                return report
            stream = self._stream_with(changes or Changes())
        if has_succeeded:
            stream = stream._replace(succeeded=[*stream.succeeded, OUTSIDE])
        # Even with nothing new, since readers are to hear of the marks that may now be due.
        return (report or Report(self._attempt.claim))._replace(stream=stream)

    def _stream_with(self, changes: Changes) -> StreamChanges:
        results = [x.name for x in changes.rows if x.kind == StepKind.STEP and x.value is not None]
        return self._new_changes(math.inf)._replace(succeeded=results)

    def _new_changes(self, most: float) -> StreamChanges:
        count = len(self._changes)
        if self._bytes_of_changes > most:
            count = count_fitting(map(StreamChange.size, self._changes), int(most))
        changes = tuple(itertools.islice(self._changes, count))
        return StreamChanges(self._changes_gone, changes)

    def forget(self, stored: Report) -> None:
        with self._lock:
            if self._progress is stored.progress:
                self._progress = None
            if self._costs is stored.costs:
                self._costs = None
            if stored.lines:
                self._lines_stored = max(self._lines_stored, stored.lines.lines[-1].serial)
                while self._lines and self._lines[0].serial <= self._lines_stored:
                    self._lines.popleft()
            if stream := stored.stream:
                while self._changes_gone < stream.after + len(stream.changes):
                    self._drop_change()
                if self._changes:
                    self._note(self._outboxes.urgent)

    def try_again_later(self) -> None:
        with self._lock:
            self._note(self._outboxes.routine)

    def close(self, changes: Changes | None, *, has_succeeded: bool) -> Report | None:
        """What is left, for the attempt's outcome. Nothing that is added later is stored."""
        with self._lock:
            if has_succeeded and self._has_stream:
                self._change(StreamChange(Change.RETURNED, turn=self._turn))
            self._is_closed = True
            self._outboxes.urgent.discard(self)
            self._outboxes.routine.discard(self)
            return self.report_with_end(changes, has_succeeded=has_succeeded)
