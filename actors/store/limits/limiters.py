"""The limiters that one transaction sees.

A job comes under its queue, its task, and each named limit that the task lists. Those are its
wide scopes. Each may limit all its jobs together, and each key by itself. On PostgreSQL a wide
scope has a lock, which covers its keys too.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import groupby
from operator import attrgetter
from typing import Protocol

from actors.model.limiter import NAMED, Limiter, Scope, Usage
from actors.model.policy import Limits, SharedPolicy
from actors.model.validation import MAX_COUNT
from actors.model.work import Claim
from actors.store.jobs.dependencies import states_of
from actors.store.limits import running, stored
from actors.store.limits.running import Running
from actors.store.limits.stored import NOTHING, ScopeKey, Stored, lock_name
from actors.store.sql.operation import Operation, Query
from actors.store.transaction import Transaction

_NO_POLICY = SharedPolicy()
_NO_LIMITS = Limits()
_lane = attrgetter("queue", "task")


class InLane(Protocol):
    @property
    def queue(self) -> str: ...
    @property
    def task(self) -> str: ...


class Limiters:
    """Scopes that nothing limits have no limiter.

    A job that is stored under an alias has the limiters of its task's own name. Of what is stored
    for the alias, only a pause counts.
    """

    def __init__(self, tx: Transaction, aliases: Mapping[str, str] = {}) -> None:
        self.tx = tx
        self.aliases = aliases
        self.stored: dict[ScopeKey, Stored] = {}
        self.lined_up: list[Limiter] = []
        """Those whose lines are to be saved."""
        self.any_probing = False
        """Whether any limiter so far has a breaker that is not closed."""
        self._policies: dict[tuple[str, str], SharedPolicy] = {}
        self._running: dict[ScopeKey, int] = {}
        self._tasks_in_queue: dict[str, list[str]] = {}
        self._limiters: dict[ScopeKey, Limiter] = {}
        self._stored_keys: set[str] = set()
        self._keyed_scopes: dict[tuple[str, str], list[Scope]] = {}
        self._per_key_scopes: dict[tuple[str, str], list[tuple[str, str]]] = {}
        self._limits_of_aliases: dict[str, tuple[str, ...]] = {}
        self._stale_probes: set[int] = set()
        self._has_read = self._has_read_running = False
        self._locks_tried: set[Scope] = set()

    # Reading

    def read(self, *, with_running: bool = False) -> Operation[None]:
        """Read what limits wide scopes. Caps also need to know what is running."""
        if with_running:
            self.tx.write_counts()  # This transaction may have finished jobs already.
        rows, *counts = yield [stored.UNKEYED, *(running.BY_LANE if with_running else ())]
        self._has_read, self._has_read_running = True, with_running
        found = stored.gather(rows)
        self._policies = {
            scope[:2]: each.policy_in_force(scope)
            for scope, each in found.items()
            if each.has_policy and (scope[0] == NAMED or scope[1] not in self.aliases)
        }
        self._keyed_scopes, self._per_key_scopes = {}, {}
        policies = self._policies.values()
        self._limits_of_aliases = {alias: x.named for x in policies for alias in x.aliases}
        if counts:
            self._count_running(*[list(map(Running._make, each)) for each in counts])
        yield from self._take_in(found)

    def _count_running(self, by_lane: list[Running], unusual: list[Running]) -> None:
        totals: dict[ScopeKey, int] = {}
        self._tasks_in_queue = {}
        for each in by_lane:
            self._tasks_in_queue.setdefault(each.queue, []).append(each.task)
            for scope in self.wide_scopes(each.queue, each.task) if each.jobs else ():
                totals[scope] = totals.get(scope, 0) + each.jobs
        for lane, of_lane in groupby(sorted(unusual, key=_lane), _lane):
            alike = list(of_lane)
            jobs = sum([each.jobs for each in alike])
            for scope in self.wide_scopes(*lane):
                totals[scope] = totals.get(scope, 0) + running.total(alike, scope.limit) - jobs
        self._running = totals

    def lock_and_read(
        self, lanes: Collection[InLane], *, wait: bool = True, also_lock: Collection[Scope] = ()
    ) -> Operation[set[Scope]]:
        """Make sure that the limits of these lanes were read under their locks.

        Unless it may `wait`, this returns the scopes that others have locked.
        """
        if not self._has_read:
            yield from self.read()
        tx = self.tx
        while True:  # A task that we have just locked may turn out to list another limit.
            limited = {scope for lane in lanes for scope in self.locks_of(lane)}
            has_caps = self.any_capped(limited)
            wanted = {*limited, *also_lock} if tx.dialect.concurrent else set()
            missing = {x for x in wanted - self._locks_tried if lock_name(x) not in tx.locks}
            if not missing and (self._has_read_running or not has_caps):
                return {scope for scope in wanted if lock_name(scope) not in tx.locks}
            self._locks_tried |= missing
            (tx.lock if wait else tx.try_lock)(map(lock_name, missing))
            yield from self.read(with_running=has_caps)

    def lock_for_claims(
        self, claims: Iterable[Claim], also: Collection[Scope] = ()
    ) -> Operation[None]:
        """Lock and read all that limits these running jobs, and some more scopes."""
        by_lane: dict[Scope, set[str]] = {}
        aliases = {}
        for origin in {claim.origin for claim in claims}:
            by_lane.setdefault(Scope(origin.queue, origin.task), set()).add(origin.key)
            if origin.alias_of:
                aliases[origin.task] = origin.alias_of
        self.aliases = aliases
        yield from self.lock_and_read(by_lane.keys(), also_lock={Scope(*x[:2]) for x in also})
        for lane, keys in sorted(by_lane.items()):
            if self._keyed_scopes_of(lane.queue, lane.task):
                yield from self.read_keys(lane, keys)
        if keyed := [scope for scope in also if scope.key]:
            rows = yield stored.of_keys({x.task for x in keyed}, {x.key for x in keyed})
            yield from self._take_in(stored.gather(rows))

    def read_keys(self, lane: InLane, keys: Collection[str]) -> Operation[None]:
        """Read what limits these keys in a lane."""
        if keys := [key for key in keys if key]:
            scopes = [*self.wide_scopes(lane.queue, lane.task), Scope(lane.queue, lane.task)]
            yield from self.read_keys_under(scopes, keys)

    def read_keys_under(self, wide: list[Scope], keys: Collection[str]) -> Operation[None]:
        queries: list[Query] = [stored.of_keys({scope.task for scope in wide}, keys)]
        if capped := [scope for scope in wide if self._caps_keys(scope)]:
            queries.append(running.by_key({x for s in capped for x in self.tasks_under(s)}, keys))
        rows, *counts = yield queries
        totals: dict[ScopeKey, int] = {}
        for each in map(Running._make, counts[0] if counts else ()):
            for scope in self._keyed_scopes_of(each.queue, each.task):
                if scope in capped:
                    keyed = scope.queue, scope.task, each.key
                    totals[keyed] = totals.get(keyed, 0) + running.total([each], scope.limit)
        self._running |= totals
        yield from self._take_in(stored.gather(rows))

    def _take_in(self, found: dict[ScopeKey, Stored]) -> Operation[None]:
        self.stored |= found
        self._stored_keys.update(key for _, _, key in found)
        probes = [
            probe
            for each in found.values()
            if each.usage and not each.usage.endswith("0.0, []]")  # As while a breaker is closed.
            for probe in each.read_usage().probes
        ]
        if probes:
            # A probe that crashed or was cancelled gave no answer, and makes way for another.
            states = yield from states_of(probes, lock=False)
            self._stale_probes.update(each for each in probes if states.get(each) != "running")

    # What was read

    def own_name(self, task: str) -> str:
        return self.aliases.get(task, task)

    def names_of(self, task: str) -> list[str]:
        own = self.own_name(task)
        return [own, *(alias for alias, name in self.aliases.items() if name == own)]

    def policy(self, queue: str = "", task: str = "") -> SharedPolicy:
        return self._policies.get((queue, task if queue else self.own_name(task)), _NO_POLICY)

    def named_limits_of(self, task: str) -> tuple[str, ...]:
        return self.policy(task=task).named or self._limits_of_aliases.get(task, ())

    def wide_scopes(self, queue: str, task: str) -> list[Scope]:
        named = map(Scope.of_limit, self.named_limits_of(task))
        return [Scope(queue), Scope("", self.own_name(task)), *named]

    def tasks_under(self, scope: Scope) -> list[str]:
        """The names that the jobs of a wide scope are stored under."""
        if scope.is_named:
            listing = [task for (_, task), x in self._policies.items() if scope.task in x.named]
            aliases = [x for x, named in self._limits_of_aliases.items() if scope.task in named]
            return [*aliases, *(name for task in listing for name in self.names_of(task))]
        if scope.task:
            return self.names_of(scope.task)
        return self._tasks_in_queue.get(scope.queue, [])

    def all_have_keys(self, lane: InLane) -> bool:
        """Whether its task refuses calls without one."""
        policies = [self.policy(*scope[:2]) for scope in self.wide_scopes(lane.queue, lane.task)]
        return any(policy.per_key or policy.ordered for policy in policies)

    def is_paused(self, queue: str, task: str) -> bool:
        scopes = self._stored_scopes(queue, task)
        return bool(scopes) and any(self.stored[scope].paused for scope in scopes)

    def locks_of(self, lane: InLane) -> frozenset[Scope]:
        """Those of its wide scopes that have limits."""
        if not self._policies:
            return frozenset()
        return frozenset(
            scope
            for scope in self.wide_scopes(lane.queue, lane.task)
            if (policy := self.policy(scope.queue, scope.task)).limits or policy.limits_keys
        )

    def any_capped(self, scopes: Iterable[Scope]) -> bool:
        policies = (self.policy(scope.queue, scope.task) for scope in scopes)
        return any(each.limits.cap or each.has_key_overrides for each in policies)

    def most_at_once(self, queue: str, task: str) -> int:
        """The most jobs of a lane that its limits could ever let one claim take."""
        if not self._policies:
            return MAX_COUNT
        policies = [self.policy(x.queue, x.task) for x in self.wide_scopes(queue, task)]
        return min(each.most_at_once for x in policies for each in (x.limits, x.per_key))

    # Limiters

    def of_lane(self, queue: str, task: str) -> list[Limiter]:
        return list(map(self.limiter, self._stored_scopes(queue, task)))

    def of_key(self, queue: str, task: str, key: str) -> list[Limiter]:
        if not key:
            return []
        if key not in self._stored_keys:
            return [self.limiter((*x, key)) for x in self._limiting_each_key(queue, task)]
        own = self.own_name(task)
        scopes = [(x.queue, x.task, key) for x in self.wide_scopes(queue, task)]
        scopes += [("", "", key), (queue, own, key)]
        if own != task:
            scopes += [("", task, key), (queue, task, key)]
        return [self.limiter(x) for x in scopes if x in self.stored or self._limits_of(x)]

    def limiter(self, scope: ScopeKey) -> Limiter:
        """The scope's limiter, even if nothing limits it yet."""
        if limiter := self._limiters.get(scope):
            return limiter
        row = self.stored.get(scope, NOTHING)
        usage = Usage() if row is NOTHING else row.read_usage()
        if usage.probes:
            usage.probes = [each for each in usage.probes if each not in self._stale_probes]
        limits, in_use = self._limits_of(scope), self._running.get(scope, 0)
        limiter = Limiter(scope, limits, usage, self.tx.now, row.paused, in_use)
        self._limiters[scope] = limiter
        self.any_probing |= limiter.probing
        return limiter

    def save(self) -> None:
        if self._limiters:
            changed = [each for each in self._limiters.values() if each.changed]
            stored.save_usage(self.tx, changed, self.lined_up)

    def _stored_scopes(self, queue: str, task: str) -> list[ScopeKey]:
        if not self.stored:
            return []
        scopes: list[ScopeKey] = [*self.wide_scopes(queue, task), (queue, task, "")]
        if own := self.aliases.get(task):
            scopes += [("", task, ""), (queue, own, "")]
        return [each for each in scopes if each in self.stored]

    def _keyed_scopes_of(self, queue: str, task: str) -> list[Scope]:
        """Those of a lane's wide scopes that may limit a key."""
        if (scopes := self._keyed_scopes.get((queue, task))) is None:
            scopes = self._keyed_scopes[queue, task] = [
                x for x in self.wide_scopes(queue, task) if self.policy(*x[:2]).limits_keys
            ]
        return scopes

    def _limiting_each_key(self, queue: str, task: str) -> list[tuple[str, str]]:
        if (scopes := self._per_key_scopes.get((queue, task))) is None:
            wide = [scope[:2] for scope in self._keyed_scopes_of(queue, task)]
            scopes = self._per_key_scopes[queue, task] = [
                x for x in wide if self.policy(*x).per_key
            ]
        return scopes

    def _caps_keys(self, scope: Scope) -> bool:
        policy = self.policy(scope.queue, scope.task)
        return bool(policy.per_key.cap or policy.has_key_overrides)

    def _limits_of(self, scope: ScopeKey) -> Limits:
        queue, task, key = scope
        if (policy := self._policies.get((queue, task))) is None:
            return _NO_LIMITS
        if key and policy.has_key_overrides:
            return self.stored.get(scope, NOTHING).read_override().apply_to(policy.per_key)
        return policy.per_key if key else policy.limits
