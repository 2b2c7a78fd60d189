"""Finding the finished jobs that have been kept for long enough. `prune.py` deletes them.

A tree goes whole, by the retention of its root's task. A job in it whose task has a retention of
its own can only make it stay longer.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from actors.model.policy import Retention
from actors.model.states import State
from actors.store.declared_tasks import read_retentions
from actors.store.jobs.prune import Doomed, Member, free_trees
from actors.store.schema.indexes import AT_REST, PARKED
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

_WINDOW = 1000
_PRUNABLE = (State.COMPLETED, State.CANCELLED)

_PRUNABLE_COUNTS = "SELECT task, sum(completed + cancelled) FROM actors_counts GROUP BY task"
_COLUMNS = "SELECT id, created_at, state, parent_id, task FROM actors_jobs"
_NEXT = "AND {place} > :after ORDER BY {place} LIMIT :limit"
_SCAN = f"{_COLUMNS} WHERE id > :after ORDER BY id LIMIT :limit"
_SCAN_TASK = f"""
    {_COLUMNS} INDEXED BY actors_by_task
    WHERE {AT_REST} AND task = :task AND state = :state {_NEXT}"""
_SCAN_DEAD = f"""
    SELECT id, created_at, coalesce(root_id, id) FROM actors_jobs INDEXED BY actors_parked
    WHERE {PARKED} AND state = 'dead' {_NEXT}"""
_ENDED = (
    "SELECT id, task, finished_at FROM actors_jobs WHERE id IN :ids AND finished_at IS NOT NULL"
)


class Sweep(NamedTuple):
    """How far a pass over the jobs has come."""

    task: str | None = None  # One that has its own retention. None is for all that have none.
    after: int = 0
    staying: int = 0  # Old jobs that must stay, which take no place among the newest `keep`.


class Found(NamedTuple):
    doomed: Doomed
    resume: Sweep | None = None


class _Rules(NamedTuple):
    usual: Retention
    own: Mapping[str, Retention]
    now: float

    def group_of(self, task: str) -> str | None:
        """Jobs of one group share a `keep`."""
        return task if task in self.own else None

    def of(self, task: str | None) -> Retention:
        return self.own.get(task or "", self.usual)

    def is_old_enough(self, tree: list[Member]) -> bool:
        root = tree[-1]
        age = _kept_for(self.of(root.task), root.state)
        if any(each.state == State.DEAD for each in tree):
            age = max(age, _kept_for(self.of(root.task), State.DEAD))
        for each in tree:
            own = self.own.get(each.task) if each.task != root.task else None
            if each.finished_at > self.now - max(age, _kept_for(own, each.state) if own else 0):
                return False
        return True


def _kept_for(retention: Retention, state: str) -> float:
    if state != State.DEAD:
        return retention.min_age_seconds
    return math.inf if (age := retention.dead_max_age_seconds) is None else age


def find_prunable(tx: Transaction, sweep: Sweep, usual: Retention) -> Operation[Found]:
    """Whole trees among the sweep's next jobs that are outside both bounds of retention."""
    rules = _Rules(usual, (yield from read_retentions(tx)), tx.now)
    excess = yield from _count_excess(rules)
    excess[sweep.task] -= sweep.staying
    if excess[sweep.task] <= 0:
        return Found([])
    cutoff = tx.now - rules.of(sweep.task).min_age_seconds
    scanned = [row for row in (yield from _scan(sweep)) if row[1] <= cutoff]
    rows = [row for row in scanned if row[2] in _PRUNABLE and rules.group_of(row[4]) == sweep.task]
    trees = yield from free_trees([job for job, _, _, parent, _ in rows if not parent], tx.now)
    doomed: list[Member] = []
    going: set[int] = set()
    staying = sweep.staying
    for job, *_ in rows:
        tree = trees.get(job, [])
        if tree and all(x.state in _PRUNABLE for x in tree) and rules.is_old_enough(tree):
            shares = Counter(rules.group_of(each.task) for each in tree)
            if shares[sweep.task] > excess[sweep.task]:
                return Found(doomed)
            if all(jobs <= excess[group] for group, jobs in shares.items() if group):
                excess.subtract(shares)
                doomed += tree
                going.update(each.id for each in tree)
        if job not in going:
            excess[sweep.task] -= 1
            staying += 1
    is_last = len(scanned) < _WINDOW
    return Found(doomed, None if is_last else Sweep(sweep.task, scanned[-1][0], staying))


def _count_excess(rules: _Rules) -> Operation[Counter[str | None]]:
    """For each group, how many more jobs it has than its `keep`."""
    excess = Counter({group: -rules.of(group).keep for group in (None, *rules.own)})
    for task, jobs in (yield _PRUNABLE_COUNTS, {}):
        excess[rules.group_of(task)] += int(jobs)
    return excess


def _scan(sweep: Sweep) -> Operation[list[tuple[int, float, str, int | None, str]]]:
    window = {"after": sweep.after, "limit": _WINDOW, "task": sweep.task}
    if sweep.task is None:
        return list((yield _SCAN, window))
    by_state = yield [(_SCAN_TASK, window | {"state": state.value}) for state in _PRUNABLE]
    return sorted(row for rows in by_state for row in rows)[:_WINDOW]


def find_long_dead(tx: Transaction, sweep: Sweep, usual: Retention) -> Operation[Found]:
    """The trees of the next dead jobs, of which every job ended `dead_max_age` ago.

    Under a root that is not dead itself, a tree is also kept for `min_age`, as any result is.
    """
    rules = _Rules(usual, (yield from read_retentions(tx)), tx.now)
    cutoff = tx.now - shortest_dead_age(usual, rules.own)
    window = {"after": sweep.after, "limit": _WINDOW}
    if not (rows := [row for row in (yield _SCAN_DEAD, window) if row[1] <= cutoff]):
        return Found([])
    roots = yield _ENDED, {"ids": {root for _, _, root in rows}}
    old = [job for job, task, at in roots if at <= tx.now - _kept_for(rules.of(task), State.DEAD)]
    trees = filter(rules.is_old_enough, (yield from free_trees(old, tx.now)).values())
    doomed = [job for tree in trees for job in tree]
    return Found(doomed, Sweep(after=rows[-1][0]) if len(rows) == _WINDOW else None)


def shortest_dead_age(usual: Retention, own: Mapping[str, Retention]) -> float:
    return min(_kept_for(each, State.DEAD) for each in (usual, *own.values()))
