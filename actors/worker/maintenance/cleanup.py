"""Loops that delete what is no longer needed: old jobs, spent usage, news and receipts."""

from collections.abc import Callable

import trio
from trio.lowlevel import enable_ki_protection

from actors.store.drivers.postgres import committed, receipts
from actors.store.jobs import prune
from actors.store.limits import key_news, stored
from actors.store.sql.operation import Operation
from actors.worker.maintenance.chores import Chores

_PACE_SECONDS = 0.05
_TIDY_SECONDS = 5.0
_PRUNE_SECONDS = 60.0
_RECEIPTS_SECONDS = 3600.0
_WAKEUPS_SECONDS = 60.0
_LONGEST_SEARCH = 0.05  # Of one page of jobs to prune. Any more was a stall or an outage.


@enable_ki_protection
async def prune_jobs(
    chores: Chores, age: float, find: Callable[..., Operation[prune.Doomed]], *bounds: float
) -> None:
    """Sweep again and again, often enough that jobs outstay `age` by little."""
    while True:
        sweep: prune.Sweep | None = prune.Sweep()
        searching = 0.0
        while sweep:
            started = trio.current_time()
            doomed = await chores.read(find, sweep, *bounds)
            if doomed.resume and not doomed.jobs:
                searching += min(trio.current_time() - started, _LONGEST_SEARCH)
            for batch in prune.batches(doomed):
                await chores.write(prune.delete, batch)
            sweep = doomed.resume
        rest = min(max(age / 10, 0.5), chores.rest(_PRUNE_SECONDS))
        # Passing over many old jobs that must stay takes a small share of the time at most.
        await trio.sleep(max(rest, 50 * searching))


@enable_ki_protection
async def tidy(chores: Chores) -> None:
    receipts_due_at = wakeups_due_at = trio.current_time()
    while True:
        await trio.sleep(chores.rest(_TIDY_SECONDS))
        while await chores.read(stored.any_idle) and await chores.write(stored.forget_idle, 2000):
            pass
        if await chores.read(prune.counts_need_tidying):
            await chores.write(prune.tidy_counts)
        if trio.current_time() >= receipts_due_at:
            receipts_due_at = trio.current_time() + _RECEIPTS_SECONDS
            await chores.write(receipts.delete_expired)
        if trio.current_time() >= wakeups_due_at and chores.store.driver.dialect.concurrent:
            wakeups_due_at = trio.current_time() + _WAKEUPS_SECONDS
            while await chores.write(committed.delete_old):
                pass


@enable_ki_protection
async def forget_key_news(chores: Chores) -> None:
    while True:
        bookmark = await chores.read(key_news.bookmark)
        await trio.sleep(chores.rest(key_news.KEPT_SECONDS))
        while await chores.read(key_news.any_before, bookmark):
            await chores.write(key_news.forget_before, bookmark)
            await chores.clock.pace(_PACE_SECONDS)
