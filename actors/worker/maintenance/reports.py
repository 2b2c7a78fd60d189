"""Loops that store what running handlers report: progress, true costs and log lines."""

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.logs import NewLines
from actors.store.jobs import logs, progress
from actors.store.limits import corrections
from actors.worker.handlers.attempt import WorkerContext
from actors.worker.handlers.logs import LogBuffer
from actors.worker.maintenance.chores import Chores

_PACE_SECONDS = 0.05
_PROGRESS_SECONDS = 0.2
_LOGS_SECONDS = 0.2
_LOGS_BYTES = 4 * 2**20  # In one transaction.
_LONGEST_LOGS_SECONDS = 5.0


@enable_ki_protection
async def store_progress(chores: Chores, context: WorkerContext) -> None:
    while True:
        await context.progress_reported.wait()
        await _store_latest_progress(chores, context)
        await trio.sleep(_PROGRESS_SECONDS)


async def _store_latest_progress(chores: Chores, context: WorkerContext) -> None:
    reporting = context.with_new_progress
    attempts = [reporting.pop() for _ in range(len(reporting))]
    # The outcome of an attempt that has returned carries its last report.
    if reports := [
        (job, x.progress)
        for x in attempts
        if x.progress and not x.has_returned
        for job in x.claim.jobs()
    ]:
        written = await chores.write(progress.store_unless_locked, reports)
        for attempt in attempts:
            if attempt.claim.id not in written and not attempt.has_returned:
                context.note_progress(attempt)


@enable_ki_protection
async def store_costs(chores: Chores, context: WorkerContext) -> None:
    while True:
        await context.costs_reported.wait()
        await trio.sleep(_PACE_SECONDS)  # Most jobs end at once, and their outcomes say it.
        reporting = context.with_new_costs
        attempts = [reporting.pop() for _ in range(len(reporting))]
        if reports := [(x.claim, x.costs) for x in attempts if not x.has_returned]:
            await chores.write(corrections.correct_costs, reports)


@enable_ki_protection
async def store_logs(chores: Chores, context: WorkerContext) -> None:
    took = 0.0
    while True:
        await context.lines_logged.wait()
        # A job that ends meanwhile sends its lines with its outcome. And jobs that flood their
        # logs get about a fifth of the store's time, unless there was an outage.
        await trio.sleep(min(max(_LOGS_SECONDS, 4 * took), _LONGEST_LOGS_SECONDS))
        started = trio.current_time()
        await _store_new_lines(chores, context)
        took = trio.current_time() - started


async def _store_new_lines(chores: Chores, context: WorkerContext) -> None:
    waiting = context.with_new_lines.copy()
    while waiting:
        batch: dict[LogBuffer, NewLines] = {}
        size = 0
        while waiting and size < _LOGS_BYTES:
            context.with_new_lines.discard(buffer := waiting.pop())
            if lines := buffer.unstored():
                batch[buffer] = lines
                size += lines.size()
        if batch:
            stored = await chores.write(logs.store_unless_locked, list(batch.values()))
            for buffer, lines in batch.items():
                if stored.tokens.get(lines.job_id) == lines.token:
                    buffer.forget(lines)
                elif lines.job_id in stored.locked:
                    context.note_lines(buffer)
