"""What operations share within one transaction: the time, queries to send later, and effects.

An operation is a generator that yields SQL and is sent the rows (`sql/operation.py`). On a
pipeline, which is PostgreSQL's way to send many queries at once, each `yield` is one round trip.
"""

import json
import operator
import zlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from actors.model.records import Event, EventKind, moment
from actors.model.states import TRANSITIONS, State
from actors.model.work import Outcome, Ready
from actors.store.sql.dialects import TABLES_SCHEMA, Dialect
from actors.store.sql.operation import Operation, Query
from actors.store.sql.rows import Rows
from actors.store.wakeups import Topic

T = TypeVar("T")

STATES = tuple(state.value for state in State)
STATE_SUMS = ", ".join(f"CAST(sum({state}) AS bigint)" for state in STATES)
_PLACES = {state: place for place, state in enumerate(STATES)}
_COUNT_COLUMNS = " ".join(("queue", "task", *STATES))

_ADD_TO_ROW = f"""ON CONFLICT (queue, task, writer) DO UPDATE SET
    {", ".join(f"{state} = c.{state} + excluded.{state}" for state in STATES)}"""
_ADD_COUNTS = f"""
    INSERT INTO actors_counts AS c (writer, {{names}})
    SELECT coalesce(:shard, {{shard}}), {{names}} FROM {{rows}} WHERE true {_ADD_TO_ROW}"""
_CLAIMED = [{"pending": "-jobs", "running": "jobs"}.get(state, "0") for state in STATES]
_COUNT_CLAIMED = f"""
    INSERT INTO actors_counts AS c (writer, queue, task, {", ".join(STATES)})
    SELECT {{shard}}, queue, task, {", ".join(_CLAIMED)} FROM (
        SELECT queue, task, count(*) AS jobs FROM actors_jobs
        WHERE state = 'running' AND token = :token GROUP BY queue, task
    ) AS claimed WHERE true {_ADD_TO_ROW}"""

_ADD_NEWS = """
    INSERT INTO actors_news (stamp, heard_by, first_id, ready, freed)
    VALUES ({stamp}, :heard_by, %s, :ready, :freed)"""
_ADD_NEWS_OF_KNOWN_JOBS = _ADD_NEWS % "NULL"
_ADD_NEWS_OF_NEXT_JOBS = _ADD_NEWS % "(SELECT coalesce(max(id), 0) + 1 FROM actors_jobs)"

_ROWS_WORTH_SENDING_AHEAD = 8  # For fewer, the system call costs more than it saves.

GroupName = tuple[str, str, int, str]  # Queue, task, rank and key.

_LOCK_SPACE = f"hashtext('actors ' || {TABLES_SCHEMA})"
_TRY_LOCK = f"SELECT pg_try_advisory_xact_lock({_LOCK_SPACE}, :id), {{clock}}"
_LOCK = f"""
    SELECT max(locked_at) FROM (
        SELECT pg_advisory_xact_lock({_LOCK_SPACE}, CAST(r.id AS integer)), {{clock}} AS locked_at
        FROM {{rows}}
    ) AS locks"""

UNEXPECTED = "actors: harmless, the transaction is repeated with more care"
# Plain SQL has no other way to raise an error, and the server's log shows this text.
_EXPECT = f"""
    WITH given AS (%s)
    SELECT CAST(CASE WHEN count(*) = :expected THEN '0' ELSE '{UNEXPECTED}' END AS integer)
    FROM given"""


def _lock_id(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1


class Placed(Protocol):
    """Anything that says where a job belongs: its row, its lane, or its claim's origin."""

    @property
    def queue(self) -> str: ...
    @property
    def task(self) -> str: ...
    @property
    def key(self) -> str: ...


class Deferred(NamedTuple):
    query: Query
    on_rows: Callable[[Sequence[Any]], None] | None = None
    gives_ids: str = ""
    """If its rows are ids, the `WITH given` clause that makes them. A receipt can then run that
    clause instead, and keep the ids in case the reply is lost."""
    assumes: str | None = None
    """The statement whose number of rows it checks."""


class Effects(NamedTuple):
    """What a committed transaction has to tell the rest of the process."""

    wakeups: set[Topic]
    events: list[Event]
    ended: list[int]
    completed: list[Outcome]
    """Of those, the ones whose handlers have just returned."""
    surprises: list[str]
    """Distrusted statements that have again given other rows than were expected."""


class Surprise(Exception):
    """A statement gave other rows than were assumed, and the transaction was rolled back."""

    def __init__(self, statement: str) -> None:
        super().__init__(statement)
        self.statement = statement


class Transaction:
    now: float
    """On the store's clock. On a pipeline it is set by the first reply: see `read_clock`."""

    def __init__(self, dialect: Dialect, now: float | None, *, of_caller: bool = False) -> None:
        self.dialect = dialect
        if now is not None:
            self.now = now
        self.pipelined = now is None
        """Whether deferred queries really wait for the next round trip, so that it pays."""
        self.of_caller = of_caller
        """Whether it is a caller's own, which must take no lock that workers need."""
        self.deferred: list[Deferred] = []
        self.on_send_ahead: Callable[[], None] | None = None
        self.can_read_past_commit = False
        self.past_commit: tuple[list[Query], Callable[[list[Sequence[Any]]], None]] | None = None
        self.distrusted: Collection[str] = ()
        """Statements that have lately given other rows than were expected."""
        self.surprises: list[str] = []
        """Those that did so in this transaction."""
        self.locks: set[str] = set()
        self.wanted_events: Collection[EventKind] = ()
        """The kinds of event that anyone listens to. Making others would be wasted work."""
        self.wakeups: set[Topic] = set()
        self.made_ready = False
        """Whether it has made any job pending."""
        self.freed_keys: set[str] = set()
        """Keys whose jobs may be held no longer. This and `_ready` are news: see `news.py`."""
        self._ready: dict[tuple[GroupName, bool], list[int]] = {}
        self.ended: list[int] = []
        self.completed: list[Outcome] = []
        self._events: list[tuple[EventKind, int | None, Placed, dict[str, Any]]] = []
        self._counts: dict[tuple[str, str], list[int]] = {}

    # Time

    def read_clock(self) -> Operation[float]:
        if self.now_if_known is None:
            yield []
        return self.now

    @property
    def now_if_known(self) -> float | None:
        """The value for `{now}` in a statement, which falls back on the server's clock."""
        return self.__dict__.get("now")

    def set_clock(self, rows: Sequence[Any]) -> None:
        [(self.now,)] = rows

    # Saving round trips

    def defer(
        self,
        statement: str,
        parameters: dict[str, Any],
        on_rows: Callable[[Sequence[Any]], None] | None = None,
    ) -> None:
        """Send a query ahead of the next one, or with the commit.

        So `on_rows` may be called only after the commit, or never if the reply is lost. It can
        fill in the operation's result and record events, but nothing more.
        """
        self.deferred.append(Deferred((statement, parameters), on_rows))

    def send_ahead(self, rows: int) -> None:
        """Let a server begin on the deferred queries, while the operation works out its next."""
        if self.on_send_ahead and self.deferred and rows >= _ROWS_WORTH_SENDING_AHEAD:
            self.on_send_ahead()

    def after_deferred(self, then: Callable[[], None]) -> None:
        """Call this once the queries that are deferred so far have their rows."""
        last = self.deferred.pop()

        def on_rows(rows: Sequence[Any]) -> None:
            if last.on_rows:
                last.on_rows(rows)
            then()

        self.deferred.append(last._replace(on_rows=on_rows))

    def read_with_commit(
        self, queries: list[Query], then: Callable[[list[Sequence[Any]]], None]
    ) -> None:
        """Defer reads that need not be in the transaction, and should not prolong its locks."""
        if self.locks and self.can_read_past_commit:
            self.past_commit = queries, then
            return
        replies: list[Sequence[Any]] = []
        for query in queries:
            self.defer(*query, replies.append)
        self.after_deferred(lambda: then(replies))

    def expect(
        self, statement: str, parameters: dict[str, Any], count: int
    ) -> Operation[Sequence[Any] | None]:
        """Run a query that nearly always gives `count` rows. None if it does, or else its rows.

        A pipeline does not wait to see. The server checks, and if the count is wrong it fails
        the transaction, which the store then repeats without that assumption.
        """
        if self.pipelined and statement not in self.distrusted:
            checked = _EXPECT % statement, parameters | {"expected": count}
            self.deferred.append(Deferred(checked, assumes=statement))
            return None
        rows: Sequence[Any] = yield statement, parameters
        if len(rows) == count:
            return None
        self.surprises.append(statement)
        return rows

    def expect_to_change(
        self, statement: str, parameters: dict[str, Any], count: int
    ) -> Operation[Sequence[Any] | None]:
        """`expect`, for an `UPDATE` of jobs. The rows are the ids of those that it changed."""
        giving_ids = f"{statement} RETURNING actors_jobs.id"
        if self.dialect.concurrent or giving_ids in self.distrusted:
            return (yield from self.expect(giving_ids, parameters, count))
        # SQLite takes half as long if it does not have to say which.
        _, [(changed,)] = yield [(statement, parameters), ("SELECT changes()", {})]
        if changed != count:
            raise Surprise(giving_ids)
        return None

    def run(self, operation: Operation[T], execute: Callable[[Query], Sequence[Any]]) -> T:
        """Run an operation to its end, on a connection that takes one query at a time."""
        reply: Any = None
        while True:
            try:
                step = operation.send(reply)
            except StopIteration as stop:
                self._run_deferred(execute)
                result: T = stop.value
                return result
            if self.deferred:
                self._run_deferred(execute)
            reply = list(map(execute, step)) if isinstance(step, list) else execute(step)

    async def run_async(
        self, operation: Operation[T], execute: Callable[[Query], Awaitable[Sequence[Any]]]
    ) -> T:
        """`run`, on an async connection."""
        reply: Any = None
        while True:
            try:
                step: Query | list[Query] | None = operation.send(reply)
            except StopIteration as stop:
                step, result = None, stop.value
            for each in self.take_deferred():
                rows = await execute(each.query)
                if each.on_rows:
                    each.on_rows(rows)
            if step is None:
                return cast(T, result)
            reply = (
                [await execute(x) for x in step] if isinstance(step, list) else await execute(step)
            )

    def _run_deferred(self, execute: Callable[[Query], Sequence[Any]]) -> None:
        for each in self.take_deferred():
            rows = execute(each.query)
            if each.on_rows:
                each.on_rows(rows)

    def take_deferred(self) -> list[Deferred]:
        deferred, self.deferred = self.deferred, []
        return deferred

    # Locks

    def lock(self, names: Iterable[str]) -> None:
        """Take named locks, in a fixed order, ahead of the next query and until the commit."""
        if self.dialect.concurrent and (new := set(names) - self.locks):
            self.locks |= new
            ids = sorted(set(map(_lock_id, new)))
            parameters = {"rows": Rows(len(ids), id=ids), "schema": self.dialect.schema}
            # The wait may be long, and a rate must count a start when it happens.
            self.defer(_LOCK, parameters, self.set_clock)

    def try_lock(self, names: Iterable[str]) -> None:
        """`lock`, without waiting. After the next reply, `locks` has those that were free."""
        for name in set(names) - self.locks if self.dialect.concurrent else ():

            def on_rows(rows: Sequence[Any], name: str = name) -> None:
                [(taken, self.now)] = rows
                if taken:
                    self.locks.add(name)

            self.defer(_TRY_LOCK, {"id": _lock_id(name), "schema": self.dialect.schema}, on_rows)

    # Changes of state

    def move(self, job: Placed, old: str, new: str, jobs: int = 1) -> None:
        """Note that `jobs` like this one changed state. Every such change comes through here."""
        assert (old, new) in TRANSITIONS, f"a job cannot go from {old} to {new}"
        self.count(job, old, -jobs)
        self.count(job, new, jobs)

    def move_claimed(self, token: int) -> None:
        """`move` from pending to running, for jobs that a deferred query takes with this token."""
        assert (State.PENDING, State.RUNNING) in TRANSITIONS
        self.defer(_COUNT_CLAIMED, {"token": token})

    def count(self, job: Placed, state: str, jobs: int = 1) -> None:
        """Note rows that were added or, if `jobs` is negative, deleted."""
        if (counts := self._counts.get((job.queue, job.task))) is None:
            counts = self._counts[job.queue, job.task] = [0] * len(STATES)
        counts[_PLACES[state]] += jobs
        if jobs > 0 and state == "pending":
            self.made_ready = True
            self.wakeups.add(Topic.READY)

    def count_again(self, rows: Iterable[Sequence[Any]]) -> None:
        """Put rows that were taken out of the counts back, as one shard. No job has changed."""
        for queue, task, *jobs in rows:
            counts = self._counts.setdefault((queue, task), [0] * len(STATES))
            counts[:] = map(operator.add, counts, jobs)
        self.write_counts(shard=0)

    def write_counts(self, shard: int | None = None) -> None:
        """Send what has been noted of counts, and the news. Every commit does this."""
        self.write_news()
        rows = [(*lane, *counts) for lane, counts in sorted(self._counts.items()) if any(counts)]
        self._counts.clear()
        if rows:
            self.defer(_ADD_COUNTS, {"rows": Rows.of(_COUNT_COLUMNS, rows), "shard": shard})

    # News

    def note_ready(
        self, group: GroupName, first: int, jobs: int = 1, *, is_suspect: bool = False
    ) -> None:
        """So many jobs have become pending, with ids from `first` on."""
        noted = self._ready.setdefault((group, is_suspect), [first, 0])
        noted[:] = min(noted[0], first), noted[1] + jobs

    def note_new(self, groups: Mapping[GroupName, int], first: int | None) -> None:
        """`note_ready`, for jobs that are about to be inserted and may have no ids yet."""
        if first is None:
            ready = json.dumps([(*group, 0, jobs, False) for group, jobs in groups.items()])
            self.defer(_ADD_NEWS_OF_NEXT_JOBS, {"heard_by": 0, "ready": ready, "freed": "[]"})
        else:
            for group, jobs in groups.items():
                self.note_ready(group, first, jobs)

    def write_news(self, heard_by: int = 0) -> tuple[list[Ready], set[str]]:
        """Send the news so far, and return it. The worker it is `heard_by` will not read it."""
        if not (self._ready or self.freed_keys):
            return [], set()
        ready = [
            Ready(*x, first, jobs, suspect) for (x, suspect), (first, jobs) in self._ready.items()
        ]
        freed, self._ready, self.freed_keys = self.freed_keys, {}, set()
        texts = {"ready": json.dumps(ready), "freed": json.dumps(sorted(freed))}
        self.defer(_ADD_NEWS_OF_KNOWN_JOBS, {"heard_by": heard_by, **texts})
        return ready, freed

    # Effects

    def record(self, kind: EventKind, job_id: int | None, job: Placed, **details: Any) -> None:
        if kind in self.wanted_events:
            self._events.append((kind, job_id, job, details))

    def effects(self) -> Effects:
        events = []
        if self._events:
            at = moment(self.now)
            events = [
                Event(
                    kind, job_id, job.task or None, job.queue or None, job.key or None, at, **rest
                )
                for kind, job_id, job, rest in self._events
            ]
        return Effects(self.wakeups, events, self.ended, self.completed, self.surprises)
