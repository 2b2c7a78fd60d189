"""Using a hub from outside trio: a thread to run it in, and calls that cross over to it."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import outcome
import trio

from actors.client.links.hub import Hub
from actors.model.errors import ConfigError, StoreLost
from actors.store.drivers.driver import Driver
from actors.store.store import CLOSED, open_store

T = TypeVar("T")

OpenDriver = Callable[[], AbstractAsyncContextManager[Driver]]


class HubThread:
    """Opens a database in a thread with a trio run of its own, and keeps it open until `stop`."""

    def __init__(self, open_driver: OpenDriver, *, create: bool) -> None:
        _refuse_green_threads()
        self.opened: Future[Hub] = _future()
        self.ended: Future[None] = _future()
        self._scope = trio.CancelScope()
        self._token: trio.lowlevel.TrioToken | None = None
        self._stopping = False
        # As a daemon it never delays the process's exit, and nor do the threads that it starts.
        threading.Thread(
            target=self._run, args=(open_driver, create), name="actors-client", daemon=True
        ).start()

    def stop(self) -> None:
        """Begin to close, and return at once. Commits that are under way are finished."""
        self._stopping = True
        if self._token:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._scope.cancel)

    def _run(self, open_driver: OpenDriver, create: bool) -> None:
        ending = outcome.capture(trio.run, self._serve, open_driver, create)
        error = ending.error if isinstance(ending, outcome.Error) else None
        if not self.opened.done():
            self.ended.set_result(None)  # First, so that whoever sees the error can try again.
            self.opened.set_exception(error or StoreLost(CLOSED))
        elif error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)

    async def _serve(self, open_driver: OpenDriver, create: bool) -> None:
        self._token = trio.lowlevel.current_trio_token()
        if self._stopping:  # Then `stop` may have come too early to find the token.
            return
        with self._scope:
            async with (
                open_driver() as driver,
                open_store(driver, create=create) as store,
                (hub := Hub(store)).serving(),
            ):
                self.opened.set_result(hub)
                await trio.sleep_forever()


def _refuse_green_threads() -> None:
    """trio needs real threads and the system's own way to wait for sockets."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent and any(map(gevent.is_module_patched, ("threading", "select"))):
        library = "gevent"
    elif eventlet and any(map(eventlet.is_monkey_patched, ("thread", "select"))):
        library = "eventlet"
    else:
        return
    raise ConfigError(
        f"a client cannot run where {library} has patched the standard library; enqueue with "
        "actors.enqueue_on(connection, calls) or the functions of actors.integrations.django, "
        "which need no client, or serve with threads, as `gunicorn -k gthread` does"
    )


def _future() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()  # So that nobody who waits for it can cancel it.
    return future


class Crossing(Generic[T]):
    """One call of `function(hub)`, made from another thread or event loop than the hub's."""

    __slots__ = ("_context", "_function", "_hub", "_on_done", "_scope", "answer", "is_done")

    def __init__(
        self, hub: Hub, function: Callable[[Hub], Awaitable[T]], on_done: Callable[[], object]
    ) -> None:
        """`on_done` is called once for a call that was started, in any thread."""
        self.answer: outcome.Maybe[T] | None = None
        """Stays None if the call was cancelled in time."""
        self.is_done = False
        self._hub = hub
        self._function = function
        self._on_done = on_done
        self._context = contextvars.copy_context()  # It tells whether a handler is the caller.
        self._scope = trio.CancelScope()

    def start(self) -> None:
        try:
            self._hub.token.run_sync_soon(self.spawn)
        except trio.RunFinishedError:
            self.refuse()

    def cancel(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._hub.token.run_sync_soon(self._scope.cancel)

    def spawn(self) -> None:
        """`start`, in the hub's thread."""
        try:
            trio.lowlevel.spawn_system_task(self._run, name="actors-call", context=self._context)
        except RuntimeError:  # The trio run is ending.
            self.refuse()

    def refuse(self) -> None:
        self.answer = outcome.Error(StoreLost(CLOSED))
        self.is_done = True
        self._on_done()

    async def _run(self) -> None:
        try:
            with self._scope:
                self.answer = outcome.Value(await self._function(self._hub))
        except trio.Cancelled:  # The trio run is ending.
            self.answer = outcome.Error(StoreLost(CLOSED))
        except BaseException as error:
            self.answer = outcome.Error(error)
        self.is_done = True
        self._on_done()
