"""A worker's child processes.

The scheduler sees to it that no more jobs run than there are children. The one exception is a
handler that waits for another job, and lends it its place. That job gets an extra child.
"""

from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import trio

from actors.model.errors import ConfigError
from actors.store.clock import Clock
from actors.support.concurrency import unwrapped_nursery
from actors.tasks.task import AnyTask
from actors.worker.processes import pickling
from actors.worker.processes.environment import Environment
from actors.worker.processes.process import ChildProcess

_SECONDS_TO_EXIT = 2.0


class Pool:
    def __init__(self, tasks: Iterable[AnyTask], size: int) -> None:
        # Each task has a pickle of its own, since loading that imports the user's code.
        self._set_up = pickling.dumps((Environment(), {x.name: _reference(x) for x in tasks}))
        self._size = size
        self._children: set[ChildProcess] = set()
        self._idle: deque[ChildProcess] = deque()  # The next to be used is last.

    async def take(self) -> ChildProcess:
        """A child that has no job. A new one is yet to `get_ready`."""
        while self._idle:
            if (child := self._idle.pop()).is_alive:
                return child
            await self.discard(child)  # It died while idle, which is no job's fault.
        return self._start_child()

    def put_back(self, child: ChildProcess) -> bool:
        """False if there are enough idle ones without it."""
        if is_needed := len(self._idle) < self._size:
            self._idle.append(child)
        return is_needed

    async def discard(self, child: ChildProcess) -> None:
        await child.kill()
        self._children.remove(child)

    def fill(self) -> None:
        while len(self._children) < self._size:
            self._idle.appendleft(self._start_child())

    def _start_child(self) -> ChildProcess:
        self._children.add(child := ChildProcess(self._set_up))
        return child

    async def _start(self) -> None:
        # One goes first, so that a mistake is made, and reported, only once.
        self._idle.append(first := self._start_child())
        await first.get_ready()
        self.fill()
        async with unwrapped_nursery() as nursery:
            for child in self._children - {first}:
                nursery.start_soon(child.get_ready)

    async def _end(self) -> None:
        with trio.CancelScope(shield=True):
            async with unwrapped_nursery() as nursery:
                for child in self._children:
                    nursery.start_soon(child.end, _SECONDS_TO_EXIT)


@asynccontextmanager
async def open_pool(tasks: Iterable[AnyTask], size: int, clock: Clock) -> AsyncIterator[Pool]:
    """Raises `ConfigError` unless the children can import all of the tasks."""
    pool = Pool(tasks, size)
    try:
        with clock.working_outside():
            await pool._start()
        yield pool
    finally:
        with clock.working_outside():
            await pool._end()


def _reference(task: AnyTask) -> bytes:
    try:
        return pickling.dumps(task)
    except Exception as error:
        raise ConfigError(
            f'task {task.name!r} has runs_in="process", but a child process could not import it '
            f"({error}). Define it at the top level of a module, and not in a function or as a "
            'lambda: write `@actors.task(runs_in="process")` above a `def`, with no indent'
        ) from None
