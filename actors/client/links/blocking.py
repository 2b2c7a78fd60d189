"""The link of a blocking client: its awaits block the calling thread, and never suspend."""

import atexit
import concurrent.futures
import contextlib
import functools
import os
import threading
import weakref
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import trio

from actors.client.links.background import Crossing, HubThread
from actors.client.links.hub import Hub
from actors.client.links.link import Link
from actors.model.errors import StoreAway, StoreLost
from actors.model.records import EventKind
from actors.store.calls import Call, Calls
from actors.store.drivers import callers
from actors.store.drivers.callers import unopened
from actors.store.drivers.callers.home import Home
from actors.store.drivers.callers.work import Work
from actors.store.drivers.forking import after_fork_from_c, notice_fork
from actors.store.drivers.urls import location_of, open_driver, sqlite_path
from actors.store.sql.operation import Operation
from actors.store.store import CLOSED

if TYPE_CHECKING:
    from actors.store.drivers.sqlite.driver import SqliteDriver

T = TypeVar("T")

_SECONDS_TO_CLOSE_AT_EXIT = 0.25
_SECONDS_TO_SEE_A_SIGNAL = 0.5


class BlockingLink(Link):
    def __init__(self, location: str) -> None:
        self.location = location
        self._calls: set[Crossing[Any]] = set()

    @abstractmethod
    def hub(self) -> Hub: ...

    @abstractmethod
    def close(self) -> None: ...

    async def run(self, function: Callable[[Hub], Awaitable[T]]) -> T:
        return self._call(function)

    def _call(self, function: Callable[[Hub], Awaitable[T]]) -> T:
        done = threading.Lock()  # A bare lock wakes for a fraction of what an event takes.
        done.acquire()
        call = Crossing(self.hub(), function, done.release)
        self._calls.add(call)
        call.start()
        try:
            # A signal that comes just as the wait begins is acted on only once the wait ends.
            while not done.acquire(timeout=_SECONDS_TO_SEE_A_SIGNAL):
                pass
        except BaseException:  # Ctrl-C, or whatever else a signal's handler raises.
            call.cancel()
            if not call.is_done:
                done.acquire()
            raise
        finally:
            self._calls.discard(call)
        assert call.answer
        return call.answer.unwrap()

    def home(self) -> Home:
        return self.hub().home

    async def join(self, connection: Any, work: Work[T], home: Home) -> T:
        return callers.run(connection, home.schema, work, home)

    async def checkpoint(self) -> None:
        """There are no other tasks."""

    async def checkpoint_if_cancelled(self) -> None:
        """Nothing cancels a thread."""


class BorrowingLink(BlockingLink):
    """To a hub that someone else opens and closes."""

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub.store.driver.location)
        self._hub = hub
        self._pid = os.getpid()

    @property
    def commits(self) -> int:
        return self._hub.store.driver.commits

    def hub(self) -> Hub:
        if os.getpid() != self._pid:
            raise StoreLost(
                "a worker's client does not work in a child process; "
                "there, use actors.blocking.open_client(url)"
            )
        return self._hub

    def close(self) -> None:
        """The worker still needs it."""


class OwningLink(BlockingLink):
    """To a hub of its own, which it opens at first use in each process."""

    def __init__(self, url: str | os.PathLike[str], schema: str | None, *, create: bool) -> None:
        super().__init__(location_of(url, schema))
        path = sqlite_path(url)
        # The process may change its directory before it connects, as a daemon does.
        self._path = None if path is None else Path(path).expanduser().absolute()
        self._open_driver = functools.partial(open_driver, self._path or url, schema, create=create)
        self._create = create
        self._lock = threading.Lock()
        self._thread: HubThread | None = None
        self._hub: Hub | None = None
        self._closed = False
        self._committing = threading.Lock()
        self._committer: int | None = None
        _links.add(self)

    def __del__(self) -> None:
        if thread := vars(self).get("_thread"):
            thread.stop()

    @property
    def commits(self) -> int:
        notice_fork()
        return self._hub.store.driver.commits if self._hub else 0

    def hub(self) -> Hub:
        notice_fork()
        if self._closed:
            raise StoreLost(CLOSED)
        if self._is_interrupting_a_commit():
            raise StoreAway(
                f"{self.location}: a signal's handler has interrupted this client's own commit, "
                "and would wait for it for ever; let the handler set a flag or start a thread"
            )
        return self._hub or self._connect()

    def close(self) -> None:
        notice_fork()
        with self._lock:
            self._closed = True
        if thread := self._thread:
            thread.stop()
            if not self._is_interrupting_a_commit():
                thread.ended.result()

    async def run_on(self, connection: Any, work: Work[T]) -> T:
        notice_fork()
        is_unopened = self._hub is None and not self._closed
        if is_unopened and self._path and unopened.is_in_transaction_on(connection, self._path):
            return unopened.run(connection, work, create=self._create)
        return await super().run_on(connection, work)

    async def write_joined(
        self,
        operation: Callable[..., Operation[list[T]]],
        items: Sequence[Any],
        size: int,
        *args: Any,
    ) -> list[T]:
        """A commit to SQLite takes less time than a hop to another thread, so try it here first.

        One thread at a time does that. The rest go to the hub, where they share a commit.
        """
        hub = self.hub()
        if self._path and not self._committing.locked():
            try:
                if (results := self._commit_here(hub, Call(operation, args, items))) is not None:
                    return results
            except StoreAway as error:  # The hub knows how to wait for a lock.
                if error.in_doubt:
                    raise
        return await super().write_joined(operation, items, size, *args)

    def _commit_here(self, hub: Hub, call: Call) -> list[Any] | None:
        wanted_events = hub.store.wanted_events()
        if EventKind.ENQUEUED in wanted_events:
            return None  # Only the hub can keep events in the order of their commits.
        driver = cast("SqliteDriver", hub.store.driver)
        with self._committing:
            try:
                self._committer = threading.get_ident()
                [results], effects = driver.write_for_caller(Calls([call], wanted_events))
            finally:
                self._committer = None
        with contextlib.suppress(trio.RunFinishedError):
            if hub.store.wakeups.wanted.is_set():  # As by a worker on this client.
                hub.token.run_sync_soon(hub.store.wakeups.notify, effects.wakeups)
            if effects.events or effects.ended:
                hub.token.run_sync_soon(hub.store.on_commit, effects)
        return cast(list[Any], results)

    def _is_interrupting_a_commit(self) -> bool:
        return self._committer == threading.get_ident()

    def _connect(self) -> Hub:
        """Threads that come together share one try. After a failure, the next call tries again."""
        with self._lock:
            if self._closed:
                raise StoreLost(CLOSED)
            thread = self._thread
            if thread is None or thread.ended.done():
                thread = self._thread = HubThread(self._open_driver, create=self._create)
        hub = self._hub = thread.opened.result()
        return hub

    def _let_go(self) -> HubThread | None:
        """Part from the thread, so that any later call connects anew."""
        thread, self._thread, self._hub = self._thread, None, None
        return thread


_links: weakref.WeakSet[OwningLink] = weakref.WeakSet()
_inherited: list[object] = []


def _start_afresh_in_child() -> None:
    """A forked child has none of its parent's threads, and must not use their connections."""
    for link in _links:
        _inherited.append(link._let_go())  # Collecting it would run code of the parent's tasks.
        link._lock, link._committing = threading.Lock(), threading.Lock()
        link._calls, link._committer = set(), None


@atexit.register
def _close_idle_links() -> None:
    """Tidy SQLite's log away, and send the last wakeups. No job depends on either."""
    notice_fork()
    idle = [link for link in _links if not (link._calls or link._committer)]
    threads = [thread for link in idle if (thread := link._let_go())]
    for thread in threads:
        thread.stop()
    concurrent.futures.wait([thread.ended for thread in threads], _SECONDS_TO_CLOSE_AT_EXIT)


after_fork_from_c(_start_afresh_in_child)
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_start_afresh_in_child)
