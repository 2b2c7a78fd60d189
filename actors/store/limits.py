"""Stored policies, pauses and usage, and the limiters that a transaction makes from them."""

import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

from actors.model.limiter import Limiter, Scope, Usage
from actors.model.policy import Breaker, Limits, SharedPolicy
from actors.model.rates import Rate
from actors.model.records import EventKind
from actors.store.jobs.dependencies import states_of
from actors.store.schema.migrate import RUNNING_KEYED
from actors.store.sql.dialects import Operation, Rows
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_NO_POLICY = SharedPolicy()
_NO_LIMITS = Limits()
_USAGE_FIELDS = [each.name for each in dataclasses.fields(Usage)]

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


def _write_policy(policy: SharedPolicy) -> str | None:
    return None if policy == _NO_POLICY else json.dumps(dataclasses.asdict(policy))


@lru_cache(maxsize=4096)
def _read_policy(text: str) -> SharedPolicy:
    def limits(rate: Any, cap: int, budget: Any, breaker: Any) -> Limits:
        rate, budget = (each and Rate(each["text"], each["burst"]) for each in (rate, budget))
        return Limits(rate, cap, budget, breaker and Breaker(**breaker))

    data = json.loads(text)
    return SharedPolicy(
        limits(**data["limits"]), limits(**data["per_key"]), data["lifo"], data["weight"]
    )


class Limiters:
    """The limiters that one transaction sees. Scopes that nothing limits have none."""

    def __init__(self, tx: Transaction) -> None:
        self.tx = tx
        self._rows: dict[tuple[str, str, str], tuple[int, str | None]] = {}
        self._policies: dict[tuple[str, str], SharedPolicy] = {}
        self._running: dict[tuple[str, str, str], int] = {}
        self._limiters: dict[tuple[str, str, str], Limiter] = {}
        self._keys_with_rows: set[str] = set()
        self._limited_by_key: set[str] = set()
        self._stale_probes: set[int] = set()

    def policy(self, queue: str = "", task: str = "") -> SharedPolicy:
        return self._policies.get((queue, task), _NO_POLICY)

    def open(
        self,
        lanes: Collection[tuple[str, str]],
        *,
        lock: bool = True,
        wait: bool = True,
        also_lock: Sequence[str] = (),
    ) -> Operation[set[tuple[str, str]]]:
        """Read what limits these (queue, task) pairs, and lock the scopes that have limits.

        Unless it may `wait`, this returns the scopes that others have locked.
        """
        yield from self._read(_UNKEYED, {})
        scopes = {scope for queue, task in lanes for scope in ((queue, ""), ("", task))}
        limited = [
            (scope, policy)
            for scope, policy in self._policies.items()
            if scope in scopes and (policy.limits or policy.per_key)
        ]
        wanted = [scope for scope, _ in limited] + [("", task) for task in also_lock]
        busy = set()
        if wanted and lock and self.tx.dialect.concurrent:
            if wait:
                yield from self.tx.lock(map(repr, wanted))
            for scope in () if wait else wanted:
                if not (yield from self.tx.try_lock(repr(scope))):
                    busy.add(scope)
            yield from self._read(_UNKEYED, {})
        if any(policy.limits.cap for _, policy in limited):
            yield from self.tx.write_counts()  # Others may have shared this transaction.
            for queue, task, running in (yield _RUNNING, {}):
                for whole in ((queue, "", ""), ("", task, "")):
                    self._running[whole] = self._running.get(whole, 0) + running
        return busy

    def open_keys(self, task: str, keys: Collection[str]) -> Operation[None]:
        """Read what limits these keys. Their task's lock covers them."""
        if keys := [key for key in keys if key]:
            bounds = {"task": task, "keys": keys, "low": min(keys), "high": max(keys)}
            yield from self._read(_KEYED, bounds)
            if self.policy(task=task).per_key.cap:
                for key, running in (yield _RUNNING_BY_KEY, bounds):
                    self._running["", task, key] = running

    def _read(self, statement: str, parameters: dict[str, Any]) -> Operation[None]:
        probes: list[int] = []
        for queue, task, key, paused, policy, usage in (yield statement, parameters):
            self._rows[queue, task, key] = paused, usage
            self._keys_with_rows.add(key)
            if policy:
                self._policies[queue, task] = _read_policy(policy)
                if self._policies[queue, task].per_key:
                    self._limited_by_key.add(task)
            if usage and not usage.endswith("[]]"):
                probes += Usage(*json.loads(usage)).probes
        if probes:
            # A probe that crashed or was cancelled gave no answer, and makes way for another.
            states = yield from states_of(probes, lock=False)
            self._stale_probes.update(each for each in probes if states.get(each) != "running")

    def of_lane(self, queue: str, task: str) -> list[Limiter]:
        if not self._rows:
            return []
        scopes = (queue, "", ""), ("", task, ""), (queue, task, "")
        return [self.limiter(each) for each in scopes if each in self._rows]

    def of_key(self, queue: str, task: str, key: str) -> list[Limiter]:
        if key and key in self._keys_with_rows:
            scopes = ("", task, key), ("", "", key), (queue, "", key), (queue, task, key)
            return [
                self.limiter(each) for each in scopes if each in self._rows or self._limits(each)
            ]
        return [self.limiter(("", task, key))] if key and task in self._limited_by_key else []

    def limiter(self, scope: tuple[str, str, str]) -> Limiter:
        """The scope's limiter, even if nothing limits it yet."""
        if limiter := self._limiters.get(scope):
            return limiter
        paused, text = self._rows.get(scope, (0, None))
        usage = Usage(*json.loads(text)) if text else Usage()
        if usage.probes:
            usage.probes = [each for each in usage.probes if each not in self._stale_probes]
        limits, running = self._limits(scope), self._running.get(scope, 0)
        limiter = self._limiters[scope] = Limiter(
            scope, limits, usage, self.tx.now, paused > 0, running
        )
        return limiter

    def _limits(self, scope: tuple[str, str, str]) -> Limits:
        policy = self._policies.get(scope[:2])
        return _NO_LIMITS if policy is None else policy.per_key if scope[2] else policy.limits

    def paused(self) -> list[Limiter]:
        """The limiters of the paused scopes among those that were read."""
        return [self.limiter(scope) for scope, (paused, _) in self._rows.items() if paused]

    def save(self) -> Operation[None]:
        rows = [
            (
                *scope,
                json.dumps([getattr(limiter.usage, n) for n in _USAGE_FIELDS]),
                limiter.idle_at(),
            )
            for scope, limiter in self._limiters.items()
            if limiter.changed
        ]
        if rows:
            yield _SAVE_USAGE, {"rows": Rows.of("queue task key usage idle_at", sorted(rows))}


def store_policies(tx: Transaction, policies: Mapping[Scope, SharedPolicy]) -> Operation[None]:
    stored = {Scope(*row[:3]): row[4] for row in (yield _UNKEYED, {})}
    texts = {scope: _write_policy(policy) for scope, policy in policies.items()}
    if rows := [(*scope, text) for scope, text in texts.items() if text != stored.get(scope)]:
        yield from tx.lock(repr(row[:2]) for row in rows)
        yield _SAVE_POLICY, {"rows": Rows.of("queue task key policy", sorted(rows))}
        tx.wakeups.add(Topic.READY)


def set_paused(tx: Transaction, scope: Scope, paused: bool) -> Operation[bool]:
    rows = yield _KEYED, {"keys": [scope.key], "low": scope.key, "high": scope.key}
    if changed := paused != any(row[3] for row in rows if tuple(row[:3]) == scope):
        yield _SAVE_PAUSE, {"rows": Rows.of("queue task key paused", [(*scope, int(paused))])}
        tx.record(EventKind.PAUSED if paused else EventKind.RESUMED, None, scope)
        tx.wakeups.add(Topic.READY)
    return changed


def any_idle(tx: Transaction) -> Operation[bool]:
    [(earliest,)] = yield _ANY_IDLE, {}
    return earliest is not None and earliest < tx.now


def forget_idle(tx: Transaction, limit: int) -> Operation[bool]:
    """Delete usage that has run out, so that keys which come and go leave nothing behind."""
    return bool((yield _FORGET, {"now": tx.now, "limit": limit}))
