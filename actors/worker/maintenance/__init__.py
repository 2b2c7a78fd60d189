"""Small loops that every worker runs. Each is safe beside its twins, so there is no leader."""

from collections.abc import Mapping

import trio

from actors.model.outages import OutageTracker
from actors.model.schedules import Definition
from actors.store.history.recorder import Recorder
from actors.tasks.task import AnyTask
from actors.worker.attempts.state import WorkerContext
from actors.worker.lease import Lease
from actors.worker.limit_watch import LimitWatch
from actors.worker.maintenance import cleanup, history, jobs, reports
from actors.worker.maintenance.chores import Chores
from actors.worker.maintenance.inbox import Inbox
from actors.worker.maintenance.inbox_rows import RowReader
from actors.worker.maintenance.reconcile import JobsInHand, reconcile
from actors.worker.maintenance.ticker import Ticker
from actors.worker.settings import Settings


class Maintenance:
    def __init__(
        self,
        lease: Lease,
        settings: Settings,
        context: WorkerContext,
        outages: OutageTracker,
        in_hand: JobsInHand,
    ) -> None:
        self._chores = Chores(lease, settings)
        self._settings = settings
        self._context = context
        self._outages = outages
        self._in_hand = in_hand

    def start(
        self,
        nursery: trio.Nursery,
        tasks: Mapping[str, AnyTask],
        schedules: Mapping[str, Definition],
        limit_watch: LimitWatch,
        recorder: Recorder,
    ) -> None:
        chores, context = self._chores, self._context
        nursery.start_soon(jobs.rescue_jobs, chores, self._settings, self._outages)
        nursery.start_soon(
            reconcile, chores, self._settings.beat, self._in_hand, context.tell_scheduler
        )
        nursery.start_soon(jobs.find_cancels, chores, context, lambda: bool(self._in_hand.claims))
        nursery.start_soon(jobs.fire_timers, chores)
        nursery.start_soon(jobs.warn_of_unserved_jobs, chores)
        nursery.start_soon(Ticker(chores.store, chores.call, chores.patience, schedules).run)
        nursery.start_soon(Inbox(chores, RowReader(tasks, context.codec)).run)
        nursery.start_soon(limit_watch.run, chores.read, chores.write)

        nursery.start_soon(reports.store_reports, chores, context.outboxes)

        nursery.start_soon(history.store_history, chores, recorder)
        nursery.start_soon(history.fold_history, chores)
        nursery.start_soon(cleanup.tidy, chores)
        nursery.start_soon(cleanup.forget_news, chores)
        nursery.start_soon(cleanup.prune_jobs, chores, self._settings.retention)
