"""A job's logger. Its lines wait in a `LogBuffer` until the store has them.

They get there a few times a second (`maintenance/reports.py`), and the last ones with the outcome.
"""

import logging
import threading
from collections import deque
from typing import TYPE_CHECKING

from actors.client.waiting import current_job_var
from actors.model.logs import MOST_CHARACTERS, MOST_LINES, NewLine, NewLines
from actors.model.states import Phase
from actors.model.validation import MAX_NAME_BYTES, storable

if TYPE_CHECKING:
    from actors.worker.handlers.attempt import Attempt

FOR_JOB = "_for_log_of_job"
"""An attribute of a record from a child process: the id of the job whose logger it comes from."""


class JobLogFilter(logging.Filter):
    """Gives each record the `job_id` and `task` of the job that logged it, or else `missing`.

    Add it to a handler whose format uses those two. It lets every record pass.
    """

    def __init__(self, missing: object = "-") -> None:
        super().__init__()
        self._missing = missing

    def filter(self, record: logging.LogRecord) -> bool:
        job = current_job_var.get(None)
        vars(record).setdefault("job_id", getattr(job, "id", self._missing))
        vars(record).setdefault("task", getattr(job, "task", self._missing))
        return True


class JobLogger(logging.Logger):
    """Keeps records for the store, and passes them on to the application's logger of its name.

    `logging.getLogger` does not know it, since that would keep one for each job for ever.
    """

    def __init__(self, buffer: "LogBuffer", name: str = "actors.job") -> None:
        super().__init__(name)
        self.buffer = buffer

    def getChild(self, suffix: str) -> "JobLogger":
        child = JobLogger(self.buffer, f"{self.name}.{suffix}")
        child.level, child.propagate = self.level, self.propagate
        return child

    def getEffectiveLevel(self) -> int:
        return self.level or min(logging.INFO, logging.getLogger(self.name).getEffectiveLevel())

    def isEnabledFor(self, level: int) -> bool:
        """With no cache, since a change of level clears only those of the known loggers."""
        return level > self.manager.disable and level >= self.getEffectiveLevel()

    def callHandlers(self, record: logging.LogRecord) -> None:
        claim = self.buffer.claim
        vars(record).setdefault("job_id", claim.id)
        vars(record).setdefault("task", claim.origin.task)
        if self.handlers:
            super().callHandlers(record)
        self.buffer.context.take_record(self, record)

    def keep_and_pass_on(self, record: logging.LogRecord) -> None:
        shared = logging.getLogger(record.name)
        # First, so that a filter which hides secrets hides them from the store too.
        if not (verdict := shared.filter(record)):
            return
        if isinstance(verdict, logging.LogRecord):
            record = verdict
        self.buffer.add(record)
        if self.propagate and record.levelno >= shared.getEffectiveLevel():
            shared.callHandlers(record)


class LogBuffer:
    """The latest lines of an attempt that the store is not known to have. For any thread."""

    _formatter = logging.Formatter()

    def __init__(self, attempt: "Attempt") -> None:
        self.claim = attempt.claim
        self.context = attempt.context
        self._attempt = attempt
        self._lines: deque[NewLine] = deque(maxlen=MOST_LINES)
        self._serial = self._taken = 0
        self._is_closed = False
        self._lock = threading.RLock()  # A `__del__` may log in the middle of any method.

    def add(self, record: logging.LogRecord) -> None:
        try:
            text = self._formatter.format(record)
        except Exception as error:  # As everywhere in logging, that must not fail the caller.
            text = f"cannot format the record of {record.filename}:{record.lineno}: {error!r}"
        level, text = storable(record.levelname, MAX_NAME_BYTES), storable(text, MOST_CHARACTERS)
        with self._lock:
            if not self._is_closed:
                self._serial += 1
                at = self.context.store.clock.date()
                self._lines.append(NewLine(self._serial, at, level, text, self._may_repeat()))
                self.context.note_lines(self)

    def _may_repeat(self) -> bool:
        """Before its first step, nothing here tells a resumed workflow from any other job."""
        run = self._attempt.workflow
        return self.claim.phase == Phase.RUN and not (run and run.has_caught_up)

    def unstored(self, *, may_have_completed: bool = False) -> NewLines | None:
        with self._lock:
            lines, claim, taken = tuple(self._lines), self.claim, self._taken
        if not lines:
            return None
        if (run := self._attempt.workflow) and run.began_afresh:
            lines = tuple(line._replace(may_repeat=False) for line in lines)
        token, attempt = claim.origin.token, claim.failures + 1
        return NewLines(claim.id, token, attempt, lines, may_have_completed, taken)

    def forget(self, stored: NewLines) -> None:
        with self._lock:
            self._taken = max(self._taken, stored.lines[-1].serial)
            while self._lines and self._lines[0].serial <= stored.lines[-1].serial:
                self._lines.popleft()

    def close(self) -> None:
        """Take no more lines, and leave those in hand to the attempt's outcome."""
        with self._lock:
            self._is_closed = True
            self.context.with_new_lines.discard(self)
