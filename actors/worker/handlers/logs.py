"""A job's logger. Its lines wait in the attempt's outbox until the store has them."""

import logging

from actors.client.waiting import current_job_var
from actors.model.logs import MOST_CHARACTERS
from actors.model.validation import MAX_NAME_BYTES, storable
from actors.worker.attempts.state import AttemptState

FOR_JOB = "_for_log_of_job"
"""An attribute of a record from a child process: the id of the job whose logger it comes from."""
_FORMATTER = logging.Formatter()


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

    def __init__(self, attempt: AttemptState, name: str = "actors.job") -> None:
        super().__init__(name)
        self.attempt = attempt

    def getChild(self, suffix: str) -> "JobLogger":
        child = JobLogger(self.attempt, f"{self.name}.{suffix}")
        child.level, child.propagate = self.level, self.propagate
        return child

    def getEffectiveLevel(self) -> int:
        return self.level or min(logging.INFO, logging.getLogger(self.name).getEffectiveLevel())

    def isEnabledFor(self, level: int) -> bool:
        """With no cache, since a change of level clears only those of the known loggers."""
        return level > self.manager.disable and level >= self.getEffectiveLevel()

    def callHandlers(self, record: logging.LogRecord) -> None:
        claim = self.attempt.claim
        vars(record).setdefault("job_id", claim.id)
        vars(record).setdefault("task", claim.origin.task)
        if self.handlers:
            super().callHandlers(record)
        if self.attempt.context.is_in_child:  # The root's handler sends it to the worker.
            vars(record)[FOR_JOB] = claim.id
            logging.root.callHandlers(record)
        else:
            self.keep_and_pass_on(record)

    def keep_and_pass_on(self, record: logging.LogRecord) -> None:
        shared = logging.getLogger(record.name)
        # First, so that a filter which hides secrets hides them from the store too.
        if not (verdict := shared.filter(record)):
            return
        if isinstance(verdict, logging.LogRecord):
            record = verdict
        level, text = storable(record.levelname, MAX_NAME_BYTES), _format(record)
        self.attempt.open_outbox().add_line(level, storable(text, MOST_CHARACTERS))
        if self.propagate and record.levelno >= shared.getEffectiveLevel():
            shared.callHandlers(record)


def _format(record: logging.LogRecord) -> str:
    try:
        return _FORMATTER.format(record)
    except Exception as error:  # As everywhere in logging, that must not fail the caller.
        return f"cannot format the record of {record.filename}:{record.lineno}: {error!r}"
