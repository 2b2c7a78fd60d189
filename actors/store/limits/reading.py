"""Reading the limiters in one round trip, and storing what a transaction has done to them."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from actors.model.limiter import Scope
from actors.model.work import Claim
from actors.store.limits import running, stored
from actors.store.limits.limiters import Limiters
from actors.store.limits.policies import Policies
from actors.store.limits.running import Running
from actors.store.limits.stored import lock_name
from actors.store.sql.operation import Operation, Query
from actors.store.transaction import Transaction

_STATES = "SELECT id, state FROM actors_jobs WHERE id IN :ids"


class Counting(NamedTuple):
    """Which running jobs to count, for caps."""

    by_lane: bool = False
    tasks: Mapping[str, float] | None = {}
    """Whose unusual jobs to read, and from what time on. None for all."""


EVERYTHING = Counting(by_lane=True, tasks=None)


def read_policies(known: Policies) -> Operation[Policies]:
    rows = stored.gather((yield stored.UNKEYED_AND_ONE_MORE))
    wide = {scope: row for scope, row in rows.items() if not scope[2]}
    return known.renewed(wide, has_keyed_rows=len(wide) < len(rows))


def read(
    tx: Transaction,
    known: Policies,
    keys: Collection[str] = (),
    counting: Counting = Counting(),  # noqa: B008, since it is immutable
) -> Operation[Limiters]:
    """The limiters of all wide scopes, and of these keys."""
    queries: dict[str, Query] = {"wide": stored.UNKEYED_AND_ONE_MORE}
    if keys:
        queries["keyed"] = stored.of_keys(keys)
    if counting.by_lane:  # First, so a job that ends between the two is counted too high.
        tx.write_counts()  # This transaction may have finished jobs already.
        queries["by lane"] = running.BY_LANE
    if counting.tasks is None:
        queries["unusual"] = running.ALL_UNUSUAL
    elif counting.tasks:
        queries["unusual"] = running.unusual_of(counting.tasks, is_postgres=tx.dialect.concurrent)
    replies = dict(zip(queries, (yield list(queries.values())), strict=True))

    wide = stored.gather([row for row in replies["wide"] if not row[2]])
    policies = known.renewed(wide, has_keyed_rows=len(wide) < len(replies["wide"]))
    rows = wide | stored.gather(replies.get("keyed", ()))
    # A probe that crashed or was cancelled gave no answer, and makes way for another.
    stale_probes = []
    if probes := [
        probe for row in rows.values() if row.may_have_probes for probe in row.read_usage().probes
    ]:
        states = dict((yield _STATES, {"ids": probes}))
        stale_probes = [each for each in probes if states.get(each) != "running"]
    by_lane = list(map(Running._make, replies.get("by lane", ())))
    unusual = list(map(Running._make, replies.get("unusual", ())))
    return Limiters(policies, rows, tx.now, by_lane, unusual, stale_probes)


def lock_for_claims(
    tx: Transaction, claims: Iterable[Claim], also: Collection[Scope] = ()
) -> Operation[Limiters]:
    """Lock and read what limits these running jobs, and some more scopes. Caps are not counted."""
    origins = {claim.origin for claim in claims}
    policies = Policies(aliases={x.task: x.alias_of for x in origins if x.alias_of})
    keys = {*(x.key for x in origins), *(x.key for x in also)} - {""}
    lanes = {(origin.queue, origin.task) for origin in origins}
    while True:  # A task that has just been locked may turn out to list another limit.
        limiters = yield from read(tx, policies, keys)
        policies = limiters.policies
        locks = {name for lane in lanes for name in policies.rules(*lane).locks}
        locks.update(map(lock_name, also))
        if locks <= tx.locks or not tx.dialect.concurrent:
            return limiters
        tx.lock(locks)


def save(tx: Transaction, limiters: Limiters) -> None:
    if limiters.made:
        stored.save_usage(tx, [each for each in limiters.made.values() if each.changed])
