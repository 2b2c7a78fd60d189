"""The stored policies, and what they mean for each lane. They seldom change, and so are kept.

A job comes under its queue, its task, and each named limit that the task lists. Those are its
wide scopes. Each may limit all its jobs together, and each key by itself. On PostgreSQL a wide
scope has a lock, which covers its keys too.

A job that is stored under an alias has the policies of its task's own name. Of what is stored for
the alias, only a pause counts.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from actors.model.limiter import NAMED, Scope
from actors.model.policy import Batching, Ordered, SharedPolicy
from actors.model.validation import MAX_COUNT
from actors.store.limits.stored import ScopeKey, Stored, lock_name

_NO_POLICY = SharedPolicy()
_BATCHED_JOBS_PER_CLAIM = 2000


class Rules(NamedTuple):
    """What the policies mean for one task in one queue, whatever its limiters have left."""

    wide: Sequence[Scope]
    stored: Sequence[ScopeKey]  # Its scopes without a key that have a row.
    per_key: Sequence[tuple[str, str]]  # Its wide scopes that limit every key.
    caps: Sequence[Scope]  # Those under which running jobs are counted.
    locks: frozenset[str]
    is_limited: bool  # Whether a claim has to ask its limiters.
    is_paused: bool
    most_at_once: int
    most_per_key: int
    has_costs: bool
    batching: Batching | None
    ordered: Ordered | None
    lifo: bool
    ageing: float | None


class Policies:
    def __init__(
        self,
        rows: Mapping[ScopeKey, Stored] = {},
        has_keyed_rows: bool = False,
        aliases: Mapping[str, str] = {},
        batch_sizes: Mapping[str, int] | None = None,
    ) -> None:
        """`rows` are those without a key. The last two are what one worker's code says."""
        self.rows = rows
        self.has_keyed_rows = has_keyed_rows
        self.aliases = aliases
        """For each name that is an alias, the task's own."""
        self._batch_sizes = batch_sizes
        self.in_force = {
            scope[:2]: row.policy_in_force(scope)
            for scope, row in rows.items()
            if row.has_policy and (scope[0] == NAMED or scope[1] not in aliases)
        }
        self._limits_of_aliases = {
            alias: policy.named for policy in self.in_force.values() for alias in policy.aliases
        }
        self._tasks_held_in_a_queue = {task for queue, task, _ in rows if queue and queue != NAMED}
        self._outline = _outline(rows)
        self._rules: dict[tuple[str, str], Rules] = {}

    def renewed(self, rows: Mapping[ScopeKey, Stored], has_keyed_rows: bool) -> "Policies":
        """These, unless the rows say otherwise."""
        if has_keyed_rows == self.has_keyed_rows and _outline(rows) == self._outline:
            return self
        return Policies(rows, has_keyed_rows, self.aliases, self._batch_sizes)

    def own_name(self, task: str) -> str:
        return self.aliases.get(task, task)

    def names_of(self, task: str) -> list[str]:
        own = self.own_name(task)
        return [own, *(alias for alias, name in self.aliases.items() if name == own)]

    def of(self, queue: str = "", task: str = "") -> SharedPolicy:
        return self.in_force.get((queue, task if queue else self.own_name(task)), _NO_POLICY)

    def named_limits_of(self, task: str) -> tuple[str, ...]:
        return self.of(task=task).named or self._limits_of_aliases.get(task, ())

    def tasks_under(self, scope: Scope) -> list[str]:
        """The names that the jobs of a task or a named limit are stored under."""
        if not scope.is_named:
            return self.names_of(scope.task)
        listing = [task for (_, task), x in self.in_force.items() if scope.task in x.named]
        aliases = [x for x, named in self._limits_of_aliases.items() if scope.task in named]
        return [*aliases, *(name for task in listing for name in self.names_of(task))]

    def rules(self, queue: str, task: str) -> Rules:
        if (rules := self._rules.get((queue, task))) is None:
            rules = self._rules[queue, task] = self._make_rules(queue, task)
        return rules

    def _make_rules(self, queue: str, task: str) -> Rules:
        own, of_queue, of_task = self.own_name(task), self.of(queue), self.of(task=task)
        wide = [Scope(queue), Scope("", own), *map(Scope.of_limit, self.named_limits_of(task))]
        policies = {scope: self.of(scope.queue, scope.task) for scope in wide}
        scopes = [*wide, ("", task, ""), (queue, task, ""), (queue, own, "")]
        rows = {scope: self.rows[scope] for scope in scopes if scope in self.rows}
        locks = [lock_name(scope) for scope, x in policies.items() if x.limits or x.limits_keys]
        has_more_than_policy = any(row != Stored(policy=row.policy) for row in rows.values())
        is_held_elsewhere = not self._tasks_held_in_a_queue.isdisjoint(self.names_of(task))

        most_at_once = min(x.limits.most_at_once for x in policies.values())
        most_per_key = min(x.per_key.most_at_once for x in policies.values())
        # In a deploy, a worker's code may take smaller batches than are stored, or none.
        size = MAX_COUNT if self._batch_sizes is None else self._batch_sizes.get(task, 0)
        if batching := of_task.batching if size and not of_task.ordered else None:
            batching = batching._replace(size=min(batching.size, size))
            most_at_once = min(most_at_once, max(1, _BATCHED_JOBS_PER_CLAIM // batching.size))
        return Rules(
            wide=wide,
            stored=list(rows),
            per_key=[scope[:2] for scope, policy in policies.items() if policy.per_key],
            caps=[scope for scope, policy in policies.items() if policy.has_caps],
            locks=frozenset(locks),
            is_limited=bool(locks) or has_more_than_policy or is_held_elsewhere,
            is_paused=any(row.paused for row in rows.values()),
            most_at_once=most_at_once,
            most_per_key=1 if of_task.ordered else most_per_key,
            has_costs=bool(self.named_limits_of(task)),
            batching=batching,
            ordered=of_task.ordered,
            lifo=of_queue.lifo and not of_task.ordered,
            ageing=of_queue.ageing,
        )


def _outline(rows: Mapping[ScopeKey, Stored]) -> Sequence[object]:
    return sorted([(scope, *row[:2], row.usage is None, *row[3:]) for scope, row in rows.items()])
