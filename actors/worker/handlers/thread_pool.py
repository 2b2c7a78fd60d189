"""A pool whose threads take job after job, and in which a job that blocks delays no other.

Waking a thread costs more than a short job. So one thread runs the queue down by itself, and hands
all the results back at once. But it cannot know whether its next job will block. So before each
one, if anything else is waiting, it makes sure that one more thread is on its way. That thread gets
the GIL when the first one blocks, and does the same. If nothing blocks, it finds nothing to do.
"""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

import trio

Job = TypeVar("Job")
Result = TypeVar("Result")

logger = logging.getLogger("actors")

_IDLE_SECONDS = 10.0
_RETRY_SECONDS = 0.1

# All the pools of a process compete for one GIL, so these two are not any one pool's.
growth_listeners: set[Callable[[], None]] = set()
"""Every new thread calls these before it takes a job."""
_threads: set[int] = set()


@contextlib.contextmanager
def _counted() -> Iterator[None]:
    _threads.add(threading.get_ident())
    try:
        for listener in list(growth_listeners):
            listener()
        yield
    finally:
        _threads.remove(threading.get_ident())


def count_threads() -> int:
    return len(_threads)


class ThreadPool(Generic[Job, Result]):
    def __init__(
        self,
        open_thread: Callable[[], AbstractContextManager[Callable[[Job], tuple[Result, bool]]]],
        on_results: Callable[[list[Result]], None],
    ) -> None:
        """`open_thread` gives each thread the function that runs a job in it.

        That returns the result, and whether the thread is fit for another job. `on_results` is
        called on the event loop.
        """
        self._open_thread = open_thread
        self._on_results = on_results
        self._token = trio.lowlevel.current_trio_token()
        self._jobs: deque[Job] = deque()
        self._results: deque[Result] = deque()
        self._idle: list[threading.Lock] = []  # Each idle thread waits to acquire its own.
        # Races over these two flags can only wake a thread, or the loop, for nothing.
        self._helper_on_its_way = False
        self._results_on_their_way = False
        self._closed = False
        self._has_complained = False

    def submit(self, jobs: Iterable[Job]) -> None:
        self._jobs.extend(jobs)
        if not self._helper_on_its_way:
            self._call_helper()

    def close(self) -> list[Job]:
        """Let the threads end, without waiting for them. Returns the jobs that none has taken."""
        self._closed, left = True, []
        with contextlib.suppress(IndexError):
            while True:
                left.append(self._jobs.popleft())
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().release()
        return left

    def _call_helper(self) -> None:
        self._helper_on_its_way = True
        try:
            self._idle.pop().release()
        except IndexError:
            self._start_thread()

    def _start_thread(self) -> None:
        try:
            threading.Thread(target=self._serve, name="actors-handler", daemon=True).start()
        except RuntimeError as error:  # The system's limit, which other programs may have reached.
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(trio.lowlevel.spawn_system_task, self._call_helper_later)
            if not self._has_complained:
                self._has_complained = True
                logger.error("a handler has to wait: %s; lower the worker's concurrency", error)

    async def _call_helper_later(self) -> None:
        await trio.sleep(_RETRY_SECONDS)
        self._helper_on_its_way = False
        if self._jobs or self._results:
            self._call_helper()

    def _serve(self) -> None:
        idle = threading.Lock()
        idle.acquire()
        with _counted(), self._open_thread() as run:
            while True:
                self._helper_on_its_way = False
                self._hand_back()  # For a thread that has blocked since it finished these.
                is_fit = self._run_queue_down(run)
                if not is_fit or self._closed:
                    break
                self._idle.append(idle)
                self._hand_back()
                if not self._wait_to_be_called(idle):
                    break
            self._hand_back()
            if self._jobs and not self._helper_on_its_way:
                self._call_helper()

    def _run_queue_down(self, run: Callable[[Job], tuple[Result, bool]]) -> bool:
        jobs, results = self._jobs, self._results
        while True:
            try:
                job = jobs.popleft()
            except IndexError:
                return True
            if not self._helper_on_its_way and (jobs or results):
                self._call_helper()
            result, is_fit = run(job)
            results.append(result)
            if not is_fit:
                return False

    def _wait_to_be_called(self, idle: threading.Lock) -> bool:
        if idle.acquire(timeout=_IDLE_SECONDS):
            return True
        try:
            self._idle.remove(idle)
        except ValueError:  # It was called just then.
            return idle.acquire()
        return False

    def _hand_back(self) -> None:
        if self._results and not self._results_on_their_way:
            self._results_on_their_way = True
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._deliver)

    def _deliver(self) -> None:
        self._results_on_their_way = False
        if results := [self._results.popleft() for _ in range(len(self._results))]:
            self._on_results(results)
