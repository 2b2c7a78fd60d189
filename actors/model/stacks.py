"""Stacks without their local variables, which hold jobs' arguments and much memory.

Logging and Sentry take only real tracebacks, so one can be built again from such a stack.
"""

import functools
import re
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType, FunctionType, TracebackType
from typing import NamedTuple

_FIRST_STACK = re.compile(r"Traceback \(most recent call last\):\n((?:  .*\n)*)")
_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (.+)$', re.MULTILINE)


class Frame(NamedTuple):
    file: str
    function: str
    module: str | None
    line: int


def is_runner(module: str | None) -> bool:
    """Whether it is of the code that calls handlers, whose frames say nothing."""
    return str(module).startswith(("actors.worker.", "outcome."))


def stack_of(error: BaseException) -> list[Frame]:
    frames = [
        Frame(frame.f_code.co_filename, frame.f_code.co_name, frame.f_globals.get("__name__"), line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return [each for each in frames if not is_runner(each.module)]


def read_stack(text: str) -> list[Frame]:
    """The stack that a traceback begins with. Any later one may be part of an error's message."""
    found = _FIRST_STACK.match(text)
    frames = _FRAME.findall(found[1]) if found else []
    return [Frame(file, function, None, int(line)) for file, line, function in frames]


def as_traceback(stack: Sequence[Frame]) -> TracebackType | None:
    entry = None
    for frame in map(_empty_frame, reversed(stack)):
        entry = TracebackType(entry, frame, 0, frame.f_code.co_firstlineno)
    return entry


@functools.lru_cache(maxsize=1024)
def _empty_frame(place: Frame) -> FrameType:
    """That of a generator which never starts, and so leads to no other frame."""

    def nothing() -> Iterator[None]:
        yield

    code = nothing.__code__.replace(
        co_filename=place.file, co_name=place.function, co_firstlineno=max(place.line or 1, 1)
    )
    frame: FrameType = FunctionType(code, {"__name__": place.module})().gi_frame
    return frame
