"""A worker inside a program that does not run trio. It runs in the thread of its client's hub."""

import logging
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Unpack

import trio

from actors.client import blocking
from actors.client.client import Client
from actors.client.links.hub import Hub
from actors.client.links.link import Link
from actors.client.methods import Methods
from actors.client.options import Options
from actors.model.errors import ConfigError, StoreLost
from actors.store.drivers.forking import plain_children
from actors.store.store import CLOSED
from actors.tasks.task import AnyTask
from actors.worker.settings import WorkerOptions
from actors.worker.worker import Worker, open_worker

if TYPE_CHECKING:
    from actors.client import aio

logger = logging.getLogger("actors")


class AsyncioWorker(Worker):
    """A running worker. Made by `actors.aio.open_worker`."""

    def __init__(self, worker: Worker, link: Link) -> None:
        super().__init__(worker._runtime)
        self._link = link

    async def wait_stopped(self) -> None:
        """Wait until it has stopped, as after `drain_worker`, and has no job left."""
        await self._link.run(lambda _: Worker.wait_stopped(self))


class BlockingWorker(Worker):
    """A running worker. Made by `actors.blocking.open_worker`."""

    def __init__(self, worker: Worker, link: Link) -> None:
        super().__init__(worker._runtime)
        self._async = AsyncioWorker(worker, link)

    def wait_stopped(self) -> None:  # type: ignore[override]
        """Wait until it has stopped, as after `drain_worker`, and has no job left."""
        blocking.finish(self._async.wait_stopped())


@asynccontextmanager
async def open_asyncio_worker(
    client: "aio.Client", tasks: Iterable[AnyTask], **options: Unpack[WorkerOptions]
) -> AsyncIterator[AsyncioWorker]:
    """`actors.open_worker`, under asyncio. Handlers with `runs_in="asyncio"` run on this loop."""
    import asyncio  # Late, so that a blocking program need not load it.

    from actors.client import aio
    from actors.worker.handlers.in_asyncio import host_loop

    if not isinstance(client, aio.Client):
        raise _wrong_client("aio", client)
    host = _Host(client._options, tasks, options)
    loop = asyncio.get_running_loop()

    async def start(hub: Hub) -> Worker:
        host_loop.set(loop)  # In a copy of the caller's context.
        return await host.start(hub)

    async with host.stopping(client._link):
        yield AsyncioWorker(await client._link.run(start), client._link)


@contextmanager
def open_blocking_worker(
    client: blocking.Client, tasks: Iterable[AnyTask], **options: Unpack[WorkerOptions]
) -> Iterator[BlockingWorker]:
    """`actors.open_worker`, with no event loop. The worker runs in the background."""
    if not isinstance(client, blocking.Client):
        raise _wrong_client("blocking", client)
    host, link = _Host(client._async._options, tasks, options), client._link

    async def start() -> Worker:
        return await link.run(host.start)

    with blocking.block(host.stopping(link)):
        yield BlockingWorker(blocking.finish(start()), link)


def is_idle(worker: Worker) -> bool:
    """Whether none of its handlers can go on until another job does."""
    return worker._runtime.scheduler.slots.all_are_waiting


def _wrong_client(style: str, given: object) -> ConfigError:
    is_client = isinstance(given, Methods | blocking.Client)
    what = "one of another style" if is_client else f"a {type(given).__name__}"
    return ConfigError(
        f"actors.{style}.open_worker takes a client from actors.{style}.open_client, not {what}"
    )


class _Host:
    """Keeps the block of a trio `open_worker` open, in a task of its own."""

    def __init__(
        self, client_options: Options, tasks: Iterable[AnyTask], options: WorkerOptions
    ) -> None:
        self._client_options = client_options
        self._tasks = tasks
        self._options = options
        self._token: trio.lowlevel.TrioToken | None = None
        self._worker: Worker | None = None
        self._error: BaseException | None = None
        self._scope = trio.CancelScope()
        self._has_tried, self._is_leaving, self._has_ended = (trio.Event() for _ in range(3))

    @asynccontextmanager
    async def stopping(self, link: Link) -> AsyncIterator[None]:
        """Stop the worker as this block is left. A cancel or Ctrl-C skips its grace."""
        try:
            try:
                yield
            except Exception:
                if self._token:
                    with suppress(StoreLost):  # It must not hide the block's own error.
                        await link.run(self._wind_down)
                raise
            await link.run(self._wind_down)
        finally:
            if self._token and not self._has_ended.is_set():
                with suppress(trio.RunFinishedError, StoreLost):
                    self._token.run_sync_soon(self._scope.cancel)
                    await link.run(self._wait_out)
        if self._error:
            raise self._error

    # The rest runs in the hub's thread.

    async def start(self, hub: Hub) -> Worker:
        self._token = hub.token
        context = trio.lowlevel.current_task().context.copy()
        trio.lowlevel.spawn_system_task(self._serve, hub, name="actors-worker", context=context)
        await self._has_tried.wait()
        if self._worker is None:
            raise self._error or StoreLost(CLOSED)
        return self._worker

    async def _serve(self, hub: Hub) -> None:
        client = Client(hub.store, self._client_options, hub)
        try:
            with self._scope, plain_children():
                async with open_worker(client, self._tasks, **self._options) as self._worker:
                    self._has_tried.set()
                    with hub.store.clock.running_worker(partial(is_idle, self._worker)):
                        await self._is_leaving.wait()
        except trio.Cancelled:  # The client was closed first.
            pass
        except BaseException as error:
            self._error = error
            if self._worker and not self._is_leaving.is_set():
                # Nothing can break into the program's block, which gets the error at its end.
                logger.error("the worker has failed, and runs no more jobs", exc_info=error)
                self._worker._runtime.drained.set()
        finally:
            self._has_tried.set()
            self._has_ended.set()

    async def _wind_down(self, hub: Hub) -> None:
        self._is_leaving.set()
        await self._has_ended.wait()

    async def _wait_out(self, hub: Hub) -> None:
        with trio.CancelScope(shield=True):
            await self._has_ended.wait()
