"""`actors worker --processes N`: keeps N worker processes in service.

A worker that dies is started again. One that *retires*, as it does past `--max-jobs` or at a
reload, is replaced at once, and sees its running jobs through beside its successor. Where that is
routine, a spare process waits with the application imported, so that it takes over with no gap.

In a container even a single worker runs under a supervisor, which collects the orphans. The worker
could not: it cannot tell an orphan from a child whose exit code a handler is about to ask for.
So does one with `--listen`, whose probes must be answered whatever its handlers do.
"""

import os
import signal
from collections.abc import AsyncIterable, Mapping, Sequence

import trio

import actors
from actors.backoff import jitter
from actors.cli.exits import Exit
from actors.cli.probes.status import Status
from actors.cli.worker.logs import log
from actors.cli.worker.orphans import adopts_orphans, next_ended_child
from actors.cli.worker.stopping import HURRIED_TIMEOUT, SIGNALS
from actors.cli.worker.supervised import Supervised

_FIRST_DELAY = 0.25
_LONGEST_DELAY = 30.0
# A process that lived this long was not in a crash loop.
_STEADY = 30.0
# Children keep their own deadlines. One that is frozen is killed this much later.
_KILL_MARGIN = 2.0
# For each place. Long jobs keep retired workers alive, which together must not fill the memory.
_MOST_RETIRING = 4


class Supervisor:
    """With `processes=None` it stands in for one worker, and ends when that does.

    `saves` gives the files that have changed, whenever the workers are to be reloaded.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        processes: int | None,
        *,
        keeps_spare: bool = False,
        saves: AsyncIterable[list[str]] | None = None,
    ) -> None:
        self._count = processes or 1
        self._restarts = processes is not None
        self._command = command
        self._environment = environment
        self._keeps_spare = keeps_spare
        self._saves = saves
        self._children: set[Supervised] = set()
        self._spare: Supervised | None = None
        self._last_ready: dict[Supervised, Status] = {}  # Of the one that each is taking over from.
        self._room = trio.Semaphore(self._count * (1 + _MOST_RETIRING) + keeps_spare)
        # Held until a new child is in `_children`, so that it is never taken for an orphan.
        self._spawning = trio.Lock()
        self._stop_requests = 0
        self._started = trio.Event()
        self._news = trio.Event()  # Of a save or a stop, either of which ends a wait to restart.
        self._timeout = HURRIED_TIMEOUT
        self._code: int = Exit.OK

    def statuses(self) -> list[Status]:
        """The latest of each child that is serving. Any thread may ask."""
        children = [] if self._stop_requests else self._children.copy()
        return [status for x in children if (status := x.status or self._last_ready.get(x))]

    async def run(self) -> int:
        """The exit code, once every child has ended."""
        with trio.open_signal_receiver(*SIGNALS) as signals:
            async with actors.unwrapped_nursery() as self._background:
                self._background.start_soon(self._pass_on, signals)
                if adopts_orphans():
                    await self._background.start(self._act_as_init)
                if self._saves:
                    self._background.start_soon(self._reload_at, self._saves)
                async with actors.unwrapped_nursery() as self._following:
                    await self._keep_all()
                self._background.cancel_scope.cancel()
        return self._code

    # Keeping workers in service

    async def _keep_all(self) -> None:
        async with actors.unwrapped_nursery() as keepers:
            # One goes first, so that a mistake is reported once and not N times.
            keepers.start_soon(self._keep_one)
            await self._started.wait()
            for _ in range(self._count - 1):
                keepers.start_soon(self._keep_one)
            if self._keeps_spare and not self._stop_requests:
                self._spare = await self._spawn()
        if self._spare:
            self._spare.retire()
            await self._spare.stop()

    async def _keep_one(self) -> None:
        delay, predecessor = _FIRST_DELAY, None
        while not self._stop_requests:
            began, news = trio.current_time(), self._news
            child = await self._put_in_service(predecessor)
            await child.is_out_of_service.wait()
            if predecessor := child if child.is_retiring else None:
                continue
            pid, code = child.process.pid, await child.process.wait()
            if child.status and child.status.was_drained:
                log.info("process %d was drained, and is not replaced", pid)
                self._code = self._exit_code(code) or self._code
                break
            if self._saves and not child.status and not self._stop_requests:
                log.warning("the worker could not start; waiting for the next save")
                await news.wait()
                continue
            if self._stop_requests or not self._started.is_set() or not self._restarts:
                self._code = self._exit_code(code) or self._code
                await self._request_stop(1)
                break
            if trio.current_time() - began > _STEADY:
                delay = _FIRST_DELAY
            wait, delay = jitter(delay), min(2 * delay, _LONGEST_DELAY)
            log.warning("process %d %s; starting another in %.1f s", pid, child.fate, wait)
            with trio.move_on_after(wait):
                await self._news.wait()
        self._started.set()

    async def _put_in_service(self, predecessor: Supervised | None) -> Supervised:
        spare, self._spare = self._spare, None
        child = spare if spare and spare.process.poll() is None else await self._spawn()
        if predecessor and predecessor.status:  # A handover must not fail a probe.
            self._last_ready[child] = predecessor.status._replace(is_ready=True)
        await child.begin()
        if spare and not self._stop_requests:
            self._spare = await self._spawn()
        return child

    async def _spawn(self) -> Supervised:
        if not self._room.value:
            log.warning("too many retired workers still run jobs; waiting for one of them to end")
        await self._room.acquire()
        async with self._spawning:
            shares_input = not self._restarts
            child = await Supervised.start(
                self._command, self._environment, shares_input=shares_input
            )
            self._children.add(child)
        self._following.start_soon(self._follow, child)
        await child.stop(self._stop_requests)
        return child

    async def _follow(self, child: Supervised) -> None:
        await child.follow(self._note_status)
        self._children.remove(child)
        self._last_ready.pop(child, None)
        self._room.release()
        if child.is_retiring and (code := child.process.returncode):
            if self._stop_requests and child.status:
                self._code = self._exit_code(code) or self._code
            elif child.status:
                log.warning("process %d, which was replaced, %s", child.process.pid, child.fate)

    def _note_status(self, status: Status) -> None:
        self._timeout = status.stop_timeout
        self._started.set()

    def _exit_code(self, code: int) -> int:
        """Ours, for a child that ended with `code` and will not be replaced."""
        if code >= 0:
            return code
        if -code in SIGNALS:  # It had not yet set its handlers, and so had no jobs.
            return Exit.OK
        if self._stop_requests or self._restarts:
            return Exit.FORCED
        return 128 - code  # As a shell or a container runtime would report the worker's death.

    async def _reload_at(self, saves: AsyncIterable[list[str]]) -> None:
        async for files in saves:
            if not self._stop_requests:
                log.info("reloading, since %s changed", ", ".join(files[:3]))
                self._spread_news()
                for child in self._children.copy():
                    child.retire()
                    await child.stop()

    def _spread_news(self) -> None:
        self._news.set()
        if not self._stop_requests:
            self._news = trio.Event()

    # Signals

    async def _pass_on(self, signals: AsyncIterable[int]) -> None:
        async for _ in signals:
            await self._request_stop(self._stop_requests + 1)

    async def _request_stop(self, signals: int) -> None:
        if signals > self._stop_requests:
            timeout = HURRIED_TIMEOUT if self._stop_requests else self._timeout
            self._background.start_soon(self._kill_after, timeout + _KILL_MARGIN)
            self._stop_requests = signals
            self._spread_news()
            for child in self._children.copy():
                await child.stop(signals)

    async def _kill_after(self, seconds: float) -> None:
        await trio.sleep(seconds)
        for child in self._children:
            log.error("process %d missed its deadline; killing it", child.process.pid)
            child.process.kill()

    async def _act_as_init(self, task_status: trio.TaskStatus[None]) -> None:
        """Collect orphans, and pass on the signals that the kernel would drop for process 1."""
        passed_on = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
        with trio.open_signal_receiver(signal.SIGCHLD, *passed_on) as signals:
            task_status.started()
            async for number in signals:
                if number == signal.SIGCHLD:
                    await self._collect_orphans()
                else:
                    for child in self._children:
                        child.process.send_signal(number)

    async def _collect_orphans(self) -> None:
        async with self._spawning:
            while pid := next_ended_child():
                if workers := [x.process for x in self._children if x.process.pid == pid]:
                    await workers[0].wait()  # This keeps the exit code for `_keep_one`.
                else:
                    os.waitpid(pid, 0)
