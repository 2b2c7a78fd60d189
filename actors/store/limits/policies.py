"""The stored policies, and what they mean for each lane. They seldom change, and so are kept.

A job comes under its queue, its task, and each named limit that the task lists. Those are its
wide scopes. Each may limit all its jobs together, and each key by itself. On PostgreSQL a wide
scope has a lock, which covers its keys too.

A job that is stored under an alias has the policies of its task's own name. Of what is stored for
the alias, only a pause counts.
"""

from collections.abc import Mapping, Sequence

from actors.model.limiter import NAMED, Scope
from actors.model.policy import SharedPolicy
from actors.store.limits.stored import ScopeKey, Stored

_NO_POLICY = SharedPolicy()


class Policies:
    def __init__(
        self,
        rows: Mapping[ScopeKey, Stored] = {},
        has_keyed_rows: bool = False,
        aliases: Mapping[str, str] = {},
    ) -> None:
        """`rows` are those without a key."""
        self.rows = rows
        self.has_keyed_rows = has_keyed_rows
        self.aliases = aliases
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
        self._wide_scopes: dict[tuple[str, str], list[Scope]] = {}
        self._stored_scopes: dict[tuple[str, str], list[ScopeKey]] = {}
        self._per_key_scopes: dict[tuple[str, str], list[tuple[str, str]]] = {}

    def renewed(self, rows: Mapping[ScopeKey, Stored], has_keyed_rows: bool) -> "Policies":
        """These, unless the rows say otherwise."""
        if has_keyed_rows == self.has_keyed_rows and _outline(rows) == self._outline:
            return self
        return Policies(rows, has_keyed_rows, self.aliases)

    def own_name(self, task: str) -> str:
        return self.aliases.get(task, task)

    def names_of(self, task: str) -> list[str]:
        own = self.own_name(task)
        return [own, *(alias for alias, name in self.aliases.items() if name == own)]

    def of(self, queue: str = "", task: str = "") -> SharedPolicy:
        return self.in_force.get((queue, task if queue else self.own_name(task)), _NO_POLICY)

    def named_limits_of(self, task: str) -> tuple[str, ...]:
        return self.of(task=task).named or self._limits_of_aliases.get(task, ())

    def wide_scopes(self, queue: str, task: str) -> list[Scope]:
        if (scopes := self._wide_scopes.get((queue, task))) is None:
            named = map(Scope.of_limit, self.named_limits_of(task))
            scopes = [Scope(queue), Scope("", self.own_name(task)), *named]
            self._wide_scopes[queue, task] = scopes
        return scopes

    def stored_scopes(self, queue: str, task: str) -> list[ScopeKey]:
        """Those of a lane's scopes without a key that have a row."""
        if (scopes := self._stored_scopes.get((queue, task))) is None:
            scopes = [*self.wide_scopes(queue, task), (queue, task, "")]
            if own := self.aliases.get(task):
                scopes += [("", task, ""), (queue, own, "")]
            scopes = self._stored_scopes[queue, task] = [x for x in scopes if x in self.rows]
        return scopes

    def per_key_scopes(self, queue: str, task: str) -> list[tuple[str, str]]:
        """Those of a lane's wide scopes that limit every key."""
        if (found := self._per_key_scopes.get((queue, task))) is None:
            wide = [x[:2] for x in self.wide_scopes(queue, task)]
            found = self._per_key_scopes[queue, task] = [x for x in wide if self.of(*x).per_key]
        return found

    def tasks_under(self, scope: Scope) -> list[str]:
        """The names that the jobs of a task or a named limit are stored under."""
        if not scope.is_named:
            return self.names_of(scope.task)
        listing = [task for (_, task), x in self.in_force.items() if scope.task in x.named]
        aliases = [x for x, named in self._limits_of_aliases.items() if scope.task in named]
        return [*aliases, *(name for task in listing for name in self.names_of(task))]

    def locks_of(self, queue: str, task: str) -> list[Scope]:
        """Those of a lane's wide scopes that have limits."""
        scopes = self.wide_scopes(queue, task)
        return [x for x in scopes if (policy := self.of(*x[:2])).limits or policy.limits_keys]

    def is_paused(self, queue: str, task: str) -> bool:
        return any(self.rows[scope].paused for scope in self.stored_scopes(queue, task))

    def may_hold(self, queue: str, task: str) -> bool:
        """Whether a claim has to ask the lane's limiters."""
        rows = [self.rows[scope] for scope in self.stored_scopes(queue, task)]
        has_more_than_policy = any(row != Stored(policy=row.policy) for row in rows)
        is_held_elsewhere = not self._tasks_held_in_a_queue.isdisjoint(self.names_of(task))
        return bool(self.locks_of(queue, task)) or has_more_than_policy or is_held_elsewhere


def _outline(rows: Mapping[ScopeKey, Stored]) -> Sequence[object]:
    return sorted([(scope, *row[:2], row.usage is None, *row[3:]) for scope, row in rows.items()])
