"""What operations share within one transaction: the time, and what is to follow its commit."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, Protocol

from actors.model.records import Event, EventKind, moment
from actors.model.states import State
from actors.store.sql.dialects import TABLES_SCHEMA, Dialect, Operation, Rows
from actors.store.wakeups import Topic

STATES = tuple(state.value for state in State)
STATE_SUMS = ", ".join(f"CAST(sum({state}) AS bigint)" for state in STATES)
_PLACES = {state: place for place, state in enumerate(STATES)}
_COUNT_COLUMNS = " ".join(("queue", "task", *STATES))

_ADD_COUNTS = f"""
    INSERT INTO actors_counts AS c (shard, {{names}})
    SELECT coalesce(:shard, {{shard}}), {{names}} FROM {{rows}} WHERE true
    ON CONFLICT (queue, task, shard) DO UPDATE SET
    {", ".join(f"{state} = c.{state} + excluded.{state}" for state in STATES)}"""

_LOCK_SPACE = f"hashtext('actors ' || {TABLES_SCHEMA})"
_TRY_LOCK = f"SELECT pg_try_advisory_xact_lock({_LOCK_SPACE}, :id)"
_LOCK = f"""
    SELECT CAST(extract(epoch FROM max(locked_at)) AS double precision) FROM (
        SELECT pg_advisory_xact_lock({_LOCK_SPACE}, CAST(r.id AS integer)),
            clock_timestamp() AS locked_at FROM {{rows}}
    ) AS locks"""


def _lock_id(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1


class Placed(Protocol):
    @property
    def queue(self) -> str: ...
    @property
    def task(self) -> str: ...
    @property
    def key(self) -> str: ...


class Transaction:
    def __init__(self, dialect: Dialect, now: float, *, borrowed: bool = False) -> None:
        self.dialect = dialect
        self.now = now
        self.borrowed = borrowed
        """Whether it is a caller's own, which must take no lock that workers need."""
        self.wanted: Collection[EventKind] = ()
        """The kinds of event that anyone listens to. Making others would be wasted work."""
        self.events: list[Event] = []
        self.wakeups: set[Topic] = set()
        self.ended: list[int] = []
        self.settled: dict[int, int] = defaultdict(int)
        """Attempts that were settled, by claim token."""
        self._counts: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0] * len(STATES))

    def count(self, job: Placed, old: str | None, new: str | None, jobs: int = 1) -> None:
        """Note that `jobs` like this one changed state. None is the state of no row."""
        counts = self._counts[job.queue, job.task]
        if old:
            counts[_PLACES[old]] -= jobs
        if new:
            counts[_PLACES[new]] += jobs

    def record(self, kind: EventKind, job_id: int | None, job: Placed, **details: Any) -> None:
        if kind in self.wanted:
            task, queue, key = job.task or None, job.queue or None, job.key or None
            self.events.append(Event(kind, job_id, task, queue, key, moment(self.now), **details))

    def lock(self, names: Iterable[str]) -> Operation[None]:
        """Take named locks until the end of the transaction, in a fixed order."""
        if self.dialect.concurrent:
            ids = sorted(set(map(_lock_id, names)))
            # The wait may have been long, and a rate must count a start when it happens.
            [(self.now,)] = yield (
                _LOCK,
                {"rows": Rows(len(ids), id=ids), "schema": self.dialect.schema},
            )

    def try_lock(self, name: str) -> Operation[bool]:
        return bool((yield _TRY_LOCK, {"id": _lock_id(name), "schema": self.dialect.schema})[0][0])

    def write_counts(self, shard: int | None = None) -> Operation[None]:
        rows = [(*lane, *counts) for lane, counts in sorted(self._counts.items()) if any(counts)]
        self._counts.clear()
        if rows:
            yield _ADD_COUNTS, {"rows": Rows.of(_COUNT_COLUMNS, rows), "shard": shard}
