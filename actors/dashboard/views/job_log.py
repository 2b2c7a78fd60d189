"""The pane that follows a job's log."""

from collections import deque

import actors
from actors.dashboard.grid import Pane, Row, wrapped
from actors.dashboard.ink import ink

_MOST_LINES = 1000
_MOST_CHARACTERS = 2000
_STYLES = {"DEBUG": "dim", "WARNING": "yellow", "ERROR": "red", "CRITICAL": "bold red"}


class JobLog:
    """Reads only new lines, and wraps each of them once for a width."""

    def __init__(self, job_id: int) -> None:
        self._job_id = job_id
        self.lines: deque[actors.LogLine] = deque(maxlen=_MOST_LINES)
        self._rows: dict[tuple[int, int], list[Row]] = {}

    async def read(self, client: actors.Client) -> None:
        last = self.lines[-1].number if self.lines else 0
        self.lines += await client.job(self._job_id).logs(after=last)

    def pane(self, width: int) -> Pane:
        self._rows = {
            (line.number, width): self._rows.get((line.number, width)) or self._wrap(line, width)
            for line in self.lines
        }
        rows = [row for each in self._rows.values() for row in each]
        return Pane("Log", (), rows, side=1, weight=3, follows_end=True)

    def _wrap(self, line: actors.LogLine, width: int) -> list[Row]:
        text, half = line.text, _MOST_CHARACTERS // 2
        if len(text) > _MOST_CHARACTERS:
            text = f"{text[:half]}\n… for all of it: actors logs {self._job_id}\n{text[-half:]}"
        style = _STYLES.get(line.level, "none")
        head = f"{line.at.astimezone():%H:%M:%S} {line.level[:8]:7} "
        # Later lines are indented, so that a job's text cannot pass for another record.
        return [
            Row([ink(" " * len(head) if place else head, "dim") + part])
            for place, part in enumerate(wrapped(text, width - len(head), style))
        ]
