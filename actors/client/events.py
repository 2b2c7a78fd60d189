"""Telling subscribers and the log what was committed."""

import contextlib
import functools
import logging
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import trio

from actors.client import sentry
from actors.client.deaths import LastError, LastErrors
from actors.client.links.link import Link
from actors.model import validation
from actors.model.errors import StoreError, StoreLost
from actors.model.records import Event, EventKind

if TYPE_CHECKING:
    from actors.client.links.hub import Hub

logger = logging.getLogger("actors")

_LEVELS = {
    EventKind.DEAD: logging.ERROR,
    EventKind.RETRYING: logging.INFO,
    EventKind.CANCELLED: logging.INFO,
    EventKind.PAUSED: logging.INFO,
    EventKind.RESUMED: logging.INFO,
}


class Events:
    """One subscription. When its buffer is full the oldest event goes, and `missed` counts it."""

    def __init__(self, link: Link, buffer: int, kinds: Iterable[str] | None = None) -> None:
        try:
            self._kinds = frozenset(EventKind if kinds is None else map(EventKind, kinds))
        except (ValueError, TypeError):
            validation.refuse("kinds", kinds, f"give a list of {', '.join(EventKind)}")
        self.missed = 0
        self._link = link
        self._buffer: deque[Event] = deque(maxlen=buffer)
        self._lock = threading.Lock()  # The reader may be in another thread than the hub.
        self._readers = trio.lowlevel.ParkingLot()

    def receive_nowait(self) -> Event:
        """The next event, or `trio.WouldBlock`."""
        with self._lock:
            if not self._buffer:
                raise trio.WouldBlock
            return self._buffer.popleft()

    def __aiter__(self) -> "Events":
        return self

    async def __anext__(self) -> Event:
        # Yielding for every event would let a busy worker outrun the fastest reader.
        if len(self._buffer) % 256 == 0:
            await self._link.checkpoint()
        else:
            await self._link.checkpoint_if_cancelled()
        while True:
            with self._lock:
                if self._buffer:
                    return self._buffer.popleft()
            try:
                has_more = await self._link.run(self._wait_for_more)
            except StoreLost:
                has_more = False
            if not has_more:
                raise StopAsyncIteration

    async def _open(self) -> None:
        await self._link.run(lambda hub: hub.subscribe(self))

    async def _leave(self) -> None:
        with contextlib.suppress(StoreError):  # A client that is not open has no subscribers.
            await self._link.run(lambda hub: hub.unsubscribe(self))

    # The rest runs in the hub's thread.

    def _deliver(self, events: Sequence[Event]) -> None:
        events = [event for event in events if event.kind in self._kinds]
        with self._lock:
            before = len(self._buffer)
            self._buffer.extend(events)
            self.missed += before + len(events) - len(self._buffer)
        self._readers.unpark_all()

    async def _wait_for_more(self, hub: "Hub") -> bool:
        while not self._buffer:
            if self not in hub.subscribers:
                return False
            await self._readers.park()
        return True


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
