"""Loops that delete what is no longer needed, and fold together what was appended."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.policy import Retention
from actors.store import declared_tasks, news
from actors.store.drivers.postgres import committed, receipts
from actors.store.history import deaths, periods
from actors.store.jobs import prune, retention
from actors.store.limits import stored
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.worker.maintenance.chores import Chores

_Find = Callable[..., Operation[retention.Found]]

_PACE_SECONDS = 0.05
_TIDY_SECONDS = 5.0
_PRUNE_SECONDS = 60.0
_LONGEST_SEARCH = 0.05  # Of one page of jobs to prune. Any more was a stall or an outage.


class Tidying(NamedTuple):
    seconds: float
    operation: Callable[[Transaction], Operation[bool | None]]
    """Returns whether there may be more to do."""
    is_needed: Callable[[Transaction], Operation[bool]] | None = None
    """A read, which spares an idle worker the write."""


TIDYINGS = [
    Tidying(_TIDY_SECONDS, functools.partial(stored.forget_idle, limit=2000), stored.any_idle),
    Tidying(_TIDY_SECONDS, prune.tidy_counts, prune.counts_need_tidying),
    Tidying(periods.FOLD_SECONDS, periods.fold, periods.needs_folding),
    Tidying(periods.FOLD_SECONDS, deaths.fold_counts, deaths.counts_need_folding),
]
ON_POSTGRES = [Tidying(3600.0, receipts.delete_expired), Tidying(60.0, committed.delete_old)]


@enable_ki_protection
async def tidy(chores: Chores, tidying: Tidying) -> None:
    seconds, operation, is_needed = tidying
    await trio.sleep(chores.rest(_TIDY_SECONDS))
    while True:
        is_due = not is_needed or await chores.read(is_needed)
        has_more = await chores.write(operation) if is_due else False
        if not has_more:
            await trio.sleep(chores.rest(seconds))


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
async def forget_news(chores: Chores) -> None:
    while True:
        bookmark = await chores.read(news.bookmark)
        await trio.sleep(chores.rest(news.KEPT_SECONDS))
        while await chores.read(news.any_before, bookmark):
            await chores.write(news.forget_before, bookmark)
            await chores.clock.pace(_PACE_SECONDS)
