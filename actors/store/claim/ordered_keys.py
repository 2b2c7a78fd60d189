"""Ordered tasks: of each key's jobs, only the one whose turn it is may start.

The index `actors_ordered` sorts a key's jobs by stage, and then by id, so one seek finds that job:

    dead (only if strict)  <  running  <  started before, and not ended  <  not yet started
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from actors.model.states import SUSPECT_CRASHES, State
from actors.store.claim.groups import Group
from actors.store.limits.policies import Policies
from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_STAGE = """(
    CASE WHEN state = 'dead' THEN 0 WHEN state = 'running' THEN 1
        WHEN started_at IS NOT NULL THEN 2 ELSE 3 END)"""
_NOT_STARTED = 3
_FIRST = f"""
    SELECT key, {_STAGE}, id, state, queue, task, rank, crashes FROM actors_jobs
    WHERE id {{in_begin}} SELECT (
        SELECT id FROM actors_jobs INDEXED BY actors_ordered
        WHERE ordered IS NOT NULL AND state <> 'completed' AND state <> 'cancelled'
            AND task = r.task AND key = r.key AND {_STAGE} >= r.stage
        ORDER BY {_STAGE}, {{place}} LIMIT 1
    ) FROM {{rows}} {{in_end}}"""
_MARK = "UPDATE actors_jobs SET ordered = 1 WHERE id IN :ids"


class Turn(NamedTuple):
    """The job of an ordered key whose turn it is."""

    stage: int
    id: int
    state: str
    queue: str
    task: str
    rank: int
    crashes: int


def find_turns(
    keys: Iterable[tuple[str, str]], policies: Policies, *, counts_dead: bool = True
) -> Operation[dict[tuple[str, str], Turn]]:
    """For pairs of a task and a key. The result has each under the task's own name."""
    wanted = {
        (name, key, 0 if counts_dead and policies.of(task=task).ordered == "strict" else 1)
        for task, key in keys
        for name in policies.names_of(task)
    }
    rows = (yield _FIRST, {"rows": Rows.of("task key stage", sorted(wanted))}) if wanted else ()
    last_first = sorted([(tuple.__new__(Turn, row[1:]), row[0]) for row in rows], reverse=True)
    return {(policies.own_name(turn.task), key): turn for turn, key in last_first}


def has_turn(group: Group, turn: Turn | None) -> bool:
    """Whether the group's first job has. An unaware producer leaves its jobs out of the index."""
    job = group.jobs[0]
    return turn is None or turn.id == job or (turn.stage == _NOT_STARTED and job < turn.id)


def is_later_in(group: Group, turn: Turn | None) -> bool:
    """Whether the turn is that of another of the group's jobs than its first."""
    if not (turn and group.window and group.jobs) or has_turn(group, turn):
        return False
    is_ready = turn.state == State.PENDING and turn.crashes < SUSPECT_CRASHES
    return is_ready and (turn.queue, turn.task, turn.rank) == (*group.lane.name, group.rank)


def mark(tx: Transaction, jobs: Sequence[int]) -> None:
    """A job that was not in the index has the turn from now on, and so must be."""
    if jobs:
        tx.defer(_MARK, {"ids": jobs})
