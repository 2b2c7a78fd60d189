"""A job's log, as the store takes it and as users read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

MOST_LINES = 1000
MOST_CHARACTERS = 8000
"""In a line. So a full log is about as large as a payload may be."""
# A row takes about as long to write as this much text does.
_BYTES_PER_ROW = 1000


@dataclass(frozen=True, slots=True)
class LogLine:
    """One record that a job logged. `text` ends with the traceback, if it had one."""

    number: int
    """Counts the job's lines from 1, across its attempts."""
    at: datetime
    level: str
    attempt: int
    text: str


class NewLine(NamedTuple):
    serial: int  # Counts the attempt's lines from 1.
    at: float
    level: str
    text: str
    may_repeat: bool = False  # If the job is a workflow, an earlier run may have logged it.


class NewLines(NamedTuple):
    """The latest lines of one attempt. The store may have the first of them already."""

    lines: Sequence[NewLine]
    taken: int = 0  # The serial up to which the store is known to have dealt with them.

    def size(self) -> int:
        return sum(len(line.text) + _BYTES_PER_ROW for line in self.lines)
