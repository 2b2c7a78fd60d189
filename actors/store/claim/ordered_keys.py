"""Ordered tasks: of each key's jobs, only the one whose turn it is may start.

The index `actors_ordered` sorts a key's jobs by stage, and then by id, so one seek finds that job:

    dead (only if strict)  <  running  <  started before, and not ended  <  not yet started
"""

from collections.abc import Collection, Sequence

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
    SELECT r.key, {_STAGE}, id, state, queue, j.task, rank, crashes FROM {{rows}}
    JOIN actors_jobs j ON j.id = {{one}}(
        SELECT id FROM actors_jobs INDEXED BY actors_ordered
        WHERE ordered IS NOT NULL AND state <> 'completed' AND state <> 'cancelled'
            AND task = r.task AND key = r.key AND {_STAGE} >= :stage
        ORDER BY {_STAGE}, {{place}} LIMIT 1){{end}}"""
_MARK = "UPDATE actors_jobs SET ordered = 1 WHERE id IN :ids"


def find_turns(
    names: Collection[str], keys: Collection[str], ordered: Ordered
) -> Operation[dict[str, Turn]]:
    """For each of these keys of a task, which has these names."""
    rows = Rows.of("task key", [(name, key) for name in names for key in keys])
    turns: dict[str, Turn] = {}
    for key, *row in (yield _FIRST, {"rows": rows, "stage": 0 if ordered == "strict" else 1}):
        turn = Turn._make(row)
        turns[key] = min(turn, turns.get(key, turn))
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
    turns = yield from find_turns(names, {group.key for group in groups}, ordered)
    for group in groups:
        turn = group.turn = turns.get(group.key)
        job = _job_to_start(group, turn)
        limiter = Limiter.with_capacity(("", names[0], group.key), int(bool(job)), HoldReason.ORDER)
        limiter.is_lasting = turn is not None and turn.state not in (State.RUNNING, State.PENDING)
        group.limiters.append(made.setdefault(limiter.scope, limiter) if job else limiter)
        group.cursor, group.is_single = job or group.cursor, True


def note_taken(tx: Transaction, groups: Sequence[KeyGroup]) -> None:
    """A job that was not in the index has the turn from now on, and so must be."""
    if ids := [x.taken[0] for x in groups if x.key and not (x.turn and x.turn.id == x.taken[0])]:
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
