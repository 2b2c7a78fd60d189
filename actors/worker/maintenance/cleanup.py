"""Loops that delete what is no longer needed: old jobs, spent usage, news and receipts."""

import math
from collections.abc import Callable

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.policy import Retention
from actors.store import declared_tasks, news
from actors.store.drivers.postgres import committed, receipts
from actors.store.jobs import prune, retention
from actors.store.limits import stored
from actors.store.sql.operation import Operation
from actors.worker.maintenance.chores import Chores

_Find = Callable[..., Operation[retention.Found]]

_PACE_SECONDS = 0.05
_TIDY_SECONDS = 5.0
_PRUNE_SECONDS = 60.0
_RECEIPTS_SECONDS = 3600.0
_WAKEUPS_SECONDS = 60.0
_LONGEST_SEARCH = 0.05  # Of one page of jobs to prune. Any more was a stall or an outage.


@enable_ki_protection
async def prune_jobs(chores: Chores, usual: Retention) -> None:
    """Sweep again and again, often enough that jobs outstay their age by little."""
    due_at: dict[tuple[_Find, str | None], float] = {}
    while True:
        own = await chores.read(declared_tasks.read_retentions)
        ages: dict[tuple[_Find, str | None], float] = {
            (retention.find_prunable, task): each.min_age_seconds
            for task, each in [(None, usual), *own.items()]
        }
        if (dead_age := retention.shortest_dead_age(usual, own)) < math.inf:
            ages[retention.find_long_dead, None] = dead_age
        for (find, task), age in ages.items():
            if due_at.get((find, task), -math.inf) <= trio.current_time():
                searching = await _sweep(chores, find, task, usual)
                rest = min(max(age / 10, 0.5), chores.rest(_PRUNE_SECONDS))
                # Passing over many old jobs that must stay takes a small share of the time at most.
                due_at[find, task] = trio.current_time() + max(rest, 50 * searching)
        await trio.sleep_until(min(due_at[each] for each in ages))


async def _sweep(chores: Chores, find: _Find, task: str | None, usual: Retention) -> float:
    """Returns the seconds that it spent on pages with nothing to delete."""
    sweep: retention.Sweep | None = retention.Sweep(task)
    searching = 0.0
    while sweep:
        started = trio.current_time()
        doomed, sweep = await chores.read(find, sweep, usual)
        if sweep and not doomed:
            searching += min(trio.current_time() - started, _LONGEST_SEARCH)
        for batch in prune.batches(doomed):
            await chores.write(prune.delete, batch)
    return searching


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
async def forget_news(chores: Chores) -> None:
    while True:
        bookmark = await chores.read(news.bookmark)
        await trio.sleep(chores.rest(news.KEPT_SECONDS))
        while await chores.read(news.any_before, bookmark):
            await chores.write(news.forget_before, bookmark)
            await chores.clock.pace(_PACE_SECONDS)
