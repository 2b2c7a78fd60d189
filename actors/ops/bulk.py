"""Actions on all the jobs that match. They touch no job that came after those were counted."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import actors
from actors import State
from actors.client import bulk
from actors.client.filters import read_before, read_filter
from actors.model.states import FAILED, FINISHED
from actors.ops.actions import Action
from actors.ops.cancels import watch_cancelled
from actors.spelling import plural
from actors.store.search import listing

# The states of the jobs that each action is for.
STATES = {
    "cancel": frozenset(State) - FINISHED,
    "replay": FAILED,
    "run-now": frozenset({State.SCHEDULED}),
    "purge": FINISHED,
}
_ADJECTIVES = {
    "cancel": "unfinished",
    "replay": "dead or cancelled",
    "run-now": "scheduled",
    "purge": "finished",
}


class Selection(NamedTuple):
    filters: Mapping[str, Any]
    jobs: int | None = None
    """How many there were at `as_of`. With None, it is all that match when the action runs."""
    as_of: float | None = None
    floor: int = 0
    """If there were too many to count at once, the lowest id of those that were."""
    before: int | None = None

    @classmethod
    def of_group(cls, group: actors.ErrorGroup) -> "Selection":
        filters = {"state": State.DEAD, "task": group.task, "error_group": group.id}
        return cls(filters, group.count, group.last_at.timestamp())


async def select(
    client: actors.Client, verb: str, filters: Mapping[str, Any], before: int | None = None
) -> Selection:
    match = read_filter(filters)._replace(ceiling=read_before(before))
    jobs, match = await client._store.read(listing.count, match, STATES[verb])
    return Selection(filters, jobs, match.as_of, match.floor, before)


def act_on_all(client: actors.Client, verb: str, selection: Selection) -> Action:
    bounds: dict[str, Any] = {"as_of": selection.as_of, "floor": selection.floor}
    match = read_filter(selection.filters)._replace(ceiling=read_before(selection.before), **bounds)
    link, jobs = client._link, _describe(verb, selection)

    def tally(done: int) -> str:
        counted = selection.jobs
        return plural(done, "job") if counted is None else f"{done:,} of {plural(counted, 'job')}"

    async def cancel() -> str:
        stopping: list[int] = []
        total = await bulk.cancel(link, match, None, stopping.append)
        report = await watch_cancelled([client.job(job_id) for job_id in stopping])
        return " ".join([f"Cancelled {tally(total - report.not_cancelled)}.", *report.sentences()])

    async def replay() -> str:
        done = await bulk.replay(link, match, None)
        advice = " Replay one of the others alone to hear why not." if done else ""
        return f"Replayed {tally(done)}.{advice if done < (selection.jobs or 0) else ''}"

    async def run_now() -> str:
        scheduled = match._replace(state=match.state or State.SCHEDULED.value)
        return f"Ended the delay of {tally(await bulk.run_now(link, scheduled, None))}."

    async def purge() -> str:
        return f"Purged {plural(await bulk.purge(link, match, None), 'job')}, with descendants."

    return {
        "cancel": Action(f"Cancel {jobs}", cancel, "Their descendants are cancelled too."),
        "replay": Action(f"Replay {jobs}", replay),
        "run-now": Action(f"End the delay of {jobs}", run_now, "This cannot be undone."),
        "purge": Action(f"Purge {jobs}", purge, "They and their descendants are deleted for good."),
    }[verb]


def _describe(verb: str, selection: Selection) -> str:
    filters = dict(selection.filters)
    noun = f"{filters.pop('state', _ADJECTIVES[verb])} job"
    jobs = f"ALL {noun}s" if selection.jobs is None else plural(selection.jobs, noun)
    error = " with that error text" if filters.pop("error", None) else ""  # It is a payload.
    parts = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in filters.items())
    return f"{jobs} of {parts}{error}" if parts else f"{jobs}{error}"
