"""Telling the log, and Sentry, what was committed."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Any

from actors.client import sentry
from actors.client.deaths import LastError, LastErrors
from actors.model import validation
from actors.model.records import Event, EventKind

logger = logging.getLogger("actors")

_LEVELS = {
    EventKind.DEAD: logging.ERROR,
    EventKind.RETRYING: logging.INFO,
    EventKind.CANCELLED: logging.INFO,
    EventKind.PAUSED: logging.INFO,
    EventKind.RESUMED: logging.INFO,
}


def keep_enabled() -> None:
    """Undo `disable_existing_loggers`, which would hide dead jobs. A level silences this logger.

    It is the default of `dictConfig`, `fileConfig` and Django's LOGGING, and takes in our logger
    only because `import actors` came first.
    """
    logger.disabled = False


def wanted(subscribed: bool) -> frozenset[EventKind]:
    return _kinds_from(logging.DEBUG if subscribed else logger.getEffectiveLevel())


@functools.cache
def _kinds_from(level: int) -> frozenset[EventKind]:
    level = min(level, _LEVELS[EventKind.DEAD])  # Sentry hears of those whatever the level.
    return frozenset(kind for kind in EventKind if _LEVELS.get(kind, logging.DEBUG) >= level)


def log(events: Sequence[Event], last_errors: LastErrors) -> None:
    sdk = sentry.active_sdk()
    for event in events:
        last = None
        if event.kind in (EventKind.DEAD, EventKind.CANCELLED):
            last = last_errors.take(event.job_id)
        # This follows a commit, which a program's filter or record factory must not seem to undo.
        with contextlib.suppress(Exception):
            if event.kind == EventKind.DEAD and event.cause:
                _log_death(event, last or LastError.from_stored(event.cause), sdk)
            elif logger.isEnabledFor(_LEVELS.get(event.kind, logging.DEBUG)):
                with sentry.apart_from_jobs(sdk) if sdk else contextlib.nullcontext():
                    _log(event)


def _log_death(event: Event, last: LastError, sdk: Any) -> None:
    error = last.exception()
    with sentry.apart_from_jobs(sdk, last.scopes) if sdk else contextlib.nullcontext():
        if sdk:
            with contextlib.suppress(Exception):
                sentry.report_death(sdk, event, error, last.claim)
        if logger.isEnabledFor(_LEVELS[event.kind]):
            _log(event, error if error.__traceback__ else None)


def _log(event: Event, error: BaseException | None = None) -> None:
    """Tools group records by their template, so that has the task, but no id and no message."""
    if event.job_id is None:
        parts = {"queue": event.queue, "task": event.task, "key": event.key}
        subject = ", ".join(f"{name} {value}" for name, value in parts.items() if value)
        template, arguments = f"%s {event.kind}", [subject]
    else:
        task = validation.printable(event.task or "").replace("%", "%%")
        template, arguments = f"job %s ({task}) {event.kind}", [str(event.job_id)]
    if event.error:
        template, arguments = f"{template}: %s", [*arguments, event.error]
    level, printable = _LEVELS.get(event.kind, logging.DEBUG), map(validation.printable, arguments)
    exc_info = (type(error), error, error.__traceback__) if error is not None else None
    record = logger.makeRecord(logger.name, level, __file__, 0, template, (*printable,), exc_info)
    vars(record).update(job_id=event.job_id, task=event.task)
    logger.handle(record)
