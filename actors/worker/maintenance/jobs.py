"""Loops that move jobs on, or notice that they cannot: rescues, cancels and timers."""

import logging
from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.outages import OutageTracker
from actors.model.validation import printable
from actors.store import inbox, rescue, rewind, timers, workers
from actors.store.concurrency import unwrapped_nursery
from actors.store.sql.operation import Operation
from actors.store.wakeups import Topic
from actors.worker.attempts.state import WorkerContext
from actors.worker.maintenance.chores import Chores
from actors.worker.messages import Cancelled
from actors.worker.settings import beat_for

logger = logging.getLogger("actors")

_POLL_SECONDS = 1.0
_PACE_SECONDS = 0.05
_CANCEL_SECONDS = 0.005
_UNSERVED_SECONDS = 5.0
_SMALLEST_STEP = 1.0


@enable_ki_protection
async def rescue_jobs(chores: Chores, outages: OutageTracker) -> None:
    async def take_jobs_of(worker: rescue.Silent) -> rescue.Rescued | None:
        # Asked afresh at each try, since the store may go away in between.
        healthy_for = outages.unbroken_for(worker.lease, chores.clock.now())
        return await chores.lease.call(rescue.rescue, worker.id, healthy_for)

    found_at: dict[rescue.Silent, float] = {}
    is_to_sweep = True
    while True:
        silent, now = await chores.read(rescue.find_silent), trio.current_time()
        found_at = {worker: found_at.get(worker, now) for worker in silent}
        for worker, since in found_at.items():
            # When the clock steps, every worker looks silent until its next beat.
            is_sure = worker.is_dead or now - since >= 2 * beat_for(worker.lease)
            if is_sure and (rescued := await chores.unless_locked(take_jobs_of, worker)):
                is_to_sweep, name = True, printable(rescued.worker_name)
                logger.warning("worker %s went silent; rescued %d jobs", name, rescued.jobs)
        if is_to_sweep:
            chores.store.driver.presence.sweep(await chores.read(rescue.find_instances))
            is_to_sweep = False
        await trio.sleep(chores.clock.poll_interval(chores.settings.beat))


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
    async with unwrapped_nursery() as nursery:
        nursery.start_soon(_follow_the_clock, chores)
        await _fire_due_timers(chores)


async def _fire_due_timers(chores: Chores) -> None:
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
async def _follow_the_clock(chores: Chores) -> None:
    """Notice when it steps back, or has done so while no worker ran."""
    clock = chores.clock
    offset = clock.date() - clock.now()
    has_stepped = await chores.read(rewind.has_job_from_the_future)
    while True:
        if has_stepped:
            await chores.write(rewind.rewind)
        await trio.sleep(clock.poll_interval(_POLL_SECONDS / 2))
        before, offset = offset, clock.date() - clock.now()
        has_stepped = offset < before - _SMALLEST_STEP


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
        for task in await chores.read(inbox.find_unknown_tasks):
            if ("", task) not in warned_of:
                warned_of.add(("", task))
                logger.warning("no worker knows task %s, which has inbox rows", printable(task))
        await trio.sleep(chores.clock.poll_interval(_UNSERVED_SECONDS))
