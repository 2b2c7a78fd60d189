"""A job's error history: one line of JSON for each entry, bounded in size and number."""

import json
import traceback
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quote
from typing import NamedTuple

from actors.model.causes import raising_line
from actors.model.records import ErrorInfo, moment
from actors.model.stacks import is_runner
from actors.model.states import Phase
from actors.model.validation import storable

MAX_ENTRIES = 25
MAX_MESSAGE = 2000
MAX_TRACEBACK = 8000


class Failure(NamedTuple):
    type: str
    message: str
    traceback: str = ""
    line: str = ""  # The user's code that raised it: see causes.py.

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


def describe(error: BaseException, cause: BaseException | None = None) -> Failure:
    """Text for `error` that can always be stored, named after `cause` if that lies within it."""
    cause = error if cause is None else cause
    kind = storable(type(cause).__name__, 200)
    try:
        message = storable(str(cause), MAX_MESSAGE)
    except BaseException:
        message = "<the error's __str__ failed>"
    try:
        trace = storable(_traceback(error, f"{kind}: {message}"), MAX_TRACEBACK)
        return Failure(kind, message, trace, raising_line(error, cause))
    except BaseException:
        return Failure(kind, message, "<the traceback could not be formatted>")


def _traceback(error: BaseException, summary: str) -> str:
    entry = error.__traceback__
    while entry and is_runner(entry.tb_frame.f_globals.get("__name__")):
        entry = entry.tb_next
    chained = error.__cause__ or error.__context__ or hasattr(error, "__notes__")
    if chained or isinstance(error, (BaseExceptionGroup, SyntaxError)):
        return "".join(traceback.format_exception(type(error), error, entry))
    frames = []
    while entry:
        code = entry.tb_frame.f_code
        frames.append((code.co_filename, entry.tb_lineno, code.co_name))
        entry = entry.tb_next
    return f"Traceback (most recent call last):\n{_stack(*frames)}{summary}\n"


# In a retry storm, formatting one stack over and over would cost more than the jobs do.
@lru_cache(maxsize=256)
def _stack(*frames: tuple[str, int, str]) -> str:
    return "".join(traceback.format_list([traceback.FrameSummary(*each) for each in frames]))


def append(history: str | None, failure: Failure, attempt: int, phase: int, now: float) -> str:
    """The history with one more entry."""
    kind, message, trace, line = map(quote, failure)
    entry = f"[{kind},{message},{trace},{attempt},{phase:d},{now:.3f},{line}]"
    return join(history, entry) if history else entry


def join(older: str, newer: str | None) -> str:
    """One history of two. A full one keeps its first entry and its latest."""
    first, *rest = older.split("\n") + (newer.split("\n") if newer else [])
    return "\n".join([first, *rest[1 - MAX_ENTRIES :]])


def read(history: str | None) -> list[ErrorInfo]:
    return [_entry(text) for text in history.split("\n")] if history else []


def latest(history: str | None) -> ErrorInfo | None:
    return _entry(history.rpartition("\n")[2]) if history else None


def _entry(text: str) -> ErrorInfo:
    # Entries from before version 3 have no line.
    kind, message, trace, attempt, phase, at, *line = json.loads(text)
    return ErrorInfo(
        kind, message, trace, attempt, Phase(phase).name.lower(), moment(at), *line[:1]
    )


def only_cause(history: str | None) -> str | None:
    """The history, less all but its `cause_of_end`."""
    texts = reversed(history.split("\n")) if history else ()
    return next((text for text in texts if _entry(text).phase != "abort"), None)


def cause_of_end(history: str | None) -> ErrorInfo | None:
    """The entry that ended the job. Failures of its abort function came after that."""
    return latest(only_cause(history))
