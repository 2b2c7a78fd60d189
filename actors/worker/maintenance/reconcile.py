"""Keeping what a worker runs in line with what the store says that it runs.

The two differ after a failover to a standby that was behind, or a restore from a backup:

- An outcome was lost. The job is `running` under a live lease, so no other worker would rescue it.
  It is handed back, and runs again at no cost.
- A claim was lost. The job is ready for others to claim, or is gone. Its attempt here is stopped.
"""

import logging
from collections.abc import Callable, Collection
from typing import NamedTuple

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.work import Claim
from actors.store import rescue
from actors.store.workers import AttemptId
from actors.worker.maintenance.chores import Chores
from actors.worker.messages import Notice, Superseded

logger = logging.getLogger("actors")

_BEATS_BETWEEN_LOOKS = 2
_REST_PER_READ = 50  # Large batches make a look slow. It then takes a small share of the time.
_LONGEST_REST_IN_BEATS = 30


class JobsInHand(NamedTuple):
    """Live views of what the actors have."""

    claims: Collection[Claim]
    """The worker's jobs, from their claims until their outcomes are stored."""
    unfinished: Collection[int]
    """The ids of those that it has given up on as it leaves. Their threads may run on."""
    needs_its_row: Callable[[Claim], bool]
    """Whether a job's handler is at work, and cannot have completed the job by itself."""


@enable_ki_protection
async def reconcile(
    chores: Chores, in_hand: JobsInHand, tell_scheduler: Callable[[Notice], None]
) -> None:
    lease, beat, rest = chores.lease, chores.settings.beat, 0.0
    while True:
        await trio.sleep(chores.clock.poll_interval(max(_BEATS_BETWEEN_LOOKS * beat, rest)))
        # All this is noted before the read, so a job that starts or ends meanwhile is no mismatch.
        # The claim with the last token may still be on its way.
        claims, last_token, began = list(in_hand.claims), lease.last_token, trio.current_time()
        stored = await chores.read(rescue.find_attempts, lease.worker_id)
        rest = min(_REST_PER_READ * (trio.current_time() - began), _LONGEST_REST_IN_BEATS * beat)

        lost = [x for x in claims if stored.isdisjoint(_attempts(x)) and in_hand.needs_its_row(x)]
        if lost:
            logger.warning("the database no longer gives %d jobs to this worker", len(lost))
            tell_scheduler(Superseded(lost))
        unknown = stored.difference(*map(_attempts, claims))
        stranded = [x for x in unknown if x.token < last_token and x.job not in in_hand.unfinished]
        if stranded and (jobs := await chores.write(rescue.hand_back_stranded, stranded)):
            logger.warning("the database lost the outcomes of %d jobs, which run again", jobs)


def _attempts(claim: Claim) -> list[AttemptId]:
    return [AttemptId(each.id, claim.origin.token) for each in claim.jobs()]
