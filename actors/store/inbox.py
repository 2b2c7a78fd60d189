"""Taking rows out of `actors_inbox`, where any program may put them.

A worker reads the first rows that it can take, and makes each an `Order`, which needs its tasks'
code. Then one transaction deletes the rows and carries out the orders of those that were still
there. So each row is carried out once, however many workers have read it.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from actors.model.history import Failure
from actors.model.states import State
from actors.model.validation import MAX_PAYLOAD_BYTES
from actors.model.work import BATCH_BYTES, NewJob
from actors.store import workers
from actors.store.jobs.enqueue import enqueue
from actors.store.jobs.transitions import Transitions
from actors.store.schema.version_3.inbox import ROUTE
from actors.store.sql.operation import Operation, count_fitting, reads_clock_itself
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction
from actors.store.workflows import signals

_MOST_ROWS = 2000
_MOST_UNKNOWN_TASKS = 200
_LOCK = "inbox"

Text = str | bytes | None
"""SQLite gives bytes, so that a row which is not UTF-8 cannot fail the query for the others."""


class Row(NamedTuple):
    id: int
    stamp: int  # On PostgreSQL, the writer's transaction.
    job_id: object  # SQLite takes anything in any column.
    priority: object
    task: Text
    arguments: Text
    signal: Text
    key: Text
    unique_key: Text
    queue: Text
    run_at: Text
    tags: Text


class Order(NamedTuple):
    """What one row asks for."""

    row_id: int
    job: NewJob
    """To enqueue. For a signal, it stands for the row if there is no job to send that to."""
    failure: Failure | None = None
    """Why the job is dead from the start."""
    signal: signals.Signal | None = None


_NUMBERS, _TEXTS = Row._fields[2:4], Row._fields[4:]

_ANY = "SELECT min(id) FROM actors_inbox"
_END = f"SELECT id FROM actors_inbox WHERE {ROUTE} = r.name ORDER BY {{place}} %s LIMIT 1"
# One statement sees all of a transaction's rows or none. The span spares it those of unknown tasks.
# Adding to the route keeps the planners off its index, which has the rows in another order.
_SIZES = f"""
    WITH span(low, high) AS (SELECT min(({_END % "ASC"})), max(({_END % "DESC"})) FROM {{rows}})
    SELECT id, {" + ".join(f"coalesce(length({name}), 0)" for name in _TEXTS)} FROM actors_inbox
    WHERE id BETWEEN (SELECT low FROM span) AND (SELECT high FROM span)
        AND {ROUTE} || '' IN :routes AND NOT stamp IN :passed_over
    ORDER BY id LIMIT {_MOST_ROWS}"""
_ROWS = "SELECT id, stamp, %s FROM actors_inbox WHERE id IN :ids ORDER BY id"
_CUT = f"substr(%s, 1, {MAX_PAYLOAD_BYTES + 1})"
_READ = {
    "postgres": _ROWS % ", ".join([*_NUMBERS, *(_CUT % name for name in _TEXTS)]),
    "sqlite": _ROWS
    % ", ".join(
        [f"iif(typeof({x}) = 'text', CAST(substr({x}, 1, 99) AS BLOB), {x})" for x in _NUMBERS]
        + [_CUT % f"CAST({name} AS BLOB)" for name in _TEXTS]
    ),
}
_DELETE = "DELETE FROM actors_inbox WHERE id IN :ids RETURNING id"
_SET_UNIQUE_KEY = "UPDATE actors_jobs SET unique_key = :unique_key WHERE id = :id"
_NEXT_ROUTE = f"SELECT {ROUTE} FROM actors_inbox WHERE {ROUTE} > %s ORDER BY {ROUTE} LIMIT 1"
_ROUTES = f"""
    WITH RECURSIVE routes(route) AS (
        SELECT ({_NEXT_ROUTE % "''"})
        UNION ALL SELECT ({_NEXT_ROUTE % "route"}) FROM routes WHERE route IS NOT NULL
    ) SELECT %s FROM routes WHERE route IS NOT NULL LIMIT {_MOST_UNKNOWN_TASKS}"""


@reads_clock_itself
def read(
    tx: Transaction, tasks: Collection[str], passed_over: Collection[int]
) -> Operation[list[Row]]:
    """The first rows for a worker that knows these tasks, but for those of some transactions."""
    if (yield _ANY, {})[0][0] is None:
        return []
    routes = ["", *tasks]
    wanted = {"rows": Rows(len(routes), name=routes), "routes": routes, "passed_over": passed_over}
    sizes = yield _SIZES, wanted
    ids = [row for row, _ in sizes[: count_fitting((size for _, size in sizes), BATCH_BYTES)]]
    return list(map(Row._make, (yield _READ[tx.dialect.name], {"ids": ids}))) if ids else []


def carry_out(tx: Transaction, orders: Sequence[Order]) -> Operation[bool]:
    """False if another worker was there first. One goes at a time, which keeps rows in order."""
    tx.try_lock([_LOCK])
    if tx.dialect.concurrent:
        yield []
        if _LOCK not in tx.locks:
            return False
    taken = {row for (row,) in (yield _DELETE, {"ids": [each.row_id for each in orders]})}
    orders = [each for each in orders if each.row_id in taken]
    to_enqueue = [each for each in orders if not each.signal]
    if to_send := [each for each in orders if each.signal]:
        sent = yield from signals.send(tx, [each.signal for each in to_send if each.signal])
        to_enqueue += [
            each for each, was_sent in zip(to_send, sent, strict=True) if was_sent is None
        ]
    if to_enqueue:
        yield from _enqueue(tx, to_enqueue)
    return bool(taken)


def _enqueue(tx: Transaction, orders: Sequence[Order]) -> Operation[None]:
    if not any(each.failure for each in orders):
        yield from enqueue(tx, [each.job for each in orders])
        return
    # A bad row must not resolve to the job that holds its unique key, and so gets that last.
    jobs = [_without_unique_key(each.job) if each.failure else each.job for each in orders]
    ids = yield from enqueue(tx, jobs)
    yield []  # The ids may come only with the next reply.
    bad = {job_id: each for job_id, each in zip(ids, orders, strict=True) if each.failure}
    transitions = Transitions(tx)
    for job in (yield from transitions.load(list(bad), roots_locked=True)):
        transitions.fail(job, State.DEAD, bad[job.id].failure)
    yield from transitions.conclude()
    for job_id, order in bad.items():
        if unique_key := order.job.placement.unique_key:
            tx.defer(_SET_UNIQUE_KEY, {"id": job_id, "unique_key": unique_key})


def _without_unique_key(job: NewJob) -> NewJob:
    return job._replace(placement=job.placement._replace(unique_key=None))


def find_unknown_tasks(tx: Transaction) -> Operation[list[str]]:
    """Those that have rows waiting, and that no live worker knows."""
    rows = yield _ROUTES % ("route" if tx.dialect.concurrent else "CAST(route AS BLOB)"), {}
    names = [x if isinstance(x, str) else x.decode(errors="replace") for (x,) in rows]
    live = (yield from workers.find_live(tx)) if names else []
    return [name for name in names if not any(name in worker.tasks for worker in live)]
