"""The limiters as one transaction has read them (`reading.py`). Nothing here does any I/O."""

from collections.abc import Collection, Mapping, Sequence

from actors.model.limiter import Limiter, Scope
from actors.model.policy import Limits
from actors.store.limits.policies import Policies
from actors.store.limits.running import Running, total
from actors.store.limits.stored import NOTHING, ScopeKey, Stored

_NO_LIMITS = Limits()


class Limiters:
    """Scopes that nothing limits have no limiter."""

    def __init__(
        self,
        policies: Policies = Policies(),  # noqa: B008, since it is never changed
        stored: Mapping[ScopeKey, Stored] = {},
        now: float = 0.0,
        by_lane: Sequence[Running] = (),
        unusual: Sequence[Running] = (),
        stale_probes: Collection[int] = (),
    ) -> None:
        """`by_lane` and `unusual` are what is running: see `running.py`."""
        self.policies = policies
        self.stored = stored
        self.now = now
        self.unusual = unusual
        self.made: dict[ScopeKey, Limiter] = {}
        self._stale_probes = stale_probes
        self._stored_keys = {key for _, _, key in stored}
        self._by_lane = by_lane
        self._by_key: dict[str, list[Running]] = {}
        for each in unusual:
            self._by_key.setdefault(each.key, []).append(each)
        self._in_use: dict[ScopeKey, int] | None = None

    def of_lane(self, queue: str, task: str) -> list[Limiter]:
        return list(map(self.limiter, self.policies.stored_scopes(queue, task)))

    def of_key(self, queue: str, task: str, key: str) -> list[Limiter]:
        policies = self.policies
        if not key:
            return []
        if key not in self._stored_keys:
            limiters = []
            for wide, limits in policies.per_key_limits(queue, task):
                if (limiter := self.made.get(scope := (*wide, key))) is None:
                    in_use = self._in_use_by_key(scope) if key in self._by_key else 0
                    limiter = self.made[scope] = Limiter(
                        scope, limits, None, self.now, False, in_use
                    )
                limiters.append(limiter)
            return limiters
        own = policies.own_name(task)
        scopes = [(x.queue, x.task, key) for x in policies.wide_scopes(queue, task)]
        scopes += [("", "", key), (queue, own, key)]
        if own != task:
            scopes += [("", task, key), (queue, task, key)]
        return [self.limiter(x) for x in scopes if x in self.stored or self._limits_of(x)]

    def limiter(self, scope: ScopeKey) -> Limiter:
        """The scope's limiter, even if nothing limits it yet."""
        if limiter := self.made.get(scope):
            return limiter
        usage, row = None, self.stored.get(scope, NOTHING)
        if row.usage and (usage := row.read_usage()).probes:
            usage.probes = [each for each in usage.probes if each not in self._stale_probes]
        in_use = self._in_use_by_key(scope) if scope[2] else self._in_use_as_a_whole(scope)
        limiter = Limiter(scope, self._limits_of(scope), usage, self.now, row.paused, in_use)
        self.made[scope] = limiter
        return limiter

    def _in_use_by_key(self, scope: ScopeKey) -> int:
        if not (of_key := self._by_key.get(scope[2])):
            return 0
        wide, scopes_of = Scope(*scope[:2]), self.policies.wide_scopes
        return total([x for x in of_key if wide in scopes_of(x.queue, x.task)], wide.limit)

    def _in_use_as_a_whole(self, scope: ScopeKey) -> int:
        if self._in_use is None:
            in_use: dict[ScopeKey, int] = {}
            self._in_use = in_use
            for each in self._by_lane:
                for wide in self.policies.wide_scopes(each.queue, each.task) if each.jobs else ():
                    in_use[wide] = in_use.get(wide, 0) + each.jobs
            for each in self.unusual if self._by_lane else ():
                for wide in self.policies.wide_scopes(each.queue, each.task) if each.charge else ():
                    in_use[wide] = in_use.get(wide, 0) + total([each], wide.limit) - each.jobs
        return self._in_use.get(scope, 0)

    def _limits_of(self, scope: ScopeKey) -> Limits:
        queue, task, key = scope
        if (policy := self.policies.in_force.get((queue, task))) is None:
            return _NO_LIMITS
        if key and policy.has_key_overrides:
            return self.stored.get(scope, NOTHING).read_override().apply_to(policy.per_key)
        return policy.per_key if key else policy.limits
