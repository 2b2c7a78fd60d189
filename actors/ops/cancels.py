"""What came of a cancel, to tell the user.

Cancelling a running job only asks its handler to stop. The job is cancelled once the handler has
unwound, and has completed if the handler returns first. So the report waits a little to see which.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import trio

import actors

# Long enough for a worker that polls to hear of the cancel, and for a handler to unwind.
WAIT_SECONDS = 3.0


@dataclass
class CancelReport:
    """The ids of jobs that were asked to stop and are not cancelled, by what they are instead."""

    completed: list[int] = field(default_factory=list)
    dead: list[int] = field(default_factory=list)
    deleted: list[int] = field(default_factory=list)
    unfinished: list[int] = field(default_factory=list)

    @property
    def not_cancelled(self) -> int:
        return len(self.completed + self.dead + self.deleted + self.unfinished)

    def sentences(self) -> list[str]:
        fates = [
            (self.completed, "completed before the cancel took effect"),
            (self.dead, "died before the cancel took effect"),
            (self.deleted, "ended and can no longer be found"),
            (self.unfinished, "did not stop yet; a handler that is running may still complete"),
        ]
        return [f"{_listed(ids)} {fate}." for ids, fate in fates if ids]


async def watch_cancelled(jobs: Sequence[actors.Job[Any]]) -> CancelReport:
    """Wait until these jobs have ended, or for `WAIT_SECONDS`."""
    report = CancelReport()
    unfinished = {job.id for job in jobs}

    async def watch(job: actors.Job[Any]) -> None:
        try:
            await job.result()
            report.completed.append(job.id)
        except actors.JobCancelled:
            pass
        except actors.JobFailed:
            report.dead.append(job.id)
        except actors.JobNotFound:
            report.deleted.append(job.id)
        unfinished.discard(job.id)

    with trio.move_on_after(WAIT_SECONDS):
        async with actors.unwrapped_nursery() as nursery:
            for job in jobs:
                nursery.start_soon(watch, job)
    report.unfinished = list(unfinished)
    return report


def _listed(ids: list[int], most: int = 5) -> str:
    shown = ", ".join(map(str, sorted(ids)[:most]))
    more = f" and {len(ids) - most:,} more" if len(ids) > most else ""
    return f"Job {shown}" if len(ids) == 1 else f"Jobs {shown}{more}"
