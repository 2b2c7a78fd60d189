"""The loops that store what running attempts report, and the history of those that have ended."""

import math
from functools import partial

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.work import Report
from actors.store.history.recorder import HistoryRecorder
from actors.store.jobs import reports
from actors.worker.attempts.outbox import Outbox, Outboxes
from actors.worker.maintenance.chores import Chores

_HISTORY_SECONDS = 1.0
_BYTES_AT_ONCE = 4 * 2**20
# The rests after urgent reports and after routine ones: the shortest, and the longest.
_URGENT_REST, _ROUTINE_REST = (0.002, 0.05), (0.2, 5.0)


@enable_ki_protection
async def store_reports(chores: Chores, outboxes: Outboxes) -> None:
    """A report that comes alone is stored at once, and those of a busy worker share commits.

    Streams get about half of the store's time at most, and jobs that flood their logs a fifth.
    """
    routine_at = -math.inf
    while True:
        await outboxes.news.wait(routine_at - trio.current_time() if outboxes.routine else math.inf)
        began = trio.current_time()
        routine = _take_all(outboxes.routine) if began >= routine_at else set()
        await _store(chores, _take_all(outboxes.urgent) | routine, routine)
        took = trio.current_time() - began
        if routine:
            routine_at = trio.current_time() + _within(_ROUTINE_REST, 4 * took)
        await chores.clock.pace(_within(_URGENT_REST, took))


def _take_all(outboxes: set[Outbox]) -> set[Outbox]:
    """Other threads may be adding to them."""
    taken = outboxes.copy()
    outboxes -= taken
    return taken


def _within(bounds: tuple[float, float], seconds: float) -> float:
    return min(max(seconds, bounds[0]), bounds[1])


async def _store(chores: Chores, waiting: set[Outbox], routine: set[Outbox]) -> None:
    while waiting:
        batch: dict[Outbox, Report] = {}
        size = 0
        while waiting and size < _BYTES_AT_ONCE:
            outbox = waiting.pop()
            if report := outbox.report(urgent_only=outbox not in routine, most=_BYTES_AT_ONCE):
                batch[outbox] = report
                size += report.size()
        if batch:
            locked = await chores.write_at_once(reports.store_unless_locked, list(batch.values()))
            for outbox, report in batch.items():
                if report.claim.id in locked:
                    outbox.try_again_later()
                else:
                    outbox.forget(report)


@enable_ki_protection
async def store_history(chores: Chores, recorder: HistoryRecorder) -> None:
    # Each try is a flush of its own, so that a reader's flush does not wait out an outage.
    flush = partial(recorder.flush, partial(chores.call, write=True))
    while True:
        await recorder.wait_for_news()
        await trio.sleep(chores.rest(_HISTORY_SECONDS))
        await chores.patience.retry(flush)
