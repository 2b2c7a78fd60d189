"""A workflow's steps, of which there may be 10,000, each with a result of megabytes."""

from typing import NamedTuple

import actors
from actors.ops.figures import one_line
from actors.store.search import tails


class Entry(NamedTuple):
    place: int
    """How many entries come before it."""
    step: actors.StepInfo
    is_read: bool = False
    """Whether the rest is known. It is not, after entries whose results are large."""
    result: str = ""
    """The start of it."""
    error: actors.ErrorInfo | None = None
    children: tuple[int, ...] = ()

    @property
    def outcome(self) -> str:
        return str(self.error or self.result)


async def read_entries(
    client: actors.Client, job: actors.JobInfo, skip: int, count: int, most_characters: int
) -> list[Entry]:
    steps = job.steps[skip : skip + count]
    entries = [Entry(place, step) for place, step in enumerate(steps, skip)]
    if entries:
        after = await client._store.read(tails.entry_before, job.id, skip) if skip else 0
        for n, step in enumerate(await client.job(job.id).steps(after, len(entries))):
            result = "" if step.result is None else one_line(step.result)
            if len(result) > most_characters:
                result = f"{result[: most_characters - 1]}…"
            info = actors.StepInfo(
                step.name, step.kind, step.at, step.due_at, step.ended_at, step.state
            )
            entries[n] = Entry(skip + n, info, True, result, step.error, tuple(step.children))
    return entries


async def latest_and_open(
    client: actors.Client, job: actors.JobInfo, count: int, most_characters: int
) -> list[Entry]:
    """The latest `count`, after as many of the older ones that are still open."""
    skip = max(0, len(job.steps) - count)
    older = [Entry(n, step) for n, step in enumerate(job.steps[:skip]) if not step.ended_at]
    return older[:count] + await read_entries(client, job, skip, count, most_characters)


async def whole_outcome(client: actors.Client, job_id: int, place: int) -> str:
    after = await client._store.read(tails.entry_before, job_id, place)
    for step in await client.job(job_id).steps(after, 1):
        return (step.error.traceback or str(step.error)) if step.error else one_line(step.result)
    return ""
