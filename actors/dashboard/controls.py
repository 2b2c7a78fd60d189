"""The changes that keys make to limits, schedules and workers."""

import re

import actors
from actors.dashboard.actions import Action
from actors.dashboard.prompt import Prompt, read_settings
from actors.dashboard.targets import LimitTarget, ScheduleRef, Scope, WorkerRef
from actors.support.limit_report import LimitRef, bounds, in_force
from actors.support.unknown_names import unknown_names

_OVERRIDE_HELP = "As in rate=100/m cap=5. Add key=acme for one key. The value none lifts one."


def override(client: actors.Client, target: object) -> Prompt[Action] | str:
    if isinstance(target, LimitTarget):
        ref = target.ref
    elif isinstance(target, Scope) and (target.task or target.queue):
        ref = LimitRef(None, None if target.task else target.queue, target.task, target.key)
    else:
        return "Select a limit, a queue or a task to override. L lists the limits."
    return Prompt(f"Override {ref}", _OVERRIDE_HELP, lambda text: _override(client, ref, text))


def _override(client: actors.Client, ref: LimitRef, text: str) -> Action:
    if re.fullmatch(r"[^\s=]+", text) and text[0].isdigit():
        text = f"rate={text}" if "/" in text else f"cap={text}"
    given = read_settings(text, ("rate", "cap", "key"))
    ref, rate = ref._replace(key=given.get("key", ref.key)), given.get("rate")
    cap = _read_cap(given["cap"]) if "cap" in given else None
    if rate is None and cap is None:
        raise ValueError("Give rate=, cap= or both.")
    if rate not in (None, "none"):
        actors.Rate(rate)  # To refuse a bad one while it can still be edited.

    async def run() -> str:
        await client.set_limit(**ref.arguments, rate=rate, max_concurrent=cap)
        doubts = [f"But {each}." for each in await unknown_names(client, {"key": ref.key})]
        return " ".join([in_force(ref, await client.limits()), *doubts])

    # Without a key, this leaves alone what a task or queue allows each key.
    whom = f"{ref}" if ref.key or ref.limit else f"{ref} as a whole"
    values = bounds(actors.LimitValues(rate, cap))
    return Action(run, f"Set {values} on {whom}, on all workers, until it is reset?")


def _read_cap(text: str) -> int:
    if text == "none":
        return 0
    if not re.fullmatch("[1-9][0-9]{0,14}", text):
        raise ValueError("A cap is a whole number above 0, or none. To start no jobs, pause.")
    return int(text)


def reset(client: actors.Client, target: LimitTarget) -> Action | str:
    async def run() -> str:
        had_one = await client.reset_limit(**target.ref.arguments)
        now = in_force(target.ref, await client.limits())
        return now if had_one else f"There was no override. {now}"

    return Action(run, f"End the override of {target.ref}, and go back to what the code declares?")


def drain(client: actors.Client, target: object) -> Action | str:
    async def run(worker: WorkerRef) -> str:
        if await client.drain_worker(worker.id):
            return f"Asked {worker} to drain."
        return f"Not drained: {worker} is not alive."

    if isinstance(target, WorkerRef):
        question = f"Drain {target}? It stops as on SIGTERM, and cannot be started from here."
        return Action(lambda: run(target), question)
    return "Select a worker to drain."


def pause_schedule(client: actors.Client, schedule: ScheduleRef) -> Action:
    async def run() -> str:
        await client.pause_schedule(schedule.name)
        return f"Paused {schedule}. Press u to resume."

    return Action(run, f"Pause {schedule}? The ticks that it misses are skipped.")


def resume_schedule(client: actors.Client, schedule: ScheduleRef) -> Action:
    async def run() -> str:
        done = await client.resume_schedule(schedule.name)
        return f"Resumed {schedule}." if done else f"There was no pause on {schedule}."

    return Action(run)


def run_schedule(client: actors.Client, schedule: ScheduleRef) -> Action:
    async def run() -> str:
        job = await client.run_schedule(schedule.name)
        if job.duplicate:
            return f"No new job was made: job {job.id} has the unique key, and has not ended."
        return f"Enqueued job {job.id} for {schedule}."

    return Action(run, f"Run {schedule} now?")
