"""Small loops that every worker runs. Each is safe beside its twins, so there is no leader."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.errors import Contended
from actors.model.logs import NewLines
from actors.model.outages import OutageTracker
from actors.model.schedules import Definition
from actors.model.validation import printable
from actors.store import workers
from actors.store.drivers.postgres import receipts
from actors.store.jobs import logs, progress, prune, timers
from actors.store.limits import corrections, key_news, stored
from actors.store.retry import Patience
from actors.store.sql.operation import Operation
from actors.store.wakeups import Topic
from actors.worker.handlers.attempt import WorkerContext
from actors.worker.handlers.logs import LogBuffer
from actors.worker.lease import Lease
from actors.worker.limit_watch import LimitWatch
from actors.worker.messages import Cancelled
from actors.worker.settings import Settings
from actors.worker.ticker import Ticker

T = TypeVar("T")

logger = logging.getLogger("actors")

_POLL_SECONDS = 1.0
_PACE_SECONDS = 0.05
_CANCEL_SECONDS = 0.005
_PROGRESS_SECONDS = 0.2
_LOGS_SECONDS = 0.2
_LOGS_BYTES = 4 * 2**20  # In one transaction.
_TIDY_SECONDS = 5.0
_PRUNE_SECONDS = 60.0
_LONGEST_REST = 3600.0
_LONGEST_SEARCH = 0.05  # Of one page of jobs to prune. Any more was a stall or an outage.


class Maintenance:
    def __init__(
        self,
        lease: Lease,
        settings: Settings,
        context: WorkerContext,
        outages: OutageTracker,
        has_jobs: Callable[[], bool],
    ) -> None:
        self._lease = lease
        self._store = lease.store
        self._clock = lease.store.clock
        self._settings = settings
        self._context = context
        self._outages = outages
        self._has_jobs = has_jobs
        self._patience = Patience(longest_wait=settings.beat)
        # Chores take turns on one connection. Rescues wait for none of them.
        self._turn = trio.Lock()

    def start(
        self, nursery: trio.Nursery, schedules: Mapping[str, Definition], limit_watch: LimitWatch
    ) -> None:
        nursery.start_soon(self._rescue_jobs)
        nursery.start_soon(self._find_cancels)
        nursery.start_soon(self._fire_timers)
        nursery.start_soon(self._store_progress)
        nursery.start_soon(self._store_logs)
        nursery.start_soon(self._store_costs)
        nursery.start_soon(self._forget_key_news)
        nursery.start_soon(limit_watch.run, self._read, self._write)
        retention = self._settings.retention
        min_age, dead_max_age = retention.min_age_seconds, retention.dead_max_age_seconds
        nursery.start_soon(self._prune, min_age, prune.find_prunable, retention.keep, min_age)
        if dead_max_age is not None:
            nursery.start_soon(
                self._prune, dead_max_age, prune.find_long_dead, dead_max_age, min_age
            )
        nursery.start_soon(self._tidy)
        nursery.start_soon(self._warn_of_unserved_jobs)
        nursery.start_soon(Ticker(self._store, self._call, self._patience, schedules).run)

    async def _call(self, operation: Callable[..., Operation[T]], *args: Any, write: bool) -> T:
        async with self._turn:
            return await self._lease.call(operation, *args, write=write)

    async def _read(self, operation: Callable[..., Operation[T]], *args: Any) -> T:
        return await self._patience.retry(lambda: self._call(operation, *args, write=False))

    async def _write(self, operation: Callable[..., Operation[T]], *args: Any) -> T:
        return await self._patience.retry(lambda: self._call(operation, *args, write=True))

    async def _unless_locked(self, call: Callable[..., Awaitable[T]], *args: Any) -> T | None:
        """Leave work for the next round if another transaction has its rows, and go on."""

        async def try_once() -> T | None:
            with suppress(Contended):
                return await call(*args)
            return None

        return await self._patience.retry(try_once)

    def _rest(self, seconds: float) -> float:
        """For chores that have to be done now and then, even where nothing polls."""
        return min(self._clock.poll_interval(seconds), _LONGEST_REST)

    @enable_ki_protection
    async def _rescue_jobs(self) -> None:
        async def rescue(worker_id: int, lease: float) -> workers.Rescued | None:
            # Asked afresh at each try, since the store may go away in between.
            healthy_for = self._outages.unbroken_for(lease, self._clock.now())
            return await self._lease.call(workers.rescue, worker_id, healthy_for)

        while True:
            await trio.sleep(self._clock.poll_interval(self._settings.beat))
            for worker_id, lease in (await self._read(workers.find_silent)).items():
                if rescued := await self._unless_locked(rescue, worker_id, lease):
                    name = printable(rescued.worker_name)
                    logger.warning("worker %s went silent; rescued %d jobs", name, rescued.jobs)

    @enable_ki_protection
    async def _find_cancels(self) -> None:
        last_found: frozenset[workers.AttemptId] = frozenset()
        with self._store.wakeups.listen(Topic.CANCEL) as wakeup:
            while True:
                # A claim may be on its way to the scheduler, so news counts even with no jobs.
                has_news = await wakeup.wait(self._clock.poll_interval(_POLL_SECONDS))
                if has_news or self._has_jobs():
                    await self._clock.pace(_CANCEL_SECONDS)
                    if (found := await self._read(workers.find_cancelled)) != last_found:
                        self._context.tell_scheduler(Cancelled(last_found := found))
                    await self._clock.pace(_PACE_SECONDS)

    @enable_ki_protection
    async def _fire_timers(self) -> None:
        def do(chore: Callable[..., Operation[bool]]) -> Awaitable[bool]:
            return self._call(chore, write=True)

        with self._store.wakeups.listen(Topic.TIMER) as wakeup:
            while True:
                wakeup.take_news()
                waits = await self._read(timers.time_to_next)
                due = [chore for chore, wait in zip(timers.CHORES, waits, strict=True) if wait <= 0]
                if any([await self._unless_locked(do, chore) for chore in due]):
                    continue
                # Rounding can leave a wait too short to move the clock.
                wait = min(max(each, 1e-6) if each > 0 else _PACE_SECONDS for each in waits)
                look_at = self._clock.now() + min(wait, self._clock.poll_interval(_POLL_SECONDS))
                await self._clock.pace(min(max(wait, 0.002), _PACE_SECONDS))
                with self._clock.move_on_at(look_at):
                    await wakeup.wait()

    @enable_ki_protection
    async def _store_progress(self) -> None:
        while True:
            await self._context.progress_reported.wait()
            await self._store_latest_progress()
            await trio.sleep(_PROGRESS_SECONDS)

    async def _store_latest_progress(self) -> None:
        reporting = self._context.with_new_progress
        attempts = [reporting.pop() for _ in range(len(reporting))]
        # The outcome of an attempt that has returned carries its last report.
        if reports := [
            (job, x.progress)
            for x in attempts
            if x.progress and not x.has_returned
            for job in x.claim.jobs()
        ]:
            written = await self._write(progress.store_unless_locked, reports)
            for attempt in attempts:
                if attempt.claim.id not in written and not attempt.has_returned:
                    self._context.note_progress(attempt)

    @enable_ki_protection
    async def _store_costs(self) -> None:
        while True:
            await self._context.costs_reported.wait()
            await trio.sleep(_PACE_SECONDS)  # Most jobs end at once, and their outcomes say it.
            reporting = self._context.with_new_costs
            attempts = [reporting.pop() for _ in range(len(reporting))]
            if reports := [(x.claim, x.costs) for x in attempts if not x.has_returned]:
                await self._write(corrections.correct_costs, reports)

    @enable_ki_protection
    async def _forget_key_news(self) -> None:
        while True:
            bookmark = await self._read(key_news.bookmark)
            await trio.sleep(self._rest(key_news.KEPT_SECONDS))
            while await self._read(key_news.any_before, bookmark):
                await self._write(key_news.forget_before, bookmark)
                await self._clock.pace(_PACE_SECONDS)

    @enable_ki_protection
    async def _store_logs(self) -> None:
        took = 0.0
        while True:
            await self._context.lines_logged.wait()
            # A job that ends meanwhile sends its lines with its outcome. And jobs that flood their
            # logs get about a fifth of the store's time, unless there was an outage.
            await trio.sleep(min(max(_LOGS_SECONDS, 4 * took), _TIDY_SECONDS))
            started = trio.current_time()
            await self._store_new_lines()
            took = trio.current_time() - started

    async def _store_new_lines(self) -> None:
        waiting = self._context.with_new_lines.copy()
        while waiting:
            batch: dict[LogBuffer, NewLines] = {}
            size = 0
            while waiting and size < _LOGS_BYTES:
                self._context.with_new_lines.discard(buffer := waiting.pop())
                if lines := buffer.unstored():
                    batch[buffer] = lines
                    size += lines.size()
            if batch:
                stored = await self._write(logs.store_unless_locked, list(batch.values()))
                for buffer, lines in batch.items():
                    if stored.tokens.get(lines.job_id) == lines.token:
                        buffer.forget(lines)
                    elif lines.job_id in stored.locked:
                        self._context.note_lines(buffer)

    @enable_ki_protection
    async def _prune(
        self, age: float, find: Callable[..., Operation[prune.Doomed]], *bounds: float
    ) -> None:
        """Sweep again and again, often enough that jobs outstay `age` by little."""
        while True:
            sweep: prune.Sweep | None = prune.Sweep()
            searching = 0.0
            while sweep:
                started = trio.current_time()
                doomed = await self._read(find, sweep, *bounds)
                if doomed.resume and not doomed.jobs:
                    searching += min(trio.current_time() - started, _LONGEST_SEARCH)
                for batch in prune.batches(doomed):
                    await self._write(prune.delete, batch)
                sweep = doomed.resume
            rest = min(max(age / 10, 0.5), self._rest(_PRUNE_SECONDS))
            # Passing over many old jobs that must stay takes a small share of the time at most.
            await trio.sleep(max(rest, 50 * searching))

    @enable_ki_protection
    async def _tidy(self) -> None:
        receipts_due_at = trio.current_time()
        while True:
            await trio.sleep(self._rest(_TIDY_SECONDS))
            while await self._read(stored.any_idle) and await self._write(stored.forget_idle, 2000):
                pass
            if await self._read(prune.counts_need_tidying):
                await self._write(prune.tidy_counts)
            if trio.current_time() >= receipts_due_at:
                receipts_due_at = trio.current_time() + _LONGEST_REST
                await self._write(receipts.delete_expired)

    @enable_ki_protection
    async def _warn_of_unserved_jobs(self) -> None:
        """Once for each lane. A misspelt or renamed task would otherwise wait in silence."""
        warned_of: set[tuple[str, str]] = set()
        # Workers that start together need a moment to see each other.
        await trio.sleep(self._clock.poll_interval(_POLL_SECONDS))
        while True:
            for queue, task, jobs in await self._read(workers.find_unserved):
                if (queue, task) not in warned_of:
                    warned_of.add((queue, task))
                    logger.warning(
                        "no worker serves task %s in queue %s, which has %d jobs waiting",
                        printable(task),
                        printable(queue),
                        jobs,
                    )
            await trio.sleep(self._clock.poll_interval(_TIDY_SECONDS))
