"""Storing new jobs: one path for single calls, batches, children and schedules."""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from actors.model.errors import Contended, DuplicateJob, QueueFull
from actors.model.records import EventKind
from actors.model.states import Phase, State
from actors.model.work import NewJob, Placement
from actors.store.jobs import dependencies
from actors.store.jobs.transitions import Transitions
from actors.store.schema.migrate import HOLDS_KEY, reserve_ids
from actors.store.sql.dialects import Operation, Rows
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_CHUNK_JOBS = 5000
_CHUNK_BYTES = 16 * 2**20

_INSERT = "INSERT INTO actors_jobs ({names}) SELECT {names} FROM {rows}"
# In one order, so that two batches with the same keys do not deadlock.
_INSERT_KEYED = f"""
    WITH stored AS (
        {_INSERT} ORDER BY unique_key {{collate}}, task, key ON CONFLICT DO NOTHING RETURNING 1
    ) SELECT count(*) FROM stored"""
_HELD = f"""
    SELECT id FROM (
        SELECT (
            SELECT id FROM actors_jobs
            WHERE unique_key = r.unique_key AND task = r.task AND key = r.key AND {HOLDS_KEY}
        ) AS id FROM {{rows}}
    ) AS held WHERE id IS NOT NULL"""
_HOLDERS = f"""
    SELECT {HOLDS_KEY}, task, key, unique_key, id, queue, state, phase, parent_id, verdict,
        expires_at
    FROM actors_jobs WHERE id IN :ids ORDER BY id """
_SUPERSEDE = "UPDATE actors_jobs SET superseded = 1 WHERE id IN :ids"
_REPLACE = """
    UPDATE actors_jobs SET state = r.state, arguments = r.arguments, headers = r.headers,
        queue = r.queue, rank = r.rank, timeout = r.timeout, fail_fast = r.fail_fast,
        run_at = r.run_at, scheduled_for = r.run_at, expires_at = r.expires_at, failures = 0
    FROM {rows} WHERE actors_jobs.id = {one}r.id{end}"""
_BACKLOG = """
    SELECT queue, sum(scheduled + blocked + pending) FROM actors_counts
    WHERE queue IN :queues GROUP BY queue"""


def _getter(*fields: str) -> Callable[[Sequence[Any]], Any]:
    return operator.itemgetter(*map(Placement._fields.index, fields))


_AS_GIVEN = (
    "queue",
    "task",
    "key",
    "rank",
    "timeout",
    "fail_fast",
    "unique_key",
    "headers",
    "optional",
)
_as_given = _getter(*_AS_GIVEN)
_REPLACED = "headers", "queue", "rank", "timeout", "fail_fast"
_replaced = _getter(*_REPLACED)
_unique_key = _getter("unique_key")
_identity = _getter("task", "key", "unique_key")
_line = _getter("queue", "task")
_times = _getter("delay", "run_at", "expires_in")
_AT_ONCE = {(None, None, None)}

UniqueKey = tuple[str, str, str | None]


class Holder(NamedTuple):
    task: str
    key: str
    unique_key: str
    id: int
    queue: str
    state: str
    phase: int
    parent_id: int | None
    verdict: str | None
    expires_at: float | None


class Family(NamedTuple):
    """The parent and the root of each entry of a batch."""

    parents: Sequence[int]
    roots: Sequence[int]


def enqueue(
    tx: Transaction,
    jobs: Sequence[NewJob],
    max_pending: Mapping[str, int] | None = None,
    family: Family | None = None,
) -> Operation[list[int]]:
    """Store the jobs and return their ids in order. The id of a duplicate is negated."""
    placements, arguments, needs = zip(*jobs, strict=True)
    batch = _Batch(tx, placements, arguments, family)
    batch.ids = yield from reserve_ids(tx, len(jobs))
    if batch.keyed:
        yield from batch.resolve_keys()
    if any(needs) or batch.successions:
        batch.blocked = yield from dependencies.link(
            tx,
            dependencies.Graph(
                batch.ids,
                needs,
                placements,
                {batch.ids[entry] for entry in batch.new},
                {holder.id for holder in batch.replaced},
                batch.successions,
                family.parents[0] if family else None,
            ),
        )
    if max_pending:
        moved = [n for holder, n in batch.replaced.items() if holder.queue != placements[n].queue]
        yield from _check_room(tx, max_pending, [placements[n] for n in (*batch.new, *moved)])
    yield from batch.write()

    ids = list(batch.ids)
    for entry in batch.duplicates:
        ids[entry] = -ids[entry]
    if EventKind.ENQUEUED in tx.wanted:
        for job_id, placement in zip(ids, placements, strict=True):
            tx.record(EventKind.ENQUEUED, abs(job_id), placement, duplicate=job_id < 0)
    return ids


class _Batch:
    def __init__(
        self,
        tx: Transaction,
        placements: Sequence[Placement],
        arguments: Sequence[str],
        family: Family | None,
    ) -> None:
        self.tx = tx
        self.placements = placements
        self.arguments = arguments
        self.family = family
        # Calls without options share one placement, which then stands for them all.
        first = placements[0]
        self.alike = first == placements[-1] and placements.count(first) == len(placements)
        self.keyed = (
            first.unique_key is not None if self.alike else any(map(_unique_key, placements))
        )
        self.ids: Sequence[int] = ()
        self.new: Sequence[int] = range(len(placements))  # The entries that become rows.
        self.duplicates: list[int] = []
        self.replaced: dict[Holder, int] = {}
        self.successions: dict[int, int] = {}  # New job -> the started holder that it follows.
        self.blocked: set[int] = set()

    def resolve_keys(self) -> Operation[None]:
        keys = dict.fromkeys(map(_identity, self.placements))
        holders = yield from find_holders(keys)
        if not holders and len(keys) == len(self.placements):
            return
        ids = self.ids = list(self.ids)
        self.placements = list(self.placements)
        first: dict[UniqueKey, int] = {}
        newest: dict[UniqueKey, int] = {}  # The last entry that replaces.
        required: set[UniqueKey] = set()
        keyless, repeats = [], []
        for entry, each in enumerate(self.placements):
            if each.unique_key is None:
                keyless.append(entry)
                continue
            key: UniqueKey = each.task, each.key, each.unique_key
            if first.setdefault(key, entry) != entry:
                repeats.append((entry, key))
            if each.replace:
                newest[key] = entry
            if not each.optional:
                required.add(key)

        if not self.family:
            holders = yield from self._lock_those_that_yield(holders, newest)

        keyed = []
        for key, entry in first.items():
            holder = holders.get(key)
            if holder and self.family and key in required:
                raise DuplicateJob(f"a child's unique key {key[2]!r} is held by job {holder.id}")
            if holder and (key in newest or holder.verdict) and not self.family:
                # A parent is to get the result of the call that it spawned.
                if holder.state == State.RUNNING or holder.phase != Phase.RUN or holder.parent_id:
                    self.successions[ids[entry]] = holder.id
                    holder = None
                else:
                    self.replaced[holder] = newest[key]
            if holder:
                ids[entry] = holder.id
                self.duplicates.append(entry)
            else:
                keyed.append(stored := newest.get(key, entry))
                if self.placements[stored].optional and key in required:
                    self.placements[stored] = self.placements[stored]._replace(optional=0)
        for entry, key in repeats:
            ids[entry] = ids[first[key]]
            self.duplicates.append(entry)
        self.new = keyless + keyed

    def _lock_those_that_yield(
        self, holders: dict[UniqueKey, Holder], replaced: Collection[UniqueKey]
    ) -> Operation[dict[UniqueKey, Holder]]:
        """A holder gives up its key when it is replaced, or if its work will never be done."""
        now = self.tx.now
        late = {key for key, each in holders.items() if each.expires_at and each.expires_at <= now}
        if late:
            transitions = Transitions(self.tx)
            transitions.expire((yield from transitions.load([holders[key].id for key in late])))
            yield from transitions.conclude()
        if yielding := {*replaced, *late, *(key for key, each in holders.items() if each.verdict)}:
            holders = {key: holder for key, holder in holders.items() if key not in yielding}
            holders |= yield from find_holders(yielding, lock=True)
        return holders

    def write(self) -> Operation[None]:
        if self.successions:
            yield _SUPERSEDE, {"ids": self.successions.values()}
        if self.replaced:
            yield from self._replace()
        size = max(1, min(_CHUNK_JOBS, _CHUNK_BYTES // max(map(len, self.arguments))))
        concurrent = self.tx.dialect.concurrent
        if not concurrent and size < 1000 and sum(map(len, self.arguments)) > 8000 * len(self.new):
            size = (
                1  # SQLite takes a list as JSON, and escaping long texts costs more than it saves.
            )
        if self.keyed and concurrent and len(self.new) > size:
            self.new = sorted(self.new, key=lambda entry: self.placements[entry].unique_key or "")
        for start in range(0, len(self.new), size):
            rows = self._rows(entries := self.new[start : start + size])
            if not (self.keyed and concurrent):
                yield _INSERT, {"rows": rows}
            elif (yield _INSERT_KEYED, {"rows": rows})[0][0] < len(entries):
                raise Contended("another transaction took a unique key first")

    def _rows(self, entries: Sequence[int]) -> Rows:
        tx, size = self.tx, len(entries)
        constant: dict[str, Any] = {"created_at": tx.now}
        columns = {"id": _pick(self.ids, entries), "arguments": _pick(self.arguments, entries)}
        if self.family:
            columns["parent_id"] = _pick(self.family.parents, entries)
            columns["root_id"] = _pick(self.family.roots, entries)
        placements = self.placements[:1] if self.alike else _pick(self.placements, entries)
        if self.alike:
            constant.update(zip(_AS_GIVEN, _as_given(placements[0]), strict=True))
        else:
            columns.update(
                zip(_AS_GIVEN, _as_given(list(zip(*placements, strict=True))), strict=True)
            )

        if self.blocked or set(map(_times, placements)) != _AT_ONCE:
            starts = [self._start(entry, self.ids[entry] in self.blocked) for entry in entries]
            states, run_ats, columns["expires_at"] = zip(*starts, strict=True)
            columns |= {"state": states, "run_at": run_ats, "scheduled_for": run_ats}
            for entry, state in zip(entries, states, strict=True):
                tx.count(self.placements[entry], None, state)
        else:
            constant["state"], constant["run_at"] = "pending", tx.now
            tx.wakeups.add(Topic.READY)
            if self.alike:
                tx.count(placements[0], None, "pending", size)
            else:
                for line, jobs in Counter(map(_line, placements)).items():
                    tx.count(Placement(*line), None, "pending", jobs)
        return Rows(size, constant, **columns)

    def _replace(self) -> Operation[None]:
        rows = []
        for holder, entry in self.replaced.items():
            start = self._start(entry, holder.state == State.BLOCKED or holder.id in self.blocked)
            each = self.placements[entry]
            self.tx.count(holder, holder.state, None)
            self.tx.count(each, None, start[0])
            rows.append((holder.id, self.arguments[entry], *_replaced(each), *start))
        names = f"id arguments {' '.join(_REPLACED)} state run_at expires_at"
        yield _REPLACE, {"rows": Rows.of(names, rows)}

    def _start(self, entry: int, blocked: bool) -> tuple[str, float, float | None]:
        """The state, start time and expiry time of an entry."""
        each, now = self.placements[entry], self.tx.now
        run_at = now + (each.delay or 0.0) if each.run_at is None else each.run_at
        state = "blocked" if blocked else "scheduled" if run_at > now else "pending"
        if state == "pending":
            self.tx.wakeups.add(Topic.READY)
        if state != "pending" or each.expires_in:
            self.tx.wakeups.add(Topic.TIMER)
        return state, run_at, now + each.expires_in if each.expires_in else None


def _pick(column: Sequence[Any], entries: Sequence[int]) -> Sequence[Any]:
    if isinstance(entries, range):
        return column[entries.start : entries.stop]
    return [column[entry] for entry in entries]


def find_holders(
    keys: Collection[UniqueKey], *, lock: bool = False
) -> Operation[dict[UniqueKey, Holder]]:
    held = (yield _HELD, {"rows": Rows.of("task key unique_key", list(keys))}) if keys else ()
    if not held:
        return {}
    rows = yield _HOLDERS + "{lock}" * lock, {"ids": [each for (each,) in held]}
    holders = [Holder(*row) for holds, *row in rows if holds]
    return {each[:3]: each for each in holders}


def _check_room(
    tx: Transaction, max_pending: Mapping[str, int], new: list[Placement]
) -> Operation[None]:
    wanted = Counter(each.queue for each in new if max_pending.get(each.queue))
    if not wanted:
        return
    if not tx.borrowed:
        yield from tx.lock(f"backlog {queue}" for queue in wanted)
    yield from tx.write_counts()
    backlog = dict((yield _BACKLOG, {"queues": wanted}))
    for queue, jobs in wanted.items():
        if (waiting := backlog.get(queue, 0)) + jobs > max_pending[queue]:
            raise QueueFull(
                f"queue {queue!r} has {waiting} jobs waiting, and {jobs} more "
                f"would pass its max_pending of {max_pending[queue]}"
            )
