"""Stored policies, pauses and usage, and the limiters that a transaction makes from them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

from actors.model.limiter import Limiter, Scope, Usage
from actors.model.policy import Limits, SharedPolicy
from actors.model.records import EventKind
from actors.model.validation import MAX_COUNT
from actors.store.jobs.dependencies import states_of
from actors.store.schema.indexes import RUNNING_KEYED
from actors.store.schema.stored_json import read_policy, read_usage, write_policy, write_usage
from actors.store.sql.operation import Operation, Query
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_NO_POLICY = SharedPolicy()
_NO_LIMITS = Limits()

_SELECT = "SELECT queue, task, key, paused, policy, usage FROM actors_limits"
_UNKEYED = f"{_SELECT} WHERE key = ''"
# Caps keep no rows, and one look at the range shows that for any number of keys.
_KEYED = f"""
    {_SELECT} WHERE key IN :keys
    AND 1 = (SELECT 1 FROM actors_limits WHERE key BETWEEN :low AND :high ORDER BY key LIMIT 1)"""
_UPSERT = """
    INSERT INTO actors_limits ({names}) SELECT {names} FROM {rows} WHERE true
    ON CONFLICT (key, task, queue) DO UPDATE SET """
_SAVE_USAGE = _UPSERT + "usage = excluded.usage, idle_at = excluded.idle_at"
_SAVE_POLICY = _UPSERT + "policy = excluded.policy"
_SAVE_PAUSE = _UPSERT + "paused = excluded.paused"
_RUNNING = """
    SELECT queue, task, CAST(sum(running) AS bigint) FROM actors_counts GROUP BY queue, task"""
_RUNNING_BY_KEY = f"""
    SELECT key, count(*) FROM actors_jobs
    WHERE {RUNNING_KEYED} AND task = :task AND key BETWEEN :low AND :high GROUP BY key"""
_FORGET = """
    DELETE FROM actors_limits WHERE (key, task, queue) IN (
        SELECT key, task, queue FROM actors_limits
        WHERE idle_at < :now AND paused = 0 AND policy IS NULL LIMIT :limit {skip}
    ) RETURNING 1"""
_ANY_IDLE = "SELECT min(idle_at) FROM actors_limits WHERE paused = 0 AND policy IS NULL"

_ScopeKey = tuple[str, str, str]  # Equal to a `Scope`, and cheaper to make for each of many keys.


class InLane(Protocol):
    @property
    def queue(self) -> str: ...
    @property
    def task(self) -> str: ...


class _Stored(NamedTuple):
    paused: bool = False
    usage: str | None = None


_NOTHING_STORED = _Stored()


def lock_name(scope: Scope) -> str:
    """The lock of a queue's or a task's limits. Every release must spell it the same."""
    return f"({scope.queue!r}, {scope.task!r})"


def scopes_of(lanes: Iterable[InLane], aliases: Mapping[str, str]) -> set[Scope]:
    """The queue and the task of each."""
    return {
        scope
        for lane in lanes
        for scope in (Scope(lane.queue), Scope("", aliases.get(lane.task, lane.task)))
    }


class Limiters:
    """The limiters that one transaction sees. Scopes that nothing limits have none.

    A job that is stored under an alias has the limiters of its task's own name. Of what is stored
    for the alias, only a pause counts.
    """

    def __init__(self, tx: Transaction, aliases: Mapping[str, str] = {}) -> None:
        self.tx = tx
        self.aliases = aliases
        self._stored: dict[_ScopeKey, _Stored] = {}
        self._policies: dict[tuple[str, str], SharedPolicy] = {}
        self._running: dict[_ScopeKey, int] = {}
        self._limiters: dict[_ScopeKey, Limiter] = {}
        self._stored_keys: set[str] = set()
        self._limited_by_key: set[str] = set()
        self._stale_probes: set[int] = set()
        self._has_read = self._has_read_running = False
        self._locks_tried: set[Scope] = set()

    # Reading

    def read(self, *, with_running: bool = False) -> Operation[None]:
        """Read what limits queues and tasks. Caps also need to know how many jobs are running."""
        queries: list[Query] = [(_UNKEYED, {})]
        if with_running:
            self.tx.write_counts()  # This transaction may have finished jobs already.
            queries.append((_RUNNING, {}))
        stored, *counts = yield queries
        self._has_read, self._has_read_running = True, with_running
        self._running.clear()
        for queue, task, running in counts[0] if counts else ():
            for whole in ((queue, "", ""), ("", self.own_name(task), "")):
                self._running[whole] = self._running.get(whole, 0) + running
        yield from self._take_in(stored)

    def lock_and_read(
        self, lanes: Collection[InLane], *, wait: bool = True, also_lock: Collection[Scope] = ()
    ) -> Operation[set[Scope]]:
        """Make sure that the limits of these lanes were read under their locks.

        Unless it may `wait`, this returns the scopes that others have locked.
        """
        if not self._has_read:
            yield from self.read()
        limited = self.limited_among(lanes)
        if not (limited or also_lock):
            return set()
        tx, has_caps = self.tx, self.any_capped(limited)
        wanted = {*limited, *also_lock} if tx.dialect.concurrent else set()
        missing = {
            scope for scope in wanted - self._locks_tried if lock_name(scope) not in tx.locks
        }
        if missing:
            self._locks_tried |= missing
            (tx.lock if wait else tx.try_lock)(map(lock_name, missing))
        if missing or (has_caps and not self._has_read_running):
            yield from self.read(with_running=has_caps)
        return {scope for scope in wanted if lock_name(scope) not in tx.locks}

    def read_keys(self, task: str, keys: Collection[str]) -> Operation[None]:
        """Read what limits these keys. Their task's lock covers them."""
        if not (keys := [key for key in keys if key]):
            return
        task = self.own_name(task)
        bounds = {"task": task, "keys": keys, "low": min(keys), "high": max(keys)}
        queries: list[Query] = [(_KEYED, bounds)]
        if self.policy(task=task).per_key.cap:
            names = [task, *(alias for alias, own in self.aliases.items() if own == task)]
            queries += [(_RUNNING_BY_KEY, bounds | {"task": name}) for name in names]
        stored, *counts = yield queries
        by_key: dict[_ScopeKey, int] = {}
        for key, running in chain.from_iterable(counts):
            by_key["", task, key] = by_key.get(("", task, key), 0) + running
        self._running |= by_key
        yield from self._take_in(stored)

    def _take_in(self, rows: Sequence[Any]) -> Operation[None]:
        probes: list[int] = []
        for queue, task, key, paused, policy, usage in rows:
            self._stored[queue, task, key] = _Stored(paused > 0, usage)
            self._stored_keys.add(key)
            if policy and task not in self.aliases:
                self._policies[queue, task] = read_policy(policy)
                if self._policies[queue, task].per_key:
                    self._limited_by_key.add(task)
            if usage and not usage.endswith("0.0, []]"):  # As it does while a breaker is closed.
                probes += read_usage(usage).probes
        if probes:
            # A probe that crashed or was cancelled gave no answer, and makes way for another.
            states = yield from states_of(probes, lock=False)
            self._stale_probes.update(each for each in probes if states.get(each) != "running")

    # What was read

    def own_name(self, task: str) -> str:
        return self.aliases.get(task, task)

    def policy(self, queue: str = "", task: str = "") -> SharedPolicy:
        return self._policies.get((queue, self.aliases.get(task, task)), _NO_POLICY)

    def is_stored(self, scope: Scope) -> bool:
        return scope in self._stored

    def is_paused(self, queue: str, task: str) -> bool:
        return any(self._stored[scope].paused for scope in self._stored_scopes(queue, task))

    def limited_among(self, lanes: Collection[InLane]) -> frozenset[Scope]:
        """Those of their queues and tasks that have limits."""
        scopes = scopes_of(lanes, self.aliases) if self._policies else ()
        policies = {scope: self.policy(scope.queue, scope.task) for scope in scopes}
        return frozenset(scope for scope, each in policies.items() if each.limits or each.per_key)

    def any_capped(self, scopes: Iterable[Scope]) -> bool:
        return any(self.policy(scope.queue, scope.task).limits.cap for scope in scopes)

    def most_at_once(self, queue: str, task: str) -> int:
        """The most jobs of a lane that its limits could ever let one claim take."""
        if not self._policies:
            return MAX_COUNT
        of_task = self.policy(task=task)
        limits = self.policy(queue).limits, of_task.limits, of_task.per_key
        return min(each.most_at_once for each in limits)

    # Limiters

    def of_lane(self, queue: str, task: str) -> list[Limiter]:
        return list(map(self.limiter, self._stored_scopes(queue, task)))

    def of_key(self, queue: str, task: str, key: str) -> list[Limiter]:
        own = self.aliases.get(task, task)
        if key and key in self._stored_keys:
            scopes = [("", own, key), ("", "", key), (queue, "", key), (queue, own, key)]
            if own != task:
                scopes += [("", task, key), (queue, task, key)]
            return [self.limiter(x) for x in scopes if x in self._stored or self._limits_of(x)]
        return [self.limiter(("", own, key))] if key and own in self._limited_by_key else []

    def limiter(self, scope: _ScopeKey) -> Limiter:
        """The scope's limiter, even if nothing limits it yet."""
        if limiter := self._limiters.get(scope):
            return limiter
        paused, text = self._stored.get(scope, _NOTHING_STORED)
        usage = read_usage(text) if text else Usage()
        if usage.probes:
            usage.probes = [each for each in usage.probes if each not in self._stale_probes]
        limits, running = self._limits_of(scope), self._running.get(scope, 0)
        limiter = self._limiters[scope] = Limiter(
            scope, limits, usage, self.tx.now, paused, running
        )
        return limiter

    def paused(self) -> list[Limiter]:
        """The limiters of the paused scopes among those that were read."""
        return [self.limiter(scope) for scope, stored in self._stored.items() if stored.paused]

    def save(self) -> None:
        rows = [
            (*scope, write_usage(limiter.usage), limiter.idle_at())
            for scope, limiter in self._limiters.items()
            if limiter.changed
        ]
        if rows:
            self.tx.defer(
                _SAVE_USAGE, {"rows": Rows.of("queue task key usage idle_at", sorted(rows))}
            )

    def _stored_scopes(self, queue: str, task: str) -> list[_ScopeKey]:
        if not self._stored:
            return []
        scopes = [(queue, "", ""), ("", task, ""), (queue, task, "")]
        if own := self.aliases.get(task):
            scopes += [("", own, ""), (queue, own, "")]
        return [each for each in scopes if each in self._stored]

    def _limits_of(self, scope: _ScopeKey) -> Limits:
        queue, task, key = scope
        policy = self._policies.get((queue, task))
        return _NO_LIMITS if policy is None else policy.per_key if key else policy.limits


def store_policies(tx: Transaction, policies: Mapping[Scope, SharedPolicy]) -> Operation[None]:
    stored = {Scope(*scope): policy for *scope, _, policy, _ in (yield _UNKEYED, {})}
    texts = {scope: write_policy(policy) for scope, policy in policies.items()}
    if changed := sorted(scope for scope, text in texts.items() if text != stored.get(scope)):
        tx.lock(map(lock_name, changed))
        rows = [(*scope, texts[scope]) for scope in changed]
        tx.defer(_SAVE_POLICY, {"rows": Rows.of("queue task key policy", rows)})
        tx.wakeups.add(Topic.READY)


def set_paused(tx: Transaction, scope: Scope, paused: bool) -> Operation[bool]:
    """False if the scope was so already."""
    rows = yield _KEYED, {"keys": [scope.key], "low": scope.key, "high": scope.key}
    was_paused = any(flag for *stored, flag, _, _ in rows if Scope(*stored) == scope)
    if paused != was_paused:
        tx.defer(_SAVE_PAUSE, {"rows": Rows.of("queue task key paused", [(*scope, int(paused))])})
        tx.record(EventKind.PAUSED if paused else EventKind.RESUMED, None, scope)
        tx.wakeups.add(Topic.READY)
    return paused != was_paused


def any_idle(tx: Transaction) -> Operation[bool]:
    [(earliest,)] = yield _ANY_IDLE, {}
    return earliest is not None and earliest < tx.now


def forget_idle(tx: Transaction, limit: int) -> Operation[bool]:
    """Delete usage that has run out, so that keys which come and go leave nothing behind."""
    return bool((yield _FORGET, {"now": tx.now, "limit": limit}))
