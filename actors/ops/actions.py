"""What an operator can do to one job. Nothing changes until an action is run."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import actors
from actors.client.waiting import not_found
from actors.model.work import DuplicateId
from actors.ops.cancels import watch_cancelled
from actors.ops.targets import JobRef
from actors.store.jobs.enqueue_again import enqueue_again as store_again
from actors.tasks.plain import check_size, with_marks_spaced


@dataclass(frozen=True)
class Action:
    title: str
    """It names all that the action touches. Like what `run` returns, it holds no payload."""
    run: Callable[[], Awaitable[str]]
    """Returns what to tell the user."""
    caveat: str = ""
    is_harmless: bool = False
    """Whether it is so easily undone that a single key may run it."""

    @property
    def question(self) -> str:
        return f"{self.title}? {self.caveat}".rstrip()


def cancel(client: actors.Client, job: JobRef) -> Action:
    async def run() -> str:
        handle = client.job(job.id)
        if not await handle.cancel():
            return f"Nothing to cancel: {job} has ended, or was told to stop before."
        report = await watch_cancelled([handle])
        return " ".join(report.sentences()) or f"Cancelled {job}."

    return Action(f"Cancel {job} and its descendants", run)


def replay(client: actors.Client, job: JobRef, **how: Any) -> Action:
    """`how` is as for `Job.replay`."""

    async def run() -> str:
        done = await client.job(job.id).replay(**how)
        return f"Replayed {job}." if done else f"Not replayed: {job} is not dead or cancelled."

    if step := how.get("from_step"):
        caveat = "That step and all later ones run again, with new idempotency keys."
        return Action(f"Replay {job} from the step {step!r}", run, caveat)
    if how.get("from_start"):
        caveat = "Every step runs again, with new idempotency keys."
        return Action(f"Replay {job} from the start", run, caveat)
    if how.get("only_failed"):
        return Action(f"Replay {job} with its failed children", run, "Those that completed stay.")
    return Action(f"Replay {job}", run)


def run_now(client: actors.Client, job: JobRef) -> Action:
    async def run() -> str:
        if await client.job(job.id).run_now():
            return f"Ended the delay of {job}."
        return f"Nothing changed: {job} is in no delay or backoff."

    return Action(f"End the delay of {job}, so that it runs now", run)


def purge(client: actors.Client, job: JobRef) -> Action:
    async def run() -> str:
        if await client.job(job.id).purge():
            return f"Purged {job}."
        return f"Not purged: {job} is unfinished, or an unfinished job needs it."

    return Action(f"Purge {job} and its descendants", run, "They are deleted for good.")


def signal(client: actors.Client, job: JobRef, name: str, value: Any) -> Action:
    async def run() -> str:
        if await client.job(job.id).signal(name, value):
            return f"Sent {name!r} to {job}."
        return f"Not sent: {job} has ended, so it takes no signals."

    return Action(f"Send the signal {name!r} to {job}", run)


def enqueue_again(client: actors.Client, job: JobRef, arguments: Any) -> Action:
    """The task's code is not at hand, so it is the worker that checks the arguments."""
    if not isinstance(arguments, dict):
        raise ValueError('Give the arguments by name, as in {"name": "value"}.')
    text = with_marks_spaced(json.dumps(arguments, separators=(",", ":")))
    check_size(text, "the object of arguments")

    async def run() -> str:
        if not (ids := await client._store.write(store_again, job.id, text)):
            raise not_found(job.id)
        [new_id] = ids
        if isinstance(new_id, DuplicateId):
            return f"No new job was made: job {new_id} has the unique key."
        return f"Enqueued job {new_id}, after the pattern of {job}."

    return Action(f"Enqueue {job} again", run)
