"""What keeps jobs from starting: a name for each reason, how urgent it is, and what to do."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import actors
from actors import HoldReason
from actors.ops.limits import LimitRef
from actors.ops.targets import Scope

Sharers = Mapping[str, tuple[str, ...]]
"""The tasks that list each named limit."""


class Meaning(NamedTuple):
    label: str
    urgency: Literal["stuck", "paused", "strained", "routine"]
    advice: str


_MORE_WORKERS = "Add workers, or raise their concurrency."
_BY_ITSELF = "It opens by itself."
# Most in need of a person first.
_MEANINGS = {
    HoldReason.NO_WORKER: Meaning("no worker", "stuck", "Start one, or check the task's name."),
    HoldReason.TOO_COSTLY: Meaning("too costly", "stuck", "Raise the limit, or cancel the job."),
    HoldReason.BREAKER: Meaning("breaker", "stuck", "Mend what fails. A probe then closes it."),
    HoldReason.PAUSE: Meaning("paused", "paused", "It lasts until someone resumes it."),
    HoldReason.PRESSURE: Meaning("pressure", "strained", "Add workers, or give them more room."),
    HoldReason.SUSPECT: Meaning("suspect", "strained", "Look for what kills the workers."),
    HoldReason.RETRY_AFTER: Meaning("RetryAfter", "strained", _BY_ITSELF),
    HoldReason.SLOTS: Meaning("slots", "strained", _MORE_WORKERS),
    HoldReason.RATE: Meaning("rate", "routine", "Wait, or raise the rate."),
    HoldReason.CAP: Meaning("cap", "routine", "Wait, or raise the cap."),
    HoldReason.TURN: Meaning("turn", "routine", _BY_ITSELF),
    HoldReason.ORDER: Meaning("order", "routine", "It opens once that job has ended."),
    HoldReason.BATCH: Meaning("batch", "routine", _BY_ITSELF),
}
_PLACES = {reason: place for place, reason in enumerate(_MEANINGS)}
_BEHIND_A_DEAD_JOB = Meaning("order", "stuck", "Replay or purge the dead job.")


def meaning(hold: actors.Hold) -> Meaning:
    if hold.reason is HoldReason.ORDER and hold.job_state is actors.State.DEAD:
        return _BEHIND_A_DEAD_JOB
    return _MEANINGS[hold.reason]


def by_urgency(holds: Iterable[actors.Hold]) -> list[actors.Hold]:
    def place(hold: actors.Hold) -> tuple[bool, int, str]:
        return meaning(hold).urgency != "stuck", _PLACES[hold.reason], str(LimitRef.of(hold))

    return sorted(holds, key=place)


async def read_sharers(client: actors.Client, holds: Iterable[actors.Hold]) -> Sharers:
    if not any(hold.limit for hold in holds):
        return {}
    return {info.limit: info.tasks for info in await client.limits() if info.limit}


def by_scope(holds: Iterable[actors.Hold], sharers: Sharers) -> dict[Scope, actors.Hold]:
    """For each queue or task that has held jobs, the most urgent hold, and those first."""
    found: dict[Scope, actors.Hold] = {}
    for hold in by_urgency(holds):
        for task in sharers.get(hold.limit, ()) if hold.limit else [hold.task]:
            found.setdefault(Scope(hold.queue, task), hold)
    return found


def old_transaction(snapshot: actors.Snapshot) -> str | None:
    """A warning, if a session has long held back vacuum."""
    if not (old := snapshot.old_transaction):
        return None
    who = f"PostgreSQL session {old.pid}" + (f" ({old.application})" if old.application else "")
    age = f"{old.transactions:,} transactions"
    if old.since:
        age = f"{(snapshot.at - old.since).total_seconds() / 60:,.0f} min"
    return f"{who} has held back vacuum for {age}. The tables grow until it ends."
