"""Listing the limits: what is declared, what overrides it, and how much of it is in use."""

from collections import Counter
from dataclasses import replace

from actors.model.limiter import Scope
from actors.model.policy import Limits, Override
from actors.model.snapshot import LimitInfo, LimitValues
from actors.store.claim.ready_index import first_groups
from actors.store.explain.holds import Inspector, describe
from actors.store.limits import reading, stored
from actors.store.limits.limiters import Limiters
from actors.store.limits.stored import NOTHING, Stored
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

_MOST_KEYS = 200  # Of one lane, whose next jobs are tried.
_PENDING = """
    SELECT queue, task, CAST(sum(pending) AS bigint) FROM actors_counts GROUP BY queue, task"""


def list_limits(tx: Transaction) -> Operation[list[LimitInfo]]:
    inspector = yield from Inspector.read(tx)
    policies = inspector.outlook.policies
    overridden, lanes = yield [stored.OVERRIDDEN, (_PENDING, {})]
    pending: Counter[Scope] = Counter()
    for queue, task, jobs in lanes:
        pending.update(dict.fromkeys(policies.rules(queue, task).wide, jobs))

    keys: dict[Scope, list[str]] = {Scope(*x): [] for x in policies.rows}
    for queue, task, key in stored.gather(overridden):
        if key:
            keys.setdefault(Scope(queue, task), []).append(key)
    all_keys = {key for own in keys.values() for key in own}
    limiters = yield from reading.read(tx, policies, all_keys, reading.EVERYTHING)
    # A named limit that has room left may still have too little for the job that is next.
    costed = [inspector.outlook.lane((queue, task)) for queue, task, jobs in lanes if jobs]
    costed = [lane for lane in costed if lane.rules.has_costs]
    groups = yield from first_groups(tx, costed, _MOST_KEYS)
    _, of_groups = yield from inspector.of_limiters(tx, costed, groups)
    holds = {(x.limit, x.key): x for own in of_groups.values() for x in own}

    infos = []
    for scope in sorted(keys, key=lambda x: (not x.is_named, x)):
        row = limiters.stored.get(scope, NOTHING)
        infos += _of_wide_scope(limiters, scope, row, pending[scope])
        per_key = policies.of(*scope[:2]).per_key
        for key in sorted(keys[scope]):
            override = limiters.stored[*scope[:2], key].read_override()
            infos.append(_info(limiters, scope._replace(key=key), per_key, override, None))
    return [
        replace(x, hold=holds.get((x.limit, x.key), x.hold)) if x.limit and not x.per_key else x
        for x in infos
    ]


def _of_wide_scope(limiters: Limiters, scope: Scope, row: Stored, pending: int) -> list[LimitInfo]:
    declared, override = row._replace(override=None).policy_in_force(scope), row.read_override()
    is_for_keys = scope.is_named and bool(declared.per_key)
    parts = [
        (declared.limits, Override() if is_for_keys else override, False),
        (declared.per_key, override if is_for_keys else Override(), True),
    ]
    return [
        _info(limiters, scope, limits, own, pending, per_key=per_key)
        for limits, own, per_key in parts
        if limits.rate or limits.cap or own != Override()
    ]


def _text(rate: object) -> str | None:
    return None if rate is None else str(rate)


def _values(limits: Limits) -> LimitValues:
    return LimitValues(_text(limits.rate), limits.cap or None)


def _info(
    limiters: Limiters,
    scope: Scope,
    declared: Limits,
    override: Override,
    pending: int | None,
    *,
    per_key: bool = False,
) -> LimitInfo:
    limiter, in_force = limiters.limiter(scope), override.apply_to(declared)
    refusal = None if per_key else limiter.refusal()
    has_window = limiter.name and in_force.rate and not per_key
    queue, task, key, limit = map(scope.parts().get, ("queue", "task", "key", "limit"))
    given = LimitValues(_text(override.rate), override.cap)
    return LimitInfo(
        limit=limit,
        queue=queue,
        task=task,
        key=key,
        per_key=per_key,
        rate=_text(in_force.rate),
        max_concurrent=in_force.cap or None,
        declared=_values(declared),
        override=None if override == Override() else given,
        in_use=limiter.running,
        rate_used=sum(cost for _, cost in limiter.usage.window) if has_window else None,
        pending=pending,
        hold=describe(refusal) if refusal else None,
        rate_count=in_force.rate.count if in_force.rate else None,
        rate_period=in_force.rate.period if in_force.rate else None,
        tasks=tuple(sorted(limiters.policies.tasks_under(scope))) if scope.is_named else (),
    )
