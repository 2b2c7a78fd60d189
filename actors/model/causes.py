"""The cause of a job's death, by which dead jobs are grouped.

A cause is the task, the error's type, and the text of the line that raised it in the user's own
code. The message plays no part, since it holds ids and addresses. Nor do the file and the line's
number, so that a group outlasts a deploy.
"""

import functools
import hashlib
import json
import linecache
import os
import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from types import FrameType

from actors.model.validation import storable

MAX_LINE = 300
GROUP_ID = re.compile("[0-9a-f]{16}")
# What calls handlers. Whatever package they call first is the user's, wherever it is installed.
_CALLERS = frozenset({"actors", "asyncio", "contextlib", "outcome", "trio", "trio_asyncio"})


@dataclass(frozen=True, slots=True)
class ErrorGroup:
    """The dead jobs that have one cause. The filter `error_group=id` selects exactly these."""

    id: str
    task: str
    type: str
    message: str
    """That of the latest to die."""
    count: int
    first_at: datetime
    last_at: datetime
    line: str = ""
    """The code that raised the error. It is empty if the runtime itself ended the jobs."""


class InChildProcess(Exception):
    """The cause of an error from a child, which has its traceback as text."""

    def __init__(self, text: str, line: str) -> None:
        super().__init__(f"\n{text}")
        self.line = line


def group_id(task: str, kind: str, line: str) -> str:
    """It is stored, so it must stay the same in every release."""
    return hashlib.sha256(json.dumps([task, kind, line]).encode()).hexdigest()[:16]


@functools.cache
def library_paths() -> tuple[str, ...]:
    """How the file names of code that is not the user's begin."""
    import sysconfig  # Slow, and only needed once something has failed.

    this_package = os.path.dirname(os.path.dirname(__file__)) + os.sep  # Even in a checkout.
    return "<", this_package, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))


def raising_line(error: BaseException, cause: BaseException) -> str:
    """The text of the innermost line of the user's code. `cause` is `error`, or lies within it."""
    frames: list[tuple[FrameType, int]] = []
    for each in (error,) if cause is error else (error, cause):
        if isinstance(each.__cause__, InChildProcess):
            return each.__cause__.line
        frames += traceback.walk_tb(each.__traceback__)
    if own := _own_frames(frames):
        frame, number = own[-1]
        text = linecache.getline(frame.f_code.co_filename, number or 0, frame.f_globals)
        return storable(text.strip(), MAX_LINE)
    return ""


def _own_frames(frames: Sequence[tuple[FrameType, int]]) -> list[tuple[FrameType, int]]:
    libraries = library_paths()
    if own := [each for each in frames if not each[0].f_code.co_filename.startswith(libraries)]:
        return own
    # The program is installed among its libraries.
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames]
    program = next((name for name in packages if name not in _CALLERS), None)
    return [each for each, name in zip(frames, packages, strict=True) if name == program]
