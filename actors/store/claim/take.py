"""Taking jobs: making them `running` under a claim's token, and reading what a worker needs.

On PostgreSQL all of it travels with the commit.
"""

import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from actors.model.errors import Contended
from actors.model.limiter import Scope
from actors.model.records import EventKind
from actors.model.work import BATCH_BYTES, Claim, Origin
from actors.store.claim import batches, ordered_keys, ready_index
from actors.store.claim.admission import Admission
from actors.store.claim.groups import Group
from actors.store.claim.offer import Offer
from actors.store.claim.ready_index import Found, Order, Reading, order_of
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.limits.running import FOLLOWS, set_charges
from actors.store.sql.operation import Operation, Query, reads_clock_itself
from actors.store.transaction import Transaction
from actors.store.workers import worker_of

# The lock keeps a rescuer from evicting the worker and missing these jobs.
_LEASE = "SELECT 1 FROM actors_workers WHERE id = :worker AND {has_lease} %s {share}"
_HOLD_LEASE = _LEASE % ""
# `|| ''` spares SQLite a seek for each pair of a task and a queue.
_NO_LIMITS = """
    AND NOT EXISTS (
        SELECT 1 FROM actors_limits
        WHERE key = '' AND task || '' IN :tasks AND queue || '' IN :queues AND NOT (
            is_paused = 0 AND has_key_overrides = 0 AND usage IS NULL AND override IS NULL
            AND coalesce(policy, '') IN :harmless)
    ) AND (:has_keys = 0 OR NOT EXISTS (SELECT 1 FROM actors_limits WHERE key > ''))"""
_HOLD_LEASE_WITH_NONE_AT_ALL = _LEASE % "AND NOT EXISTS (SELECT 1 FROM actors_limits)"
_HOLD_LEASE_WITH_NO_LIMITS = _LEASE % _NO_LIMITS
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
    failures = 0 AND crashes = 0 AND phase = 0 AND parent_id IS NULL
    AND headers IS NULL AND tags IS NULL AND resets IS NULL AND length(arguments) <= :inline)"""
_STARTED = "FROM actors_jobs INDEXED BY actors_running WHERE state = 'running' AND token = :token"
_READ_USUAL = f"""
    SELECT id, {{arguments}}, run_at, timeout, coalesce(scheduled_for, created_at)
    {_STARTED} AND {_IS_USUAL}"""
_READ_OTHERS = f"SELECT {_FIELDS} {_STARTED} AND NOT {_IS_USUAL}"
_READ_GROUPS = f"SELECT id, queue, task, rank, key {_STARTED}"
_TAKE = f"{_START} WHERE id IN :ids"
_PAYLOADS = f"SELECT id, {{arguments}}, {_VALUE} FROM actors_jobs WHERE id IN :ids"

_new_tuple = tuple.__new__  # Twice as fast as `_make`, and it runs for every job.

_Rows = dict[int, Any]  # The fields of a `Claim`, by job.


def take_admitted(
    tx: Transaction, request: ClaimRequest, gate: Admission, result: Claimed
) -> Operation[None]:
    """Take the jobs that the gate has let through. They are locked, so none can be lost."""
    if not gate.started:
        return
    lease = {"worker": worker_of(request.token), "now": tx.now}
    if (yield from tx.expect(_HOLD_LEASE, lease, 1)) is not None:
        raise Contended("this worker's lease has run out, and is not yet renewed")
    origins: dict[int, Origin] = {}
    for group, started in gate.started.items():
        capped = probe = False
        for limiter in gate.of_group[group]:
            capped, probe = capped or limiter.limits.cap > 0, probe or limiter.probing
        origin = _origin(tx, request, group, capped, probe)
        for job in started:
            origins[job] = origin
        if group.is_probing:
            group.is_probing = probe
        if group.company is not None:
            result.on_trial[group.head] = max(group.company, 1), group.watch

    def make_claims(rows: _Rows) -> list[Claim]:
        claims = [_new_tuple(Claim, (each, *rows[job])) for job, each in origins.items()]
        for n, claim in enumerate(claims) if gate.batches else ():
            if (batch := gate.batches.get(claim.id)) and len(batch.jobs) > 1:
                origin = claim.origin._replace(leader=claim.id)
                claims[n] = batches.join(*[Claim(origin, *rows[job]) for job in batch.jobs])
        return claims

    takes: list[Query] = [(_TAKE, {"ids": origins})]
    if following := [job for batch in gate.batches.values() for job in batch.jobs[1:]]:
        takes.append((_TAKE, {"ids": following, "charged": FOLLOWS}))
    ordered_keys.mark(tx, [gate.started[x][0] for x in gate.unmarked if x in gate.started])
    yield from _start(tx, request, takes, len(origins) + len(following), result, make_claims)
    for lane in gate.of_lane:
        tx.move(Scope(*lane.name), "pending", "running", gate.started_in[lane])
    for leader, batch in gate.batches.items():
        tx.move(origins[leader], "pending", "running", len(batch.jobs) - 1)
    if charges := [(job, json.dumps(x.costs)) for job, x in gate.batches.items() if x.costs]:
        tx.defer(*set_charges(charges))


def take_offered(
    tx: Transaction, request: ClaimRequest, offer: Offer, result: Claimed
) -> Operation[bool]:
    """Take the next jobs of groups that have no limits. False if they have gained any."""
    if not offer.jobs:
        return True
    if (yield from _check_for_limits(tx, request, offer.jobs)):
        return False
    sought = {group: Reading(jobs, order_of(group.lane)) for group, jobs in offer.jobs.items()}
    taken: dict[tuple[str, str, int, str], list[int]] = {}

    def on_groups(rows: Sequence[Any]) -> None:
        for row in rows:
            taken.setdefault(row[1:], []).append(row[0])

    def make_claims(rows: _Rows) -> list[Claim]:
        claims, found = [], {}
        for group, how in sought.items():
            own = taken.get((*group.lane.name, group.rank, group.key), ()) if is_mixed else rows
            jobs = sorted(own, reverse=group.lane.rules.lifo)
            found[group] = _new_tuple(Found, (jobs, (), how))
            first = (_origin(tx, request, group, False, False),)
            claims += [_new_tuple(Claim, first + rows[job]) for job in jobs]
        used = {group: len(each.jobs) for group, each in found.items()}
        request.outlook.confirm(found)
        request.outlook.move_on(offer.served, used)
        return claims

    most, is_mixed = sum(offer.jobs.values()), len(sought) > 1
    takes, reads_groups = _seeks(tx, sought), on_groups if is_mixed else None
    yield from _start(tx, request, takes, most, result, make_claims, reads_groups)
    if tx.pipelined or is_mixed:
        tx.move_claimed(request.token)
    elif result.claims:
        tx.move(result.claims[0].origin, "pending", "running", len(result.claims))
    return True


def _origin(
    tx: Transaction, request: ClaimRequest, group: Group, capped: bool, probe: bool
) -> Origin:
    queue, task = group.lane.name
    place, alias_of = (queue, task, group.key), request.outlook.policies.aliases.get(task, "")
    fields = *place, request.token, tx.now, group.rank, capped, probe, alias_of, (), 0
    return _new_tuple(Origin, fields)


def _check_for_limits(
    tx: Transaction, request: ClaimRequest, groups: Collection[Group]
) -> Operation[bool]:
    """Whether the groups have limits after all, or the lease has run out."""
    policies = request.outlook.policies
    lease = {"worker": worker_of(request.token), "now": tx.now_if_known}
    if not (policies.rows or policies.has_keyed_rows):
        return (yield from tx.expect(_HOLD_LEASE_WITH_NONE_AT_ALL, lease, 1)) is not None
    queues, tasks = {"", *[x.lane.queue for x in groups]}, {"", *[x.lane.task for x in groups]}
    tasks |= set(map(policies.own_name, tasks))
    rows = [row for (q, t, _), row in policies.rows.items() if q in queues and t in tasks]
    parameters = {
        "tasks": tasks,
        "queues": queues,
        "harmless": {"", *(row.policy or "" for row in rows)},
        "has_keys": int(any(group.key for group in groups)),
        **lease,
    }
    return (yield from tx.expect(_HOLD_LEASE_WITH_NO_LIMITS, parameters, 1)) is not None


def _seeks(tx: Transaction, sought: Mapping[Group, Reading]) -> list[Query]:
    """The statements that take the next jobs of these groups, whichever those are."""
    alike: dict[Reading, list[Group]] = {}
    for group, how in sought.items():
        alike.setdefault(how, []).append(group)
    queries: list[Query] = []
    for (depth, order, *_), (first, *others) in alike.items():
        if others:
            rows = ready_index.rows_of([first, *others])
            queries.append(
                (_take_next_of_each(order, tx.dialect.concurrent), {"rows": rows, "depth": depth})
            )
        else:
            place = {"queue": first.lane.queue, "task": first.lane.task, "rank": first.rank}
            place |= {"key": first.key, "id": first.head, "depth": depth}
            queries.append((_take_next_of_one(order), place))
    return queries


@functools.cache
def _take_next_of_one(order: Order) -> str:
    jobs = ready_index.next_jobs(order, locks=True).replace(" r.", " :")
    return f"{_START} WHERE id {{in_begin}} {jobs} {{in_end}}"


@functools.cache
def _take_next_of_each(order: Order, is_postgres: bool) -> str:
    jobs = f"{{list_begin}} {ready_index.next_jobs(order, locks=True)} {{list_end}}"
    each = (
        f"unnest({jobs}) FROM {{rows}}"
        if is_postgres
        else f"j.value FROM {{rows}}, json_each({jobs}) j"
    )
    return f"{_START} WHERE id {{in_begin}} SELECT {each} {{in_end}}"


def _start(
    tx: Transaction,
    request: ClaimRequest,
    takes: list[Query],
    most: int,
    result: Claimed,
    make_claims: Callable[[_Rows], list[Claim]],
    on_groups: Callable[[Sequence[Any]], None] | None = None,
) -> Operation[None]:
    """Run statements that make up to `most` jobs `running`, and add their claims to the result."""
    shared = {"token": request.token, "now": tx.now_if_known, "inline": BATCH_BYTES // most}
    takes = [(statement, {"charged": None} | shared | own) for statement, own in takes]
    result.reply_lost = True  # Until `_receive` says otherwise.
    rows: _Rows = {}
    if tx.pipelined:
        for text, own in takes:
            tx.defer(
                f"{text} RETURNING {_FIELDS}", own, lambda x: rows.update({r[0]: r for r in x})
            )
        if on_groups:
            tx.defer(_READ_GROUPS, shared, on_groups)
        tx.after_deferred(lambda: _receive(tx, result, make_claims(rows)))
        tx.send_ahead(most)
        return
    # On SQLite each column of each row has its cost, and RETURNING adds to it.
    no = None
    rows = {
        job: (job, text, no, len(text), at, 0, 0, 0, timeout, no, no, 0, due, no, no, no)
        for job, text, at, timeout, due in (yield [*takes, (_READ_USUAL, shared)])[-1]
    }
    if len(rows) != most:
        rows.update({row[0]: row for row in (yield _READ_OTHERS, shared)})
    if on_groups:
        on_groups((yield _READ_GROUPS, shared))
    _receive(tx, result, make_claims(rows))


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
