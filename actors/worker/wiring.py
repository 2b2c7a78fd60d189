"""One worker: its actors, the channels between them, and the order in which they stop.

    rate limiter --allowances--> scheduler --commands--> dispatcher --outcomes--> finalizer
         ^-----------holds-----------'  ^------------batches, finished----------------'

The scheduler claims a job, and sends the dispatcher a command to start it. The dispatcher has its
handler run, and sends the outcome to the finalizer. That puts it in a batch for the scheduler,
which stores the batch and claims the next jobs in one transaction. A claim also finds which limits
hold jobs back. The rate limiter keeps those holds, and allows the scheduler more as each ends.

The scheduler also answers each batch, and takes notices from the worker, its maintenance and its
handlers. Told to stop, it sees the jobs in hand through and then closes its channels. Each other
actor ends when its input has closed, and closes its own output. The heartbeat and maintenance go
on until the last outcome is stored.
"""

import contextlib
import logging
import math
import os
import socket
from collections.abc import Awaitable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from actors.client import Client
from actors.model.errors import StoreError, StoreLost
from actors.model.limiter import Scope
from actors.model.policy import SharedPolicy
from actors.model.schedules import Definition
from actors.model.validation import MAX_SECONDS
from actors.model.work import Outcome
from actors.spelling import slip_for
from actors.store import declared_tasks, rescue, schedules, workers
from actors.store.limits import declarations
from actors.store.limits.declarations import Survey
from actors.store.retry import Patience
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic, Wakeup
from actors.tasks.task import AnyTask
from actors.worker import maintenance, messages
from actors.worker.attempts.state import WorkerContext
from actors.worker.dispatcher import Dispatcher
from actors.worker.drain import Drain
from actors.worker.finalizer import Finalizer
from actors.worker.handlers.stuck import StuckThreads
from actors.worker.heartbeat import Heartbeat
from actors.worker.lease import Lease
from actors.worker.lifespan import WorkerLifespan
from actors.worker.limit_watch import LimitWatch
from actors.worker.maintenance.chores import Chores
from actors.worker.maintenance.reconcile import JobsInHand
from actors.worker.messages import Allowance, Command, Finished, Holds, Notice
from actors.worker.rate_limiter import RateLimiter
from actors.worker.scheduler import Scheduler
from actors.worker.settings import Settings, declared_policies, local_caps
from actors.worker.stats import Stats

logger = logging.getLogger("actors")


class Runtime:
    """A worker while it runs. `_start_actors` is the diagram above, in code."""

    def __init__(self, client: Client, tasks: Mapping[str, AnyTask], settings: Settings) -> None:
        self.settings = settings
        self.lease = Lease(client._store, settings.lease, settings.beat)
        self.drain = Drain()
        self.drained = trio.Event()
        self._store = client._store
        self._tasks = tasks
        self._policies = declared_policies(tasks, settings)
        self._limit_watch = LimitWatch(self._store.clock)
        self._schedules = {x.name: x._define(client._codec) for x in settings.schedules}
        # Some senders cannot wait. Each has a notice or two under way at most, which bounds this.
        self._send_notice, self._notices = trio.open_memory_channel[Notice](math.inf)
        self._context = WorkerContext(
            client, settings.state, self._tell_scheduler, lambda: self.drain.is_stop
        )
        self._wants_beat = Wakeup()
        self._stuck_threads = StuckThreads(
            settings.concurrency, self.drain.replace, self._wants_beat.notify
        )
        self._recorder = client._hub.recorder
        self._stats = Stats(self._recorder)
        self._rate_limiter = RateLimiter(settings.pressure, self._store.clock)
        replace = partial(self.drain.replace, waits_for_jobs=True)
        bounds = self.drain.bounds
        lifespan = WorkerLifespan(bounds, tasks, replace) if bounds else None
        allowance = self._rate_limiter.allowance
        self.scheduler = Scheduler(self.lease, tasks, settings, allowance, lifespan)
        self._dispatcher = Dispatcher(
            tasks, settings.middleware, self._context, self._stuck_threads, self._on_ctrl_c
        )
        self._finalizer = Finalizer(
            self.lease, self._stats, settings.finalize_batch, settings.concurrency
        )
        # For reports: each actor, and the channel where its work waits.
        self._inputs: dict[str, tuple[Any, trio.MemoryReceiveChannel[Any]]] = {}
        self._heartbeat: Heartbeat | None = None
        self._saw_ctrl_c = False
        self._working = trio.CancelScope(shield=True)
        self._watching_for_silence = trio.CancelScope(shield=True)

    @property
    def is_ready(self) -> bool:
        is_heard = self._heartbeat is None or self._heartbeat.is_heard  # It has just registered.
        return is_heard and not (self.drain.has_begun or self.drained.is_set())

    def open_children(self) -> AbstractAsyncContextManager[None]:
        return self._dispatcher.open_children(self.settings)

    async def register(self) -> None:
        tasks = [declared_tasks.declaration(name, x.policy) for name, x in self._tasks.items()]

        async def register(instance: str) -> int:
            row = self._lease_seconds(), self._profile(), self._policies, instance
            worker_id, before, after = await self._store.write(
                _register, *row, self._schedules, tasks
            )
            self._limit_watch.begin(before, after)
            return worker_id

        await self.lease.take_out(register)
        self._warn_of_mistyped_queues()

    def _warn_of_mistyped_queues(self) -> None:
        """A worker on a queue that nobody uses looks healthy."""
        served = self.settings.queues or frozenset()
        of_tasks = {task.policy.queue for task in self._tasks.values()}
        for queue in sorted(served - of_tasks):
            if meant := slip_for(queue, of_tasks - served):
                logger.warning("no task here has the queue %r; did you mean %r?", queue, meant)

    @enable_ki_protection
    async def run(self) -> None:
        """Runs until `wind_down` and the jobs in hand are done. Cancelling it does nothing."""
        try:
            with self._working:
                async with trio.open_nursery() as background:
                    async with trio.open_nursery() as actors:
                        self._start_actors(actors)
                        self._start_background(background)
                    background.cancel_scope.cancel()
                await self._retire()
        except BaseExceptionGroup as group:
            # Actors that are cut short may find each other's channels closed.
            if not self._working.cancel_called or group.split(trio.BrokenResourceError)[1]:
                raise _cause_of_collapse(group) from None
        finally:
            self._watching_for_silence.cancel()
            if not self.scheduler.unfinished:
                self.lease.let_go()
        self.drained.set()
        if self._saw_ctrl_c:
            raise KeyboardInterrupt

    @enable_ki_protection
    async def leave_a_silent_server(self) -> None:
        """Once cancelled, this cuts `run` short if the server does not answer."""
        try:
            await self.drained.wait()
        except trio.Cancelled:
            with self._watching_for_silence:
                await self._store.wait_for_silence()
                logger.warning("the database is silent; jobs in hand come back by the lease")
                self._working.cancel()
            raise

    def stop_claiming(self) -> None:
        self.drain.begin()
        self._send_notice.send_nowait(messages.StopClaiming())
        if self.scheduler.slots.claims:  # Or it is about to be gone.
            self._wants_beat.notify()

    async def wind_down(self) -> None:
        """Stop claiming, and give the jobs in hand their grace."""
        self.drain.begin(has_deadline=True)
        self.stop_claiming()
        with trio.move_on_after(self.settings.grace):
            await self.drained.wait()

    def interrupt(self) -> None:
        """Cancel the handlers, and hand their jobs back."""
        self.drain.begin(has_deadline=True)
        self._send_notice.send_nowait(messages.Interrupt())
        self.lease.give_up_soon()

    def _start_actors(self, nursery: trio.Nursery) -> None:
        capacity = self.settings.channel_capacity
        send_holds, holds = trio.open_memory_channel[Holds](capacity)
        send_allowances, allowances = trio.open_memory_channel[Allowance](capacity)
        send_commands, commands = trio.open_memory_channel[Command](capacity)
        send_outcomes, outcomes = trio.open_memory_channel[list[Outcome]](capacity)
        send_finished, finished = trio.open_memory_channel[Finished](capacity)
        # The finalizer waits to hear whether each batch was stored before it sends the next.
        send_batches, batches = trio.open_memory_channel[list[Outcome]](1)
        send_answers, answers = trio.open_memory_channel[bool](1)

        nursery.start_soon(self._rate_limiter.run, holds, send_allowances)
        nursery.start_soon(
            partial(
                self.scheduler.run,
                notices=self._notices,
                allowances=allowances,
                batches=batches,
                finished=finished,
                answers=send_answers,
                commands=send_commands,
                holds=send_holds,
            )
        )
        nursery.start_soon(partial(self._dispatcher.run, commands=commands, outcomes=send_outcomes))
        nursery.start_soon(
            partial(
                self._finalizer.run,
                outcomes=outcomes,
                answers=answers,
                batches=send_batches,
                finished=send_finished,
            )
        )
        self._inputs = {
            "rate limiter": (self._rate_limiter, holds),
            "scheduler": (self.scheduler, batches),
            "dispatcher": (self._dispatcher, commands),
            "finalizer": (self._finalizer, outcomes),
        }

    def _start_background(self, nursery: trio.Nursery) -> None:
        heartbeat = self._heartbeat = Heartbeat(self.lease, self.settings, self._report, self.drain)
        nursery.start_soon(heartbeat.keep_beating)
        nursery.start_soon(heartbeat.keep_reporting)
        nursery.start_soon(heartbeat.beat_on_request, self._wants_beat)
        nursery.start_soon(self._replace_lost_leases, heartbeat)
        nursery.start_soon(self._drain_on_request)
        in_hand = JobsInHand(
            self.scheduler.slots.claims, self.scheduler.unfinished, self._dispatcher.needs_its_row
        )
        chores = Chores(self.lease, self.settings)
        nursery.start_soon(self._limit_watch.run, chores.read, chores.write)
        maintenance.start_loops(
            nursery, chores, self._context, self._tasks, self._schedules, heartbeat.outages, in_hand
        )

    @enable_ki_protection
    async def _replace_lost_leases(self, heartbeat: Heartbeat) -> None:
        patience = Patience(longest_wait=self.settings.beat)
        profile = self._profile() | {"first_id": self.lease.worker_id}

        def register(instance: str) -> Awaitable[int]:
            row = self._lease_seconds(), profile, self._policies, instance
            return self.lease.call(workers.register, *row, self.lease.worker_id)

        while True:
            await heartbeat.wait_until_lease_is_lost()
            claims = list(self.scheduler.slots.claims)
            logger.warning("the lease ran out, and other workers took %d jobs", len(claims))
            self._send_notice.send_nowait(messages.Superseded(claims))
            await patience.retry(partial(self.lease.take_out, register))
            self._store.wakeups.notify([Topic.READY])

    @enable_ki_protection
    async def _drain_on_request(self) -> None:
        await self.drain.requested.wait()
        await self.wind_down()
        self.interrupt()

    def _tell_scheduler(self, notice: Notice) -> None:
        """Safe from any thread, since handlers run in many."""
        with contextlib.suppress(trio.RunFinishedError):
            self._context.token.run_sync_soon(self._send_notice.send_nowait, notice)

    def _on_ctrl_c(self) -> None:
        self._saw_ctrl_c = True
        self.interrupt()

    async def _retire(self) -> None:
        """Give up the lease, and hand back our jobs, but for the unfinished ones."""
        if unfinished := self.scheduler.unfinished:
            logger.warning("%d unfinished jobs come back once this worker is gone", len(unfinished))
        # Failing this, the lease runs out, to the same effect.
        self.lease.patience.deadline = trio.current_time() + 2 * self.settings.beat
        with contextlib.suppress(StoreError):
            await self.lease.retry(rescue.retire, self.lease.identity, unfinished, self._report())
            self._limit_watch.note(await self.lease.call(declarations.bring_in_line))
            await self._recorder.flush(self.lease.call)

    def _lease_seconds(self) -> float:
        return min(self._store.clock.poll_interval(self.settings.lease), MAX_SECONDS)

    def _profile(self) -> dict[str, Any]:
        queues = self.settings.queues
        return {
            "name": f"{socket.gethostname()}:{os.getpid()}",
            "concurrency": self.settings.concurrency,
            "drain": False,  # Until `drain_worker` says otherwise.
            "tasks": sorted(self._tasks),
            "aliases": {name: x.name for name, x in self._tasks.items() if name != x.name},
            "caps": [(sorted(x.tasks), x.most) for x in local_caps(self._tasks, self.settings)],
            "task_queues": sorted({task.policy.queue for task in self._tasks.values()}),
            "queues": None if queues is None else sorted(queues),
            "schedules": {name: str(each.ticks) for name, each in self._schedules.items()},
        }

    def _report(self) -> dict[str, Any]:
        capacity, slots = self.settings.channel_capacity, self.scheduler.slots
        return {
            **self._stats.report(),
            "running": slots.in_use,
            "pressure": dict(self._rate_limiter.pressure),
            "min_priority": self._rate_limiter.allowance.min_priority,
            "actors": {
                name: (channel.statistics().current_buffer_used, capacity, actor.batch)
                for name, (actor, channel) in self._inputs.items()
            },
            "timed_out": self._stuck_threads.timed_out_jobs(),
            **slots.waits().as_report(),
        }


def _register(
    tx: Transaction,
    lease: float,
    profile: Mapping[str, Any],
    policies: Mapping[Scope, SharedPolicy],
    instance: str,
    in_code: Mapping[str, Definition],
    tasks: list[declared_tasks.Declaration],
) -> Operation[tuple[int, Survey, Survey]]:
    """The worker's id, and the limits before and after."""
    before = yield from declarations.survey(tx)
    worker_id = yield from workers.register(tx, lease, profile, policies, instance)
    yield from schedules.declare(tx, in_code)
    yield from declared_tasks.declare(tx, tasks, profile["queues"], in_code)
    return worker_id, before, (yield from declarations.survey(tx, before.declarations))


def _cause_of_collapse(group: BaseExceptionGroup[Any]) -> BaseException:
    """Every actor notices a store that is lost, and their channels break. One error says it all."""
    cause: BaseException | None = group.subgroup(StoreLost)
    while isinstance(cause, BaseExceptionGroup):
        cause = cause.exceptions[0]
    return cause or group
