"""Loops that move jobs on, or notice that they cannot: rescues, cancels and timers."""

import logging
from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.outages import OutageTracker
from actors.model.validation import printable
from actors.store import workers
from actors.store.jobs import timers
from actors.store.sql.operation import Operation
from actors.store.wakeups import Topic
from actors.worker.handlers.attempt import WorkerContext
from actors.worker.maintenance.chores import Chores
from actors.worker.messages import Cancelled
from actors.worker.settings import Settings

logger = logging.getLogger("actors")

_POLL_SECONDS = 1.0
_PACE_SECONDS = 0.05
_CANCEL_SECONDS = 0.005
_UNSERVED_SECONDS = 5.0


@enable_ki_protection
async def rescue_jobs(chores: Chores, settings: Settings, outages: OutageTracker) -> None:
    lock_waits = chores.store.driver.lock_waits

    async def rescue(worker_id: int, lease: float) -> workers.Rescued | None:
        if lock_waits.has_waited_within(worker_id, lease):
            return None
        # Asked afresh at each try, since the store may go away in between.
        healthy_for = outages.unbroken_for(lease, chores.clock.now())
        return await chores.lease.call(workers.rescue, worker_id, healthy_for)

    while True:
        await trio.sleep(chores.clock.poll_interval(settings.beat))
        for worker_id, lease in (await chores.read(workers.find_silent)).items():
            if rescued := await chores.unless_locked(rescue, worker_id, lease):
                lock_waits.forget(worker_id)
                name = printable(rescued.worker_name)
                logger.warning("worker %s went silent; rescued %d jobs", name, rescued.jobs)


@enable_ki_protection
async def find_cancels(
    chores: Chores, context: WorkerContext, has_jobs: Callable[[], bool]
) -> None:
    last_found: frozenset[workers.AttemptId] = frozenset()
    with chores.store.wakeups.listen(Topic.CANCEL) as wakeup:
        while True:
            # A claim may be on its way to the scheduler, so news counts even with no jobs.
            has_news = await wakeup.wait(chores.clock.poll_interval(_POLL_SECONDS))
            if has_news or has_jobs():
                await chores.clock.pace(_CANCEL_SECONDS)
                if (found := await chores.read(workers.find_cancelled)) != last_found:
                    context.tell_scheduler(Cancelled(last_found := found))
                await chores.clock.pace(_PACE_SECONDS)


@enable_ki_protection
async def fire_timers(chores: Chores) -> None:
    def do(chore: Callable[..., Operation[bool]]) -> Awaitable[bool]:
        return chores.call(chore, write=True)

    with chores.store.wakeups.listen(Topic.TIMER) as wakeup:
        while True:
            wakeup.take_news()
            waits = await chores.read(timers.time_to_next)
            due = [chore for chore, wait in zip(timers.CHORES, waits, strict=True) if wait <= 0]
            if any([await chores.unless_locked(do, chore) for chore in due]):
                continue
            # Rounding can leave a wait too short to move the clock.
            wait = min(max(each, 1e-6) if each > 0 else _PACE_SECONDS for each in waits)
            look_at = chores.clock.now() + min(wait, chores.clock.poll_interval(_POLL_SECONDS))
            await chores.clock.pace(min(max(wait, 0.002), _PACE_SECONDS))
            with chores.clock.move_on_at(look_at):
                await wakeup.wait()


@enable_ki_protection
async def warn_of_unserved_jobs(chores: Chores) -> None:
    """Once for each lane. A misspelt or renamed task would otherwise wait in silence."""
    warned_of: set[tuple[str, str]] = set()
    # Workers that start together need a moment to see each other.
    await trio.sleep(chores.clock.poll_interval(_POLL_SECONDS))
    while True:
        for queue, task, jobs in await chores.read(workers.find_unserved):
            if (queue, task) not in warned_of:
                warned_of.add((queue, task))
                logger.warning(
                    "no worker serves task %s in queue %s, which has %d jobs waiting",
                    printable(task),
                    printable(queue),
                    jobs,
                )
        await trio.sleep(chores.clock.poll_interval(_UNSERVED_SECONDS))
