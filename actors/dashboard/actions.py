"""The changes that keys make to jobs, and to what may start."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import actors
from actors import HoldReason, State
from actors.dashboard.feed import DeadGroup
from actors.dashboard.targets import JobRef, Scope
from actors.support.cancel_report import watch_cancelled
from actors.support.spelling import plural


@dataclass(frozen=True)
class Action:
    """`run` returns what to tell the user. With a `question`, it waits for a yes."""

    run: Callable[[], Awaitable[str]]
    question: str = ""


def cancel(client: actors.Client, target: object) -> Action | str:
    """Like its siblings, returns a hint if the key does not apply to `target`."""

    async def one(job: JobRef) -> str:
        handle = client.job(job.id)
        if not await handle.cancel():
            return f"Nothing to cancel: {job} has ended, or was told to stop before."
        report = await watch_cancelled([handle])
        return " ".join(report.sentences()) or f"Cancelled {job}."

    async def many(scope: Scope) -> str:
        stopping: list[int] = []
        total = await client.cancel_all(on_stopping=stopping.append, **scope.filters)
        report = await watch_cancelled([client.job(job_id) for job_id in stopping])
        cancelled = plural(total - report.not_cancelled, "job")
        return " ".join([f"Cancelled {cancelled}.", *report.sentences()])

    if isinstance(target, JobRef):
        return Action(lambda: one(target), f"Cancel {target} and its descendants?")
    if isinstance(target, Scope) and any(target.parts):
        return Action(lambda: many(target), f"Cancel ALL unfinished jobs of {target}?")
    return "Select a job, a queue or a task to cancel."


def replay(client: actors.Client, target: object) -> Action | str:
    async def one(job: JobRef) -> str:
        done = await client.job(job.id).replay()
        return f"Replayed {job}." if done else f"Not replayed: {job} is not dead or cancelled."

    async def group(ids: tuple[int, ...]) -> str:
        total, refusal = 0, ""
        for job_id in ids:
            try:
                with suppress(actors.JobNotFound):
                    total += await client.job(job_id).replay()
            except (actors.ConfigError, actors.DuplicateJob) as error:
                refusal = f" {error}"
        return f"Replayed {total} of {plural(len(ids), 'job')}.{refusal}"

    async def many(scope: Scope) -> str:
        total = await client.replay_all(state=State.DEAD, **scope.filters)
        return f"Replayed {plural(total, 'job')}."

    if isinstance(target, JobRef):
        return Action(lambda: one(target), f"Replay {target}?")
    if isinstance(target, DeadGroup):
        question = f"Replay {plural(len(target.ids), 'dead job')} of {target.task}?"
        return Action(lambda: group(target.ids), question)
    if isinstance(target, Scope) and any(target.parts):
        return Action(lambda: many(target), f"Replay ALL dead jobs of {target}?")
    return "Select a job, an error, a queue or a task to replay."


def run_now(client: actors.Client, target: object) -> Action | str:
    async def run(job: JobRef) -> str:
        if await client.job(job.id).run_now():
            return f"Ended the delay of {job}."
        return f"Nothing changed: {job} is in no delay or backoff."

    if isinstance(target, JobRef):
        return Action(lambda: run(target), f"End the delay of {target}, so that it runs now?")
    return "Select a scheduled job, or a schedule, to run now."


def pause(client: actors.Client, target: object) -> Action | str:
    async def run(scope: Scope) -> str:
        await client.pause(**scope.filters)
        return f"Paused {scope}. Press u to resume."

    if isinstance(target, Scope) and any(target.parts):
        return Action(lambda: run(target))
    return "Select a queue or a task to pause."


def resume(client: actors.Client, target: object, holds: Iterable[actors.Hold]) -> Action | str:
    async def run(scope: Scope) -> str:
        done = await client.resume(**scope.filters)
        return f"Resumed {scope}." if done else f"There was no pause on {scope}."

    if not isinstance(target, Scope):
        return "Select a queue, a task or a pause to resume."
    pauses = [Scope.of(hold) for hold in holds if hold.reason is HoldReason.PAUSE]
    wider = [scope for scope in pauses if scope.covers(target)]
    if wider and all(scope.parts != target.parts for scope in wider):
        return Action(lambda: run(wider[0]), f"The pause is on all of {wider[0]}. Resume it?")
    # A pause made a moment ago may not be in `holds` yet, and resuming twice does no harm.
    return Action(lambda: run(target))
