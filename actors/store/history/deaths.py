"""Keeping each dead job's cause, and the count of each cause, in step with the jobs.

`actors_deaths` has a row for every job that is dead now. The counts are rows of changes, which
writers only append and workers later add up. So a storm of deaths updates no row over and over.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from actors.model.causes import group_id
from actors.model.periods import Tally
from actors.model.records import ErrorInfo
from actors.store.history import periods
from actors.store.history.periods import MINUTE, Place
from actors.store.sql.operation import Operation, chunks
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_ADD = "INSERT INTO actors_deaths ({names}) SELECT {names} FROM {rows}"
_FORGET = "DELETE FROM actors_deaths WHERE job_id IN :ids RETURNING cause, queue, task"
_COUNT = "INSERT INTO actors_death_counts ({names}) SELECT {names} FROM {rows}"
_SPLIT = "SELECT cause FROM actors_death_counts GROUP BY cause, queue HAVING count(*) > 1"
_TAKE_COUNTS = """
    DELETE FROM actors_death_counts WHERE cause IN :causes
    RETURNING cause, queue, task, code, jobs"""


_Group = tuple[str, str, str]  # A cause, a queue and a task.


class Death(NamedTuple):
    job_id: int
    queue: str
    task: str
    error: ErrorInfo | None

    @property
    def cause(self) -> str:
        error = self.error
        return group_id(self.task, error.type, error.line) if error else group_id(self.task, "", "")


def record(tx: Transaction, deaths: Sequence[Death]) -> None:
    """Whoever makes jobs dead calls this, in the same transaction."""
    if not deaths:
        return
    rows = [(each.job_id, each.cause, each.queue, each.task, tx.now) for each in deaths]
    for some in chunks(rows):
        tx.defer(_ADD, {"rows": Rows.of("job_id cause queue task finished_at", some)})
    groups = Counter((cause, queue, task) for _, cause, queue, task, _ in rows)
    lines = {row[1]: x.error.line for row, x in zip(rows, deaths, strict=True) if x.error}
    _count(tx, groups, lines)
    tallies: dict[Place, Tally] = defaultdict(Tally)
    for each in deaths:
        tallies[Place(int(tx.now // MINUTE) * MINUTE, each.queue, each.task)].dead += 1
    periods.add(tx, tallies)


def forget(tx: Transaction, ids: Collection[int]) -> Operation[None]:
    """Whoever replays or deletes dead jobs calls this."""
    if ids:
        changes: Counter[_Group] = Counter()
        changes.subtract(map(tuple, (yield _FORGET, {"ids": ids})))
        _count(tx, changes, {})


def _count(tx: Transaction, changes: Mapping[_Group, int], lines: Mapping[str, str]) -> None:
    """`lines` has the code of each cause that gains."""
    if rows := [(*group, lines.get(group[0], ""), n) for group, n in changes.items() if n]:
        tx.defer(_COUNT, {"rows": Rows.of("cause queue task code jobs", rows)})


def counts_need_folding(tx: Transaction) -> Operation[bool]:
    return bool((yield f"{_SPLIT} LIMIT 1", {}))


def fold_counts(tx: Transaction) -> Operation[None]:
    """Leave one row for each cause in each queue, or none if it has no dead job."""
    tx.lock(["death counts"])
    causes = {cause for (cause,) in (yield _SPLIT, {})}
    sums: Counter[_Group] = Counter()
    lines: dict[str, str] = {}
    for cause, queue, task, line, jobs in (yield _TAKE_COUNTS, {"causes": causes}):
        sums[cause, queue, task] += jobs
        lines[cause] = line or lines.get(cause, "")
    _count(tx, sums, lines)
