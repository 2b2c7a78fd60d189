"""Ordered tasks: of each key's jobs, only the one whose turn it is may start.

The index `actors_ordered` sorts a key's jobs by stage, and then by id, so one seek finds that job:

    dead (only if strict)  <  running  <  started before, and not ended  <  not yet started
"""

from collections.abc import Sequence

from actors.model.limiter import HoldReason, Limiter
from actors.model.policy import Ordered
from actors.model.states import SUSPECT_CRASHES, State
from actors.store.claim.groups import KeyGroup, Turn
from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_STAGE = """(
    CASE WHEN state = 'dead' THEN 0 WHEN state = 'running' THEN 1
        WHEN started_at IS NOT NULL THEN 2 ELSE 3 END)"""
_NOT_STARTED = 3
_FIRST = f"""
    SELECT first.key, {_STAGE}, id, state, queue, task, rank, crashes FROM (
        SELECT r.key, r.id AS likely, coalesce((
            SELECT id FROM actors_jobs INDEXED BY actors_ordered
            WHERE ordered IS NOT NULL AND state <> 'completed' AND state <> 'cancelled'
                AND task = r.task AND key = r.key AND {_STAGE} >= :stage
            ORDER BY {_STAGE}, {{place}} LIMIT 1
        ), 0) AS job FROM {{rows}}
    ) AS first LEFT JOIN actors_jobs ON id = {{one}}first.job{{end}} WHERE first.job <> likely"""
_MARK = "UPDATE actors_jobs SET ordered = 1 WHERE id IN :ids"


def find_turns(
    names: Sequence[str], keys: Sequence[tuple[str, int]], ordered: Ordered
) -> Operation[dict[str, Turn | None]]:
    """For keys of a task that has these names.

    Each comes with the job that is likely to have its turn, or -1. Keys where it has are left out.
    """
    rows = [(name, key, likely) for name in names for key, likely in keys]
    parameters = {"rows": Rows.of("task key id", rows), "stage": 0 if ordered == "strict" else 1}
    turns: dict[str, Turn | None] = {}
    for key, *row in (yield _FIRST, parameters):
        turn = Turn._make(row)
        turns[key] = min(filter(None, [turn if turn.id else None, turns.get(key)]), default=None)
    return turns


def add_limiters(
    groups: Sequence[KeyGroup],
    names: Sequence[str],
    ordered: Ordered,
    made: dict[tuple[str, str, str], Limiter],
) -> Operation[None]:
    """Give each group a limiter that admits one job if it has the turn, and otherwise none.

    Jobs that are not in the index may each seem to have the turn. So a key has only one open
    limiter in a claim, which is kept in `made`.
    """
    if not (groups := [group for group in groups if group.key]):
        return
    has_walked = len(names) == 1 and groups[0].lane.has_more_groups and not groups[0].is_single
    keys = [(group.key, group.head if has_walked else -1) for group in groups]
    turns = yield from find_turns(names, keys, ordered)
    for group in groups:
        job: int | None = group.head
        if group.key in turns:
            group.turn = turns[group.key]
            job = _job_to_start(group, group.turn)
            group.lacks_mark = group.turn is None or group.turn.id != job
        limiter = Limiter.with_capacity(
            ("", names[0], group.key), 1 if job else 0, HoldReason.ORDER
        )
        if job:
            limiter, group.cursor = made.setdefault(limiter.scope, limiter), job
        elif group.turn:
            limiter.is_lasting = group.turn.state not in (State.RUNNING, State.PENDING)
        group.limiters.append(limiter)
        group.is_single = True


def note_taken(tx: Transaction, groups: Sequence[KeyGroup]) -> None:
    """A job that was not in the index has the turn from now on, and so must be."""
    if ids := [group.taken[0] for group in groups if group.lacks_mark]:
        tx.defer(_MARK, {"ids": ids})


def _job_to_start(group: KeyGroup, turn: Turn | None) -> int | None:
    # A producer whose code does not yet say `ordered` leaves its jobs out of the index.
    if turn is None or (turn.stage == _NOT_STARTED and group.head < turn.id):
        return group.head
    if turn.state != State.PENDING or (turn.queue, turn.task, turn.rank) != group.name[:3]:
        return None
    if group.is_single:  # A suspect, or a job that a handler awaits.
        return turn.id if turn.id == group.head else None
    return turn.id if turn.crashes < SUSPECT_CRASHES else None
