"""Keeps log records off the screen while the dashboard has it, and writes them afterwards."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_MOST_DEFERRED = 1000


@contextmanager
def defer_logs() -> Iterator[None]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {each for logger in loggers for each in getattr(logger, "handlers", ())}
    with ExitStack() as stack:
        for handler in handlers:
            if isinstance(handler, logging.StreamHandler) and _is_terminal(handler.stream):
                stack.enter_context(_deferring(handler))
        yield


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):  # A stream needs only write(), and may be closed.
        return False


@contextmanager
def _deferring(handler: "logging.StreamHandler[Any]") -> Iterator[None]:
    # As text, since a record would keep its arguments and its traceback's frames alive.
    lines: deque[str] = deque(maxlen=_MOST_DEFERRED)
    count = 0

    def defer(record: logging.LogRecord) -> bool:
        nonlocal count
        try:
            lines.append(handler.format(record))
        except Exception:
            return True  # The handler reports a bad record; a filter would raise it to the caller.
        count += 1
        return False

    handler.addFilter(defer)
    try:
        yield
    finally:
        handler.removeFilter(defer)
        omitted = count - len(lines)
        heading = [f"({omitted:,} earlier records omitted)"] if omitted else []
        with suppress(OSError):  # The terminal has hung up.
            handler.stream.write("".join(f"{line}\n" for line in [*heading, *lines]))
            handler.flush()
