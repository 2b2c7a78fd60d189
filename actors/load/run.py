"""One run, from an empty scratch store to the report."""

import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import trio

import actors
from actors.load.faults import Faults
from actors.load.fleet import Fleet, LoadError
from actors.load.payments import Payments
from actors.load.producers import Producers
from actors.load.record import History, Lane, open_recorder
from actors.load.report import Report, Verdict, make_report
from actors.load.scenario import Scenario
from actors.load.scratch import Outage, Scratch, open_scratch
from actors.load.workload import Workload
from actors.ops.jobs import visit_jobs


@dataclass(frozen=True)
class Status:
    """How far a run has come. `stage` is starting, producing, draining or checking."""

    stage: str
    elapsed: float = 0.0
    enqueued: int = 0
    finished: int = 0
    backlog: int = 0
    faults: int = 0
    reach: str = ""
    """Once, as the run starts: the flag with which other commands reach its scratch store."""


async def run_scenario(
    scenario: Scenario,
    db: str | None = None,
    *,
    on_progress: Callable[[Status], object] = lambda status: None,
    outage: Outage | None = None,
    keep: bool = False,
) -> Report:
    """Run `scenario` in a scratch file beside `db`, or a scratch schema in it.

    `outage(seconds)` replaces our way of making the store unreachable, with a real restart for
    instance. `keep` leaves the store, the record and the logs for inspection. Cancelling kills
    every worker and, without `keep`, removes all that the run made.
    """
    if sys.platform == "win32":
        raise LoadError("a load test needs Unix's signals and process groups; run it under WSL")
    on_progress(Status("starting"))
    outages = outage is None and any(fault.kind == "outage" for fault in scenario.faults)
    async with open_scratch(db, scenario.network, outages=outages, keep=keep) as scratch:
        # Never PostgreSQL's URL, which may hold a password.
        flag = ["--schema", scratch.schema] if scratch.schema else ["--db", scratch.url]
        on_progress(Status("starting", reach=shlex.join(flag)))
        scratch = replace(scratch, outage=outage or scratch.outage)
        return await run_on(scratch, scenario, History(), on_progress, keep=keep)


async def run_on(
    scratch: Scratch,
    scenario: Scenario,
    history: History,
    on_progress: Callable[[Status], object],
    *,
    keep: bool,
) -> Report:
    """Run on a store that is there already, and add to `history`."""
    workload = Workload(scenario)
    async with actors.open_client(scratch.url, schema=scratch.schema) as client:
        payments = Payments(scratch.url, scratch.schema)
        if pays := any(spec.pays for spec in scenario.tasks.values()):
            await trio.to_thread.run_sync(payments.create)
        fleet = Fleet(scenario, scratch, history)
        faults = Faults(scenario, fleet, scratch, history)
        with open_recorder(scratch.directory, 0) as recorder:
            producers = Producers(scenario, workload, client, recorder, history)
            async with actors.unwrapped_nursery() as nursery:
                await fleet.start(nursery)
                history.origin = time.monotonic()
                problems = await _drive(producers, faults, on_progress)
                history.close = time.monotonic()
                elapsed = history.close - history.origin
                if not problems:
                    await fleet.finish()
                nursery.cancel_scope.cancel()
        on_progress(Status("checking", elapsed, producers.acknowledged))
        await trio.to_thread.run_sync(history.read, scratch.directory, abandon_on_cancel=True)
        await _read_states(client, history)
        if pays:
            for job_id, count in (await trio.to_thread.run_sync(payments.count_by_job)).items():
                history.jobs[job_id].payments = count
    conduct = [
        Verdict.of("The run ended in time", problems),
        Verdict.of("No worker exited unasked", fleet.exits),
    ]
    kept = str(scratch.directory) if keep else None
    return await trio.to_thread.run_sync(
        lambda: make_report(scenario, workload, history, elapsed, conduct, scratch.location, kept),
        abandon_on_cancel=True,
    )


async def _drive(
    producers: Producers, faults: Faults, on_progress: Callable[[Status], object]
) -> list[str]:
    """Produce and strike until the queue has drained. Returns what went wrong, if time ran out."""
    scenario = producers.scenario
    produced, drained = trio.Event(), trio.Event()
    last_fault = max((at + each.duration for each in scenario.faults for at in each.at), default=0)
    limit = max(scenario.duration, last_fault) + scenario.drain_timeout
    with trio.move_on_after(limit):
        async with actors.unwrapped_nursery() as watching:
            watching.start_soon(_watch, producers, produced, on_progress)
            async with actors.unwrapped_nursery() as nursery:
                nursery.start_soon(faults.run, drained)
                await producers.run()
                produced.set()
                while not drained.is_set():
                    with suppress(
                        actors.StoreError
                    ):  # An outage may outlast the client's patience.
                        await producers.client.wait_idle()
                        drained.set()
                    await trio.sleep(0.05)
            watching.cancel_scope.cancel()
    if drained.is_set():
        return []
    what = "the queue had not drained" if produced.is_set() else "the producers had not finished"
    holds = await _lasting_holds(producers.client)
    return [f"{what} after {limit:g} s; if it was only slow, raise drain_timeout", *holds]


async def _lasting_holds(client: actors.Client) -> list[str]:
    """The holds that more time might not lift."""
    with trio.move_on_after(5), suppress(actors.StoreError):  # An outage may still be on.
        return [
            f"task {hold.task} in queue {hold.queue}: {hold.detail}"
            for hold in (await client.snapshot()).holds
            if hold.reason in (actors.HoldReason.NO_WORKER, actors.HoldReason.ORDER)
        ]
    return []


async def _watch(
    producers: Producers, produced: trio.Event, on_progress: Callable[[Status], object]
) -> None:
    finished = backlog = 0
    history = producers.history
    while True:
        with trio.move_on_after(1), suppress(actors.StoreError):
            counts = (await producers.client.snapshot()).counts
            finished = sum(count for state, count in counts.items() if state.finished)
            backlog = sum(counts.values()) - finished
        stage = "draining" if produced.is_set() else "producing"
        elapsed, struck = time.monotonic() - history.origin, len(history.strikes)
        on_progress(Status(stage, elapsed, producers.acknowledged, finished, backlog, struck))
        await trio.sleep(0.5)


async def _read_states(client: actors.Client, history: History) -> None:
    def note(info: actors.JobInfo) -> None:
        job = history.jobs[info.id]
        job.state, job.crashes = info.state, info.crashes
        if info.state is actors.State.DEAD and info.errors:
            job.error = info.errors[-1].type
        if not job.lane.task:  # A child that never started left no entry of its own.
            job.lane, job.parent = Lane(info.task, info.queue, info.key), info.parent_id or 0

    await visit_jobs(client, note, sys.maxsize)
