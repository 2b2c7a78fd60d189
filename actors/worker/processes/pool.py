"""A worker's child processes.

The scheduler sees to it that no more jobs run than there are children. The one exception is a
handler that waits for another job, and lends it its place. That job gets an extra child.

A child that is past the bounds of a `Recycle` is replaced between jobs. The pool then has one child
to spare, so that no job waits for a new one's imports.
"""

import logging
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

import trio

from actors.client.waiting import on_stored_elsewhere
from actors.model.errors import ConfigError
from actors.model.recycle import Recycle
from actors.store.clock import Clock
from actors.store.concurrency import unwrapped_nursery
from actors.tasks.task import AnyTask
from actors.worker.lifespan import Lifespan
from actors.worker.processes import pickling
from actors.worker.processes.environment import Environment
from actors.worker.processes.process import ChildProcess
from actors.worker.settings import Settings

logger = logging.getLogger("actors")

_SECONDS_TO_EXIT = 2.0


class Pool:
    def __init__(
        self, tasks: Iterable[AnyTask], settings: Settings, clock: Clock, nursery: trio.Nursery
    ) -> None:
        # Each task has a pickle of its own, since loading that imports the user's code.
        references = {x.name: _reference(x) for x in tasks}
        is_under_run_job = bool(on_stored_elsewhere.get(None))
        self._set_up = pickling.dumps((Environment(), references, is_under_run_job))
        self._recycle = settings.recycle
        self._size = settings.pool_size + (self._recycle != Recycle())
        self._clock = clock
        self._nursery = nursery
        self._children: dict[ChildProcess, Lifespan] = {}
        self._idle: deque[ChildProcess] = deque()  # The next to be used is last.

    async def take(self) -> ChildProcess:
        """A child that has no job. A new one is yet to `get_ready`."""
        while self._idle:
            if (child := self._idle.pop()).is_alive:
                return child
            await self.discard(child)  # It died while idle, which is no job's fault.
        return self._start_child()

    def put_back(self, child: ChildProcess) -> None:
        """After a job. It is ended if it is spent, or if there are enough idle ones without it."""
        lifespan = self._children[child]
        lifespan.jobs_run += 1
        if reason := lifespan.why_it_is_over():
            logger.info("child process %d is replaced, since %s", child.pid, reason)
        elif len(self._idle) < self._size:
            self._idle.append(child)
            return
        del self._children[child]
        self._nursery.start_soon(self._end_child, child)
        with suppress(OSError):  # The next job will try again, and report it.
            self.fill()

    async def discard(self, child: ChildProcess) -> None:
        await child.kill()
        del self._children[child]

    def fill(self) -> None:
        while len(self._children) < self._size:
            self._idle.appendleft(self._start_child())

    def _start_child(self) -> ChildProcess:
        child = ChildProcess(self._set_up)
        self._children[child] = Lifespan(self._recycle, child.pid)
        return child

    async def _start(self) -> None:
        # One goes first, so that a mistake is made, and reported, only once.
        self._idle.append(first := self._start_child())
        await first.get_ready()
        self.fill()
        async with unwrapped_nursery() as nursery:
            for child in self._children.keys() - {first}:
                nursery.start_soon(child.get_ready)

    async def _end_child(self, child: ChildProcess) -> None:
        with trio.CancelScope(shield=True), self._clock.working_outside():
            await child.end(_SECONDS_TO_EXIT)


@asynccontextmanager
async def open_pool(
    tasks: Iterable[AnyTask], settings: Settings, clock: Clock
) -> AsyncIterator[Pool]:
    """Raises `ConfigError` unless the children can import all of the tasks."""
    async with unwrapped_nursery() as nursery:
        pool = Pool(tasks, settings, clock, nursery)
        try:
            with clock.working_outside():
                await pool._start()
            yield pool
        finally:
            for child in pool._children:
                nursery.start_soon(pool._end_child, child)


def _reference(task: AnyTask) -> bytes:
    try:
        return pickling.dumps(task)
    except Exception as error:
        raise ConfigError(
            f'task {task.name!r} has runs_in="process", but a child process could not import it '
            f"({error}). Define it at the top level of a module, and not in a function or as a "
            'lambda: write `@actors.task(runs_in="process")` above a `def`, with no indent'
        ) from None
