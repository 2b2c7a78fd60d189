"""Workers: running a client's jobs."""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Unpack

import trio
from trio.lowlevel import enable_ki_protection

from actors.client import Client
from actors.model.errors import ConfigError, StoreLost
from actors.store.concurrency import unwrapped_nursery
from actors.tasks.task import AnyTask
from actors.worker.settings import WorkerOptions, index_tasks, read_settings
from actors.worker.wiring import Runtime

logger = logging.getLogger("actors")

_SECONDS_TO_NOTICE_A_LOSS = 5.0


class Worker:
    """A running worker. Made by `open_worker`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def id(self) -> int:
        """Its id in snapshots. A worker that has lost its lease carries on under a new one."""
        return self._runtime.lease.worker_id

    @property
    def concurrency(self) -> int:
        return self._runtime.settings.concurrency

    @property
    def lease(self) -> float:
        return self._runtime.settings.lease

    @property
    def grace(self) -> float:
        return self._runtime.settings.grace

    @property
    def running(self) -> int:
        """How many of its slots are in use."""
        return self._runtime.scheduler.slots.in_use

    @property
    def draining(self) -> bool:
        """Whether it has been told to stop, by `drain_worker`, a signal or the end of its block."""
        return self._runtime.drain.has_begun

    @property
    def ready(self) -> bool:
        """Whether it is in touch with the database, and not draining. Any thread may ask."""
        return self._runtime.is_ready

    def stop_claiming(self) -> None:
        """Take no more jobs. It stops once the running ones have ended, however long they take.

        Any thread may call this. A claim that is under way may still bring some.
        """
        self._runtime.drain.begin()
        with suppress(trio.RunFinishedError):
            self._runtime.drain.token.run_sync_soon(self._runtime.stop_claiming)

    async def wait_stopped(self) -> None:
        """Wait until it has stopped, as after `drain_worker`, and has no job left."""
        await self._runtime.drained.wait()


@asynccontextmanager
@enable_ki_protection
async def open_worker(
    client: Client, tasks: Iterable[AnyTask], **options: Unpack[WorkerOptions]
) -> AsyncIterator[Worker]:
    """Run jobs of these tasks for the length of the block.

    Leaving it stops claiming, waits up to `grace`, then cancels the handlers and hands their jobs
    back. A cancel or Ctrl-C skips the wait. Either way the outcomes in hand are written first.

    `drain_worker` stops the worker in the same way, but the block goes on: see `wait_stopped`.
    """
    if not isinstance(client, Client):
        raise ConfigError(
            f"open_worker takes a client, not a {type(client).__name__}; "
            "write `async with open_client(url) as client, open_worker(client, tasks)`"
        )
    settings = read_settings(options)
    runtime = Runtime(client, index_tasks(tasks), settings)
    async with runtime.open_children(), unwrapped_nursery() as nursery:
        await runtime.register()
        nursery.start_soon(_run, runtime, block_ended := trio.Event())
        nursery.start_soon(runtime.leave_a_silent_server)
        try:
            try:
                yield Worker(runtime)
            except Exception:
                # A cancel ends the wait, but must not hide the error.
                with suppress(trio.Cancelled):
                    await runtime.wind_down()
                raise
            await runtime.wind_down()
        finally:
            block_ended.set()
            runtime.interrupt()


@enable_ki_protection
async def _run(runtime: Runtime, block_ended: trio.Event) -> None:
    try:
        await runtime.run()
    except StoreLost as error:
        logger.error("the worker has stopped: %s", error)
        runtime.drained.set()
        # Raising cancels the block. It first gets the chance to meet the error in a call of its
        # own, where it can tell which of its jobs were not stored, and to leave in good order.
        with trio.move_on_after(_SECONDS_TO_NOTICE_A_LOSS):
            await block_ended.wait()
        if not (block_ended.is_set() and runtime.lease.store.has_told_of_loss):
            raise


async def serve_worker(
    client: Client,
    tasks: Iterable[AnyTask],
    *,
    task_status: trio.TaskStatus[Worker] = trio.TASK_STATUS_IGNORED,
    **options: Unpack[WorkerOptions],
) -> None:
    """Run a worker until cancelled or drained. `nursery.start` returns it once it is running."""
    async with open_worker(client, tasks, **options) as worker:
        task_status.started(worker)
        await worker.wait_stopped()
