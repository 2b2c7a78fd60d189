"""Keeping what is too large in the child, so that it cannot fill the worker's memory.

The worker would refuse it too, but only after it had made several copies.
"""

import contextlib
import pickle
from typing import Any

from actors.model.errors import PayloadError
from actors.model.states import Phase
from actors.model.validation import MAX_PAYLOAD_BYTES
from actors.tasks.codec import DEFAULT_CODEC
from actors.tasks.plain import PLAIN_WRITERS
from actors.tasks.prepare import prepare
from actors.worker.attempts.failures import UnfitPayload
from actors.worker.attempts.state import WorkerContext
from actors.worker.handlers.attempt import Attempt
from actors.worker.processes import pickling

MOST_TEXT = 2**20
"""Of an error, a traceback or a record for the log. The rest is cut."""
# A converter is in the worker, and may make a value much smaller than its pickle.
_MOST_BYTES_TO_CONVERT = 4 * MAX_PAYLOAD_BYTES


class _PastTheBound(Exception):
    pass


class _Gauge:
    """A file that keeps nothing."""

    def __init__(self, room: int) -> None:
        self._room = room

    def write(self, data: Any) -> None:
        self._room -= memoryview(data).nbytes
        if self._room < 0:
            raise _PastTheBound


def is_larger(value: object, size: int, *, counts_repeats: bool = False) -> bool:
    """Whether its pickle is. JSON writes an object each time that it occurs, and pickle once."""
    if type(value) in PLAIN_WRITERS:
        return isinstance(value, str) and len(value) > size
    pickler = pickle.Pickler(_Gauge(size), pickle.HIGHEST_PROTOCOL)
    pickler.fast = counts_repeats
    with contextlib.suppress(Exception):  # Whoever sends the value reports any other error.
        try:
            pickler.dump(value)
        except _PastTheBound:
            return True
    return False


def check_value(value: object, kind: Any, what: str, context: WorkerContext) -> None:
    """Raises `PayloadError`. A small value costs one pickling."""
    if not is_larger(value, MAX_PAYLOAD_BYTES, counts_repeats=True):
        return
    if context.codec is DEFAULT_CODEC:
        DEFAULT_CODEC.write(value, kind, what)
    else:
        check_for_converter(value, what)


def check_for_converter(value: object, what: str) -> None:
    if is_larger(value, _MOST_BYTES_TO_CONVERT):
        raise PayloadError(
            f"{what} takes over {_MOST_BYTES_TO_CONVERT:,} bytes, which is too much to send from "
            "its process; keep large data elsewhere and pass a reference to it"
        )


def checked_result(value: Any, attempt: Attempt) -> Any:
    """In a batch, an item that is too large becomes the error of its own job."""
    task, phase = attempt.task, attempt.claim.phase
    kind = task.result_type if phase else task.value_type
    what = f"task {task.name!r}: the result"

    def checked_item(item: Any) -> Any:
        try:
            if isinstance(item, BaseException):
                return sendable_error(item)
            check_value(item, kind, what, attempt.context)
        except PayloadError as error:
            return UnfitPayload(str(error))
        return item

    if phase == Phase.ABORT:
        return None  # Nothing is stored of it.
    if task.batching and isinstance(value, list | tuple):
        is_small = not is_larger(value, MAX_PAYLOAD_BYTES, counts_repeats=True)
        return value if is_small else list(map(checked_item, value))
    check_value(value, kind, what, attempt.context)
    return value


def check_spawned(attempt: Attempt) -> None:
    for call in (call for each in attempt.spawned for call in each.calls):
        if is_larger(call._bound, MAX_PAYLOAD_BYTES, counts_repeats=True):
            if attempt.context.codec is DEFAULT_CODEC:
                prepare([call.options(depends_on=())], DEFAULT_CODEC)
            check_for_converter(call._bound, f"task {call.task.name!r}: the call")


def sendable_error(error: BaseException) -> BaseException:
    """The error, or one of its class with less in it."""
    if isinstance(error, BaseExceptionGroup):
        return BaseExceptionGroup(error.message, list(map(sendable_error, error.exceptions)))
    if not is_larger((error.args, vars(error)), MOST_TEXT):
        return error
    return pickling.copy_of_error(error, keeps=lambda value: not is_larger(value, MOST_TEXT))
