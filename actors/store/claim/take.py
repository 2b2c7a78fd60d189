"""Taking jobs: making them `running` under a claim's token, and reading what a worker needs."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

from actors.model.errors import Contended
from actors.model.records import EventKind
from actors.model.work import BATCH_BYTES, Claim, Origin
from actors.store.claim import batches
from actors.store.claim.groups import KeyGroup
from actors.store.claim.ready_index import NEXT_IN_GROUP
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.limits.running import FOLLOWS, set_charges
from actors.store.sql.operation import Operation, Query, reads_clock_itself
from actors.store.transaction import Transaction
from actors.store.workers import worker_of

# The lock keeps a rescuer from evicting the worker and missing these jobs.
_HOLD_LEASE = "SELECT 1 FROM actors_workers WHERE id = :worker AND {has_lease} {share}"
_START = """
    UPDATE actors_jobs SET state = 'running', token = :token, started_at = {now},
        start_by = expires_at, expires_at = NULL, charged = :charged
"""
# What the first phase returned, for the job's finalize or abort function.
_VALUE = "CASE WHEN phase > 0 THEN result END"
# The fields of a `Claim`. A payload that is too large is left for `load_payloads`.
_FIELDS = f"""
    id, CASE WHEN {{payload_size}} <= :inline THEN {{arguments}} END,
        CASE WHEN {{payload_size}} <= :inline THEN {_VALUE} END, {{payload_size}},
        run_at, failures, crashes, phase, timeout, parent_id, root_id, optional,
        coalesce(scheduled_for, created_at), headers, tags, resets"""
# Most jobs have only the usual values in most fields.
_IS_USUAL = """(
    failures = 0 AND crashes = 0 AND phase = 0 AND timeout IS NULL AND parent_id IS NULL
    AND headers IS NULL AND tags IS NULL AND resets IS NULL AND length(arguments) <= :inline)"""
_STARTED = "FROM actors_jobs INDEXED BY actors_running WHERE state = 'running' AND token = :token"
_READ_USUAL = f"""
    SELECT id, {{arguments}}, run_at, coalesce(scheduled_for, created_at)
    {_STARTED} AND {_IS_USUAL}"""
_READ_OTHERS = f"SELECT {_FIELDS} {_STARTED} AND NOT {_IS_USUAL}"
_TAKE = f"{_START} WHERE id IN :ids"
# The plan says that the lane has no limits. Should it have gained any, this takes nothing.
_TAKE_NEXT = f"""
    {_START} WHERE id {{in_begin}} {NEXT_IN_GROUP} {{in_end}}
    AND 1 = ({_HOLD_LEASE}) AND NOT EXISTS (
        SELECT 1 FROM actors_limits WHERE key = '' AND task IN ('', :task) AND queue IN ('', :queue)
    )"""
_PAYLOADS = f"SELECT id, {{arguments}}, {_VALUE} FROM actors_jobs WHERE id IN :ids"

_new_tuple = tuple.__new__  # Twice as fast as `_make`, and it runs for every job.


def take_chosen(
    tx: Transaction, request: ClaimRequest, groups: Sequence[KeyGroup], result: Claimed
) -> Operation[Counter[tuple[str, str]]]:
    """Take the jobs that were admitted from these groups, and count them by lane.

    They are locked, so none can be lost.
    """
    token, now = request.token, tx.now
    origins: dict[int, Origin] = {}
    followers: dict[int, list[int]] = {}  # By the leader of each batch.
    charges: list[tuple[int, str]] = []
    by_lane: Counter[tuple[str, str]] = Counter()
    for lane, of_lane in groupby(groups, attrgetter("lane")):
        queue, task, jobs = lane.queue, lane.task, 0
        alias_of = request.aliases.get(task, "")
        for group in of_lane:
            capped = probe = False
            for limiter in group.limiters:
                capped, probe = capped or limiter.limits.cap > 0, probe or limiter.probing
            fields = queue, task, group.key, token, now, group.rank, capped, probe, alias_of, (), 0
            origin = _new_tuple(Origin, fields)
            for job in group.taken:
                origins[job] = origin
            jobs += len(group.taken)
            if group.batches:
                followers |= {job: group.batches[job] for job in group.taken}
                jobs += sum(len(followers[job]) for job in group.taken)
                if costs := group.costs:
                    charges += [(job, json.dumps(costs[job])) for job in group.taken]
        by_lane[queue, task] += jobs
        tx.move(lane, "pending", "running", jobs)
    if not origins:
        return by_lane
    lease = {"worker": worker_of(token), "now": tx.now}
    unexpected_rows = yield from tx.expect(_HOLD_LEASE, lease, 1)
    if unexpected_rows is not None:
        raise Contended("this worker's lease has run out, and is not yet renewed")

    by_id: dict[int, Any] = {}

    def keep_rows(rows: Sequence[Any]) -> None:
        by_id.update({row[0]: row for row in rows})

    def on_rows(rows: Sequence[Any]) -> None:
        keep_rows(rows)
        claims = [_new_tuple(Claim, (each, *by_id[job])) for job, each in origins.items()]
        _receive(tx, result, list(map(with_followers, claims)) if following else claims)

    def with_followers(claim: Claim) -> Claim:
        if not (jobs := followers.get(claim.id)):
            return claim
        origin = claim.origin._replace(leader=claim.id)
        first = (origin,)
        others = [_new_tuple(Claim, first + by_id[job]) for job in jobs]
        return batches.join(claim._replace(origin=origin), others)

    following = [job for jobs in followers.values() for job in jobs]
    count = len(origins) + len(following)
    take = {"token": token, "now": tx.now, "inline": BATCH_BYTES // count}
    if following:  # On SQLite they are read along with their leaders.
        statement = f"{_TAKE} RETURNING {_FIELDS}" if tx.pipelined else _TAKE
        tx.defer(statement, take | {"ids": following, "charged": FOLLOWS}, keep_rows)
    result.reply_lost = True  # Until `_receive` says otherwise.
    query = _TAKE, take | {"ids": origins, "charged": None}
    yield from _start(tx, query, on_rows, None if result.claims else count)
    if charges:
        tx.defer(*set_charges(charges))
    return by_lane


def take_next_of_plain_lane(
    tx: Transaction, request: ClaimRequest, result: Claimed
) -> Operation[None]:
    """Find, lock and take the lane's next jobs in one statement."""
    [lane] = result.plan.lanes
    most = request.local_capacity_of(lane.task, request.slots)
    if most <= 0 or lane.rank > request.max_rank:
        return

    def on_rows(rows: Sequence[Any]) -> None:
        origin = Origin(lane.queue, lane.task, "", request.token, tx.now, lane.rank)
        first = (origin,)
        claims = [_new_tuple(Claim, first + row) for row in sorted(rows, key=itemgetter(0))]
        _receive(tx, result, claims)
        result.contended = not claims or claims[0].id != lane.head
        if claims:  # The next claim starts past the index entries that these leave behind.
            result.plan = result.plan._replace(lanes=(lane.moved_on(claims[-1].id + 1),))

    take = {
        "queue": lane.queue,
        "task": lane.task,
        "rank": lane.rank,
        "head": lane.head,
        "most": most,
        "charged": None,
        "token": request.token,
        "worker": worker_of(request.token),
        "now": tx.now_if_known,
        "inline": BATCH_BYTES // most,
    }
    result.reply_lost = True
    yield from _start(tx, (_TAKE_NEXT, take), on_rows, most)
    if tx.pipelined:
        tx.move_claimed(lane, request.token)
    else:
        tx.move(lane, "pending", "running", len(result.claims))


def _start(
    tx: Transaction, query: Query, on_rows: Callable[[Sequence[Any]], None], most: int | None
) -> Operation[None]:
    """Make jobs `running`, and pass on the fields of a `Claim` for each.

    Other jobs with this token may be among them. `most` is how many can have it, if that is known.
    """
    statement, parameters = query
    if tx.pipelined:
        tx.defer(f"{statement} RETURNING {_FIELDS}", parameters, on_rows)
        return
    # On SQLite each column of each row has its cost, and RETURNING adds to it.
    _, usual = yield [query, (_READ_USUAL, parameters)]
    rows = [
        (job, text, None, len(text), run_at, 0, 0, 0, None, None, None, 0, due, None, None, None)
        for job, text, run_at, due in usual
    ]
    del usual  # Or so many new objects would set the garbage collector off.
    if len(rows) != most:
        rows += yield _READ_OTHERS, parameters
    on_rows(rows)


def _receive(tx: Transaction, result: Claimed, claims: list[Claim]) -> None:
    result.reply_lost = False
    result.claims += claims
    if EventKind.STARTED in tx.wanted_events:
        for claim in claims:
            for each in claim.jobs():
                tx.record(EventKind.STARTED, each.id, each.origin)


@reads_clock_itself
def load_payloads(tx: Transaction, claims: Sequence[Claim]) -> Operation[list[Claim]]:
    """The claims with their payloads. One whose job has been deleted since still has none."""
    missing = [each.id for claim in claims for each in claim.jobs() if each.arguments is None]
    rows = yield _PAYLOADS, {"ids": missing}
    payloads = {job: {"arguments": arguments, "value": value} for job, arguments, value in rows}

    def filled(claim: Claim) -> Claim:
        if others := claim.origin.others:
            claim = claim._replace(origin=claim.origin._replace(others=tuple(map(filled, others))))
        return claim._replace(**payloads.get(claim.id, {}))

    return list(map(filled, claims))
