"""Small loops that every worker runs. Each is safe beside its twins, so there is no leader."""

from collections.abc import Mapping

import trio

from actors.model.outages import OutageTracker
from actors.model.schedules import Definition
from actors.tasks.task import AnyTask
from actors.worker.attempts.state import WorkerContext
from actors.worker.maintenance import cleanup, jobs, reports
from actors.worker.maintenance.chores import Chores
from actors.worker.maintenance.inbox import Inbox
from actors.worker.maintenance.inbox_rows import RowReader
from actors.worker.maintenance.reconcile import JobsInHand, reconcile
from actors.worker.maintenance.ticker import Ticker


def start_loops(
    nursery: trio.Nursery,
    chores: Chores,
    context: WorkerContext,
    tasks: Mapping[str, AnyTask],
    schedules: Mapping[str, Definition],
    outages: OutageTracker,
    in_hand: JobsInHand,
) -> None:
    nursery.start_soon(jobs.rescue_jobs, chores, outages)
    nursery.start_soon(reconcile, chores, in_hand, context.tell_scheduler)
    nursery.start_soon(jobs.find_cancels, chores, context, lambda: bool(in_hand.claims))
    nursery.start_soon(jobs.fire_timers, chores)
    nursery.start_soon(jobs.warn_of_unserved_jobs, chores)
    nursery.start_soon(Ticker(chores, schedules).run)
    nursery.start_soon(Inbox(chores, RowReader(tasks, context.codec)).run)
    nursery.start_soon(reports.store_reports, chores, context.outboxes)
    nursery.start_soon(reports.store_history, chores, context.client._hub.recorder)
    nursery.start_soon(cleanup.forget_news, chores)
    nursery.start_soon(cleanup.prune_jobs, chores, chores.settings.retention)
    on_postgres = cleanup.ON_POSTGRES if chores.store.driver.dialect.concurrent else []
    for tidying in (*cleanup.TIDYINGS, *on_postgres):
        nursery.start_soon(cleanup.tidy, chores, tidying)
