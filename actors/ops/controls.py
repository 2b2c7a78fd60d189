"""What an operator can do to pauses, limits, schedules and workers."""

import re
from collections.abc import Iterable

import actors
from actors.ops.actions import Action
from actors.ops.limits import LimitRef, bounds, in_force
from actors.ops.names import unknown_names
from actors.ops.targets import ScheduleRef, Scope, WorkerRef


def pause(client: actors.Client, scope: Scope) -> Action:
    async def run() -> str:
        await client.pause(**scope.filters)
        return f"Paused {scope}."

    caveat = "Running jobs carry on. No other starts, on any worker, until it is resumed."
    return Action(f"Pause {scope}", run, caveat, is_harmless=True)


def resume(client: actors.Client, target: Scope, holds: Iterable[actors.Hold] = ()) -> Action:
    pauses = [Scope.of(hold) for hold in holds if hold.reason is actors.HoldReason.PAUSE]
    wider = [scope for scope in pauses if scope.covers(target)]
    # A pause made a moment ago may not be in `holds` yet, and resuming twice does no harm.
    is_own = not wider or any(scope.parts == target.parts for scope in wider)
    scope = target if is_own else wider[0]

    async def run() -> str:
        done = await client.resume(**scope.filters)
        return f"Resumed {scope}." if done else f"There was no pause on {scope}."

    caveat = "" if is_own else f"The pause is on all of {scope}."
    return Action(f"Resume {scope}", run, caveat, is_harmless=is_own)


def override(client: actors.Client, ref: LimitRef, rate: str | None, cap: str | None) -> Action:
    """Raises `ValueError` while a bad value can still be edited. The value "none" lifts one."""
    most = None if cap is None else _read_cap(cap)
    if rate is None and most is None:
        raise ValueError("Give a rate, a cap or both.")
    if rate not in (None, "none"):
        actors.Rate(rate)

    async def run() -> str:
        await client.set_limit(**ref.arguments, rate=rate, max_concurrent=most)
        doubts = [f"But {each}." for each in await unknown_names(client, {"key": ref.key})]
        return " ".join([in_force(ref, await client.limits()), *doubts])

    # Without a key, this leaves alone what a task or queue allows each key.
    whom = f"{ref}" if ref.key or ref.limit else f"{ref} as a whole"
    values = bounds(actors.LimitValues(rate, most))
    return Action(f"Set {values} on {whom}, on all workers, until it is reset", run)


def _read_cap(text: str) -> int:
    if text == "none":
        return 0
    if not re.fullmatch("[1-9][0-9]{0,14}", text):
        raise ValueError("A cap is a whole number above 0, or none. To start no jobs, pause.")
    return int(text)


def reset(client: actors.Client, ref: LimitRef) -> Action:
    async def run() -> str:
        had_one = await client.reset_limit(**ref.arguments)
        now = in_force(ref, await client.limits())
        return now if had_one else f"There was no override. {now}"

    return Action(f"End the override of {ref}, and go back to what the code declares", run)


def drain(client: actors.Client, worker: WorkerRef) -> Action:
    async def run() -> str:
        if await client.drain_worker(worker.id):
            return f"Asked {worker} to drain."
        return f"Not drained: {worker} is not alive."

    caveat = "It stops as on SIGTERM, and cannot be started from here."
    return Action(f"Drain {worker}", run, caveat)


def pause_schedule(client: actors.Client, schedule: ScheduleRef) -> Action:
    async def run() -> str:
        await client.pause_schedule(schedule.name)
        return f"Paused {schedule}."

    return Action(f"Pause {schedule}", run, "The ticks that it misses are skipped.")


def resume_schedule(client: actors.Client, schedule: ScheduleRef) -> Action:
    async def run() -> str:
        done = await client.resume_schedule(schedule.name)
        return f"Resumed {schedule}." if done else f"There was no pause on {schedule}."

    return Action(f"Resume {schedule}", run, is_harmless=True)


def run_schedule(client: actors.Client, schedule: ScheduleRef) -> Action:
    async def run() -> str:
        job = await client.run_schedule(schedule.name)
        if job.duplicate:
            return f"No new job was made: job {job.id} has the unique key, and has not ended."
        return f"Enqueued job {job.id} for {schedule}."

    return Action(f"Run {schedule} now", run)
