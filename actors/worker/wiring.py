"""One worker: its actors, the channels between them, and the order in which they stop.

     rate limiter --allowances--> scheduler --claimed--> dispatcher --outcomes--> finalizer
          ^-----------holds-----------'  ^------------------freed--------------------'

Stopping the scheduler closes `claimed` and `holds`. Each actor ends when its input has closed and
its work is done, and closes its own output. Maintenance goes on until the last outcome is written.
"""

import logging
import os
import socket
from collections.abc import Mapping
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.limiter import Scope
from actors.model.validation import MAX_SECONDS
from actors.model.work import Claim, Outcome
from actors.store import workers
from actors.store.jobs import timers
from actors.store.sql.dialects import Operation
from actors.store.transaction import Transaction
from actors.tasks.call import prepare
from actors.tasks.task import AnyTask
from actors.worker.dispatcher import SERVER_SLICE_SECONDS, SLICE_SECONDS, Dispatcher
from actors.worker.finalizer import Finalizer
from actors.worker.handlers.attempt import Attempts
from actors.worker.handlers.context import WorkerContext
from actors.worker.lease import Lease
from actors.worker.maintenance import Maintenance
from actors.worker.messages import Allowance, Holds
from actors.worker.rate_limiter import RateLimiter
from actors.worker.scheduler import Scheduler
from actors.worker.settings import Settings
from actors.worker.stats import Stats

logger = logging.getLogger("actors")


class Runtime:
    def __init__(
        self, around: WorkerContext, tasks: Mapping[str, AnyTask], settings: Settings
    ) -> None:
        store = self._store = around.store
        self._around = around
        self._tasks = tasks
        self.settings = settings
        self._scheduled = [
            (each, prepare([each.call], around.codec)[0]) for each in settings.schedules
        ]
        self._ticks = {each.name: each.ticks for each in settings.schedules}
        self.lease = Lease(store, settings.beat, max(settings.lease, 5.0))
        self._stats = Stats()
        self._limiter = RateLimiter(settings.pressure, store.every(2.0))
        self._scheduler = Scheduler(store, self.lease, tasks, settings, self._limiter.allowance)
        attempts = Attempts(tasks, settings.middleware, around)
        seconds = SLICE_SECONDS if store.shares_commits else SERVER_SLICE_SECONDS
        self._dispatcher = Dispatcher(
            attempts, settings.concurrency, self._on_keyboard_interrupt, seconds
        )
        self._finalizer = Finalizer(store, self.lease, self._stats, settings.finalize_batch)
        self._inputs: dict[str, tuple[Any, trio.MemoryReceiveChannel[Any]]] = {}
        self._keyboard_interrupt = self._interrupted = False
        self.drained = trio.Event()

    async def register(self) -> None:
        policies = {Scope(task=name): task.policy.shared() for name, task in self._tasks.items()}
        policies.update(self.settings.queue_policies or {})

        def register(tx: Transaction) -> Operation[int]:
            worker_id = yield from workers.register(tx, *self._identity(), policies)
            yield from timers.add_schedules(tx, self._ticks)
            return worker_id

        self.lease.begin(await self._store.write(register))

    @enable_ki_protection
    async def run(self) -> None:
        """Runs until `stop_claiming` and the jobs in hand are done. Cancelling it does nothing."""
        capacity = self.settings.channel_capacity
        send_holds, holds = trio.open_memory_channel[Holds](capacity)
        send_allowances, allowances = trio.open_memory_channel[Allowance](capacity)
        send_claimed, claimed = trio.open_memory_channel[list[Claim]](capacity)
        send_outcomes, outcomes = trio.open_memory_channel[Outcome](capacity)
        send_freed, freed = trio.open_memory_channel[list[Claim]](capacity)
        self._inputs = {
            "rate limiter": (self._limiter, holds),
            "scheduler": (self._scheduler, freed),
            "dispatcher": (self._dispatcher, claimed),
            "finalizer": (self._finalizer, outcomes),
        }
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as maintenance:
                self._start_maintenance(maintenance)
                async with trio.open_nursery() as actors:
                    actors.start_soon(self._limiter.run, holds, send_allowances)
                    actors.start_soon(
                        self._scheduler.run, allowances, freed, send_holds, send_claimed
                    )
                    actors.start_soon(self._dispatcher.run, claimed, send_outcomes)
                    actors.start_soon(self._finalizer.run, outcomes, send_freed)
                maintenance.cancel_scope.cancel()
            await self._retire()
        self.drained.set()
        if self._keyboard_interrupt:
            raise KeyboardInterrupt

    def _start_maintenance(self, nursery: trio.Nursery) -> None:
        maintenance = Maintenance(self._store, self.lease, self.settings, self._dispatcher.stop)
        nursery.start_soon(maintenance.heartbeat, self._report, self._register_again)
        nursery.start_soon(maintenance.store_progress, self._around)
        for loop in (
            maintenance.report_stalls,
            maintenance.rescue,
            maintenance.deliver_cancels,
            maintenance.fire_timers,
            maintenance.prune,
            maintenance.tidy,
        ):
            nursery.start_soon(loop)
        for schedule, job in self._scheduled:
            nursery.start_soon(maintenance.tick, schedule, job)

    def stop_claiming(self) -> None:
        self._scheduler.stop()

    def interrupt(self) -> None:
        """Cancel the handlers, and hand their jobs back."""
        if not self._interrupted:
            self._interrupted = True
            self._scheduler.stop()
            self._dispatcher.interrupt()
            self._finalizer.give_up_after(self.settings.lease)

    def _on_keyboard_interrupt(self) -> None:
        self._keyboard_interrupt = True
        self.interrupt()

    async def _retire(self) -> None:
        if unfinished := {claim.id for claim in self.lease.held}:
            logger.warning("%d unfinished jobs are left until the lease runs out", len(unfinished))
        with trio.move_on_after(2 * self.settings.beat):
            await self.lease.insist(
                lambda: self._store.try_once(
                    workers.retire, self.lease.worker_id, unfinished, timeout=5
                )
            )

    def _identity(self) -> tuple[float, dict[str, Any]]:
        queues = self.settings.queues
        return MAX_SECONDS if self._store.solitary else self.settings.lease, {
            "name": f"{socket.gethostname()}:{os.getpid()}",
            "concurrency": self.settings.concurrency,
            "tasks": sorted(self._tasks),
            "queues": None if queues is None else sorted(queues),
            "schedules": {name: str(ticks) for name, ticks in self._ticks.items()},
        }

    async def _register_again(self) -> int:
        return await self.lease.call(workers.register, *self._identity(), {})

    def _report(self) -> dict[str, Any]:
        capacity = self.settings.channel_capacity
        return self._stats.report() | {
            "running": len(self.lease.held),
            "pressure": dict(self._limiter.pressure),
            "min_priority": self._limiter.allowance.min_priority,
            "actors": {
                name: (channel.statistics().current_buffer_used, capacity, actor.batch)
                for name, (actor, channel) in self._inputs.items()
            },
        }
