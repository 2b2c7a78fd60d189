"""Correcting what running jobs are charged, once their handlers know the true costs."""

import json
from collections.abc import Sequence

from actors.model.limit import Costs, read_costs
from actors.model.limiter import Scope
from actors.model.work import Claim
from actors.store.limits import stored
from actors.store.limits.limiters import Limiters
from actors.store.limits.running import set_charges
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_CHARGES = """
    SELECT id, token, coalesce(charged, costs) FROM actors_jobs
    WHERE id IN :ids AND (state = 'running') IS TRUE"""


def correct(
    tx: Transaction, limiters: Limiters, reports: Sequence[tuple[Claim, Costs]]
) -> Operation[None]:
    """Charge or refund the difference. The job keeps its estimate, for any later attempt."""
    rows = yield _CHARGES, {"ids": [claim.id for claim, _ in reports]}
    charges = {(job, token): charge for job, token, charge in rows}
    changed = []
    for claim, costs in reports:
        origin = claim.origin
        if (claim.id, origin.token) not in charges:
            continue
        old = read_costs(charges[claim.id, origin.token])
        own = limiters.of_lane(origin.queue, origin.task)
        for limiter in own + limiters.of_key(origin.queue, origin.task, origin.key):
            if limiter.name in costs and (change := costs[limiter.name] - old.get(limiter.name, 1)):
                limiter.correct(origin.claimed_at, change)
                if change < 0 and limiter.scope[2]:
                    stored.announce(tx, Scope(*limiter.scope))
                tx.wakeups.add(Topic.READY)
        if (new := {**old, **costs}) != old:
            changed.append((claim.id, json.dumps(new)))
    if changed:
        tx.defer(*set_charges(changed))
