"""Small loops that every worker runs. Each is safe beside its twins, so there is no leader."""

from collections.abc import Mapping

import trio

from actors.model.outages import OutageTracker
from actors.model.schedules import Definition
from actors.store.history.recorder import Recorder
from actors.store.jobs.prune import find_long_dead, find_prunable
from actors.worker.handlers.attempt import WorkerContext
from actors.worker.lease import Lease
from actors.worker.limit_watch import LimitWatch
from actors.worker.maintenance import cleanup, history, jobs, reports
from actors.worker.maintenance.chores import Chores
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
        nursery.start_soon(limit_watch.run, chores.read, chores.write)

        nursery.start_soon(reports.store_reports, chores, context.outboxes)

        nursery.start_soon(history.store_history, chores, recorder)
        nursery.start_soon(history.fold_history, chores)
        nursery.start_soon(cleanup.tidy, chores)
        nursery.start_soon(cleanup.forget_key_news, chores)
        retention = self._settings.retention
        age, dead_age = retention.min_age_seconds, retention.dead_max_age_seconds
        nursery.start_soon(cleanup.prune_jobs, chores, age, find_prunable, retention.keep, age)
        if dead_age is not None:
            nursery.start_soon(cleanup.prune_jobs, chores, dead_age, find_long_dead, dead_age, age)
