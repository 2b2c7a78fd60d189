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
        self._by_lane = [each for each in by_lane if each.jobs]
        self._by_key: dict[str, list[Running]] = {}
        for each in unusual:
            self._by_key.setdefault(each.key, []).append(each)

    def of_lane(self, queue: str, task: str) -> list[Limiter]:
        return list(map(self.limiter, self.policies.rules(queue, task).stored))

    def of_key(self, queue: str, task: str, key: str) -> list[Limiter]:
        if not key:
            return []
        rules = self.policies.rules(queue, task)
        if key not in self._stored_keys:
            return [self.limiter((*wide, key)) for wide in rules.per_key]
        names = task, self.policies.own_name(task)
        wider = [x[:2] for x in rules.wide] + [(x, y) for x in ("", queue) for y in ("", *names)]
        scopes = [(*each, key) for each in dict.fromkeys(wider)]
        return [self.limiter(x) for x in scopes if x in self.stored or self._limits_of(x)]

    def limiter(self, scope: ScopeKey) -> Limiter:
        """The scope's limiter, even if nothing limits it yet."""
        if limiter := self.made.get(scope):
            return limiter
        usage, row = None, self.stored.get(scope, NOTHING)
        if row.usage and (usage := row.read_usage()).probes:
            usage.probes = [each for each in usage.probes if each not in self._stale_probes]
        is_used = scope[2] in self._by_key if scope[2] else self._by_lane
        in_use = self._in_use(scope) if is_used else 0
        limiter = Limiter(scope, self._limits_of(scope), usage, self.now, row.paused, in_use)
        self.made[scope] = limiter
        return limiter

    def _in_use(self, scope: ScopeKey) -> int:
        wide, key = Scope(*scope[:2]), scope[2]

        def under(running: Sequence[Running]) -> list[Running]:
            return [x for x in running if wide in self.policies.rules(x.queue, x.task).wide]

        if key:
            return total(under(self._by_key[key]), wide.limit)
        charged = under([each for each in self.unusual if each.charge])
        plain = sum([x.jobs for x in under(self._by_lane)]) - sum([x.jobs for x in charged])
        return plain + total(charged, wide.limit)

    def _limits_of(self, scope: ScopeKey) -> Limits:
        queue, task, key = scope
        if (policy := self.policies.in_force.get((queue, task))) is None:
            return _NO_LIMITS
        if key and policy.has_key_overrides:
            return self.stored.get(scope, NOTHING).read_override().apply_to(policy.per_key)
        return policy.per_key if key else policy.limits
