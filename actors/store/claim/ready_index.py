"""Finding ready jobs by seeks in the ready index, however many others lie between them.

A lane is the pending jobs of one task in one queue. A group is those of a lane that share a
priority and a key. Within a group, jobs go by id.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from actors.model.limiter import Limiter
from actors.model.validation import MAX_COUNT, MAX_ID
from actors.store.schema.migrate import READY, SUSPECT
from actors.store.sql.dialects import Operation, Rows
from actors.store.transaction import Transaction

# A place between groups: just after this rank and key. A key of None is after all keys.
Position = tuple[int, str | None]
FIRST: Position = (-MAX_COUNT - 1, None)


_READY_JOBS = f"actors_jobs INDEXED BY actors_ready WHERE {READY}"


def _next_group(columns: str, lane: str, after: str) -> tuple[str, str]:
    """Two queries, of which the first to find a row gives the group after that of row `after`."""
    groups = f"SELECT {columns} FROM {_READY_JOBS} AND {lane}"
    return (
        f"({groups} AND rank = {after}.rank AND key > {after}.key ORDER BY key, {{place}} LIMIT 1)",
        f"({groups} AND rank > {after}.rank ORDER BY rank, key, {{place}} LIMIT 1)",
    )


_IN_LANE = "queue = lane.queue AND task = lane.task"
_SURVEY = f"""
    SELECT lane.queue, lane.task, head.rank, head.key, head.id,
        coalesce({", ".join(_next_group("id", _IN_LANE, "head"))}),
        (SELECT 1 FROM actors_jobs WHERE {SUSPECT} AND {_IN_LANE} LIMIT 1),
        (SELECT max(id) FROM actors_jobs)
    FROM (
        SELECT queue, task FROM actors_counts GROUP BY queue, task HAVING sum(pending) > 0
    ) AS lane LEFT JOIN actors_jobs head ON head.id = {{one}}(
        SELECT id FROM {_READY_JOBS} AND {_IN_LANE}
        ORDER BY rank, key, {{place}} LIMIT 1){{end}}"""
_WALK = """
    WITH RECURSIVE walk(step, rank, key, id) AS (
        SELECT 0, CAST(:rank AS integer), CAST(:key AS text) {collate}, CAST(0 AS bigint)
        UNION ALL
        SELECT walk.step + 1, j.rank, j.key, j.id FROM walk JOIN %s
        WHERE walk.step < :steps AND (walk.rank < :end_rank OR walk.rank = :end_rank
            AND coalesce(walk.key < :end_key, true))
    ) SELECT rank, key, id FROM walk WHERE step > 0"""
_STEP = "queue = :queue AND task = :task", "walk"
# SQLite has no LATERAL, so it finds the id and then looks the row up.
_WALK_BY_ID = _WALK % f"actors_jobs j ON j.id = coalesce({', '.join(_next_group('id', *_STEP))})"
_WALK_LATERAL = _WALK % (
    f"LATERAL ({' UNION ALL '.join(_next_group('rank, key, id', *_STEP))} LIMIT 1) j ON true"
)
_VISIT = f"""
    SELECT r.rank, r.key, (
        SELECT id FROM {_READY_JOBS}
            AND queue = :queue AND task = :task AND rank = r.rank AND key = r.key
        ORDER BY {{place}} LIMIT 1
    ) FROM {{rows}}"""
_OLDER = f"""
    SELECT key FROM {_READY_JOBS} AND queue = :queue AND task = :task AND rank = :rank
        AND key > :key AND {{place}} <= :newest
    ORDER BY key, {{place}} LIMIT 1"""
_LEAST_FAILED = f"""
    SELECT r.n, (
        SELECT id FROM (
            SELECT id, failures FROM {_READY_JOBS}
                AND queue = r.queue AND task = r.task AND rank = r.rank AND key = r.key
            ORDER BY {{place}} LIMIT 200
        ) AS first ORDER BY failures, id LIMIT 1
    ) FROM {{rows}}"""
_PEEK = f"""
    SELECT r.n, {{list_begin}}
        SELECT id FROM {_READY_JOBS}
            AND queue = r.queue AND task = r.task AND rank = r.rank AND key = r.key
            AND {{place}} %s r.id AND coalesce(expires_at > :now, true)
        ORDER BY {{place}} %s LIMIT :depth {{skip}}
    {{list_end}} FROM {{rows}}"""
_PEEKS = {False: _PEEK % (">=", "ASC"), True: _PEEK % ("<=", "DESC")}
_HEADS = """
    SELECT id, queue, state = 'pending' AND coalesce(expires_at > :now, true) FROM actors_jobs
    WHERE id IN :ids {skip}"""
_SUSPECTS = f"""
    SELECT rank, key, min({{place}}) FROM actors_jobs
    WHERE {SUSPECT} AND queue = :queue AND task = :task GROUP BY rank, key ORDER BY 1, 3"""


@dataclass(slots=True)
class Lane:
    queue: str
    task: str
    rank: int  # These three are of its first group, if it has one.
    key: str
    head: int | None
    several: int | None  # Whether it has more groups.
    has_suspects: int | None
    newest: int  # The highest id of any job.


@dataclass(slots=True)
class KeyGroup:
    lane: Lane
    rank: int
    key: str
    head: int  # No job of it had a lower id when it was found.
    edge: int = field(init=False)  # The next job to look at has this id or lies beyond it.
    limiters: list[Limiter] = field(default_factory=list)
    ahead: list[int] = field(default_factory=list)  # Jobs seen and locked, the next one last.
    taken: list[int] = field(default_factory=list)
    drained: bool = False

    def __post_init__(self) -> None:
        self.edge = self.head

    @property
    def capacity(self) -> int:
        return min([limiter.capacity for limiter in self.limiters]) if self.limiters else MAX_COUNT

    def take(self, most: int) -> int:
        ids = self.ahead[: -most - 1 : -1]
        del self.ahead[-most:]
        self.taken += ids
        for limiter in self.limiters:
            limiter.admit(ids)
        return len(ids)


def survey() -> Operation[list[Lane]]:
    return [Lane(*row) for row in (yield _SURVEY, {})]


def suspects(lane: Lane) -> Operation[list[KeyGroup]]:
    """The first suspect of each group. Suspects are kept out of the ready index."""
    rows = yield _SUSPECTS, {"queue": lane.queue, "task": lane.task}
    return [KeyGroup(lane, *row) for row in rows]


def walk(
    tx: Transaction, lane: Lane, after: Position, end: Position, steps: int
) -> Operation[list[KeyGroup]]:
    """The lane's first `steps` groups between two positions."""
    (rank, key), (end_rank, end_key) = after, end
    bounds = {"rank": rank, "key": key, "end_rank": end_rank, "end_key": end_key}
    statement = _WALK_LATERAL if tx.dialect.concurrent else _WALK_BY_ID
    rows = yield statement, {"queue": lane.queue, "task": lane.task, "steps": steps, **bounds}
    groups = [KeyGroup(lane, *row) for row in rows]
    if groups and beyond(groups[-1].rank, groups[-1].key, end):
        groups.pop()
    return groups


def visit(lane: Lane, places: Sequence[tuple[int, str]]) -> Operation[list[KeyGroup]]:
    """The lane's groups at those of these ranks and keys that have jobs, in order."""
    rows = Rows.of("rank key", places)
    heads = yield _VISIT, {"queue": lane.queue, "task": lane.task, "rows": rows}
    return [
        KeyGroup(lane, rank, key, head) for rank, key, head in sorted(map(tuple, heads)) if head
    ]


def beyond(rank: int, key: str, end: Position) -> bool:
    return rank > end[0] or (rank == end[0] and end[1] is not None and key > end[1])


def in_turn(last_keys: Mapping[int, str], max_rank: int) -> Iterator[tuple[Position, Position]]:
    """Stretches that cover a lane once: by rank, and in each from the key after its last served."""
    start = FIRST
    for rank, key in sorted(last_keys.items()):
        if rank <= max_rank:
            yield start, (rank - 1, None)
            yield (rank, key), (rank, None)
            yield (rank - 1, None), (rank, key)
            start = rank, None
    yield start, (max_rank, None)


def skip_newer(group: KeyGroup, newest: int) -> Operation[str | None]:
    """A key just short of the next one after the group's that has a job up to an id, if any has."""
    place = {
        "queue": group.lane.queue,
        "task": group.lane.task,
        "rank": group.rank,
        "key": group.key,
    }
    for (key,) in (yield _OLDER, {**place, "newest": newest}):
        below = min(ord(key[-1]) - 1, 0x7F)  # Any database takes ASCII, but for NUL.
        return max(group.key, str(key[:-1]) + (f"{below:c}\x7f" if below else ""))
    return None


def start_at_least_failed(groups: Sequence[KeyGroup]) -> Operation[None]:
    """A breaker's probe tests the service, and so must not be one bad job again and again."""
    places = [(each.lane.queue, each.lane.task, each.rank, each.key) for each in groups]
    rows = Rows.of("queue task rank key", places, n=range(len(groups)))
    for n, job in (yield _LEAST_FAILED, {"rows": rows}):
        groups[n].edge = job or groups[n].edge


def peek_heads(tx: Transaction, groups: Sequence[KeyGroup]) -> Operation[None]:
    """Lock the job at each group's edge, if it is still there to take."""
    heads = {group.edge: group for group in groups}
    for job, queue, ready in (yield _HEADS, {"ids": heads, "now": tx.now}):
        if ready and queue == heads[job].lane.queue:  # A replacement may have moved it.
            heads[job].ahead, heads[job].edge = [job], job + 1


def peek(tx: Transaction, groups: Sequence[KeyGroup], depth: int, *, lifo: bool) -> Operation[bool]:
    """Lock the next `depth` jobs of each group. True if another worker got to one first."""
    starts = [(l.lane.queue, l.lane.task, l.rank, l.key, l.edge) for l in groups]  # noqa: E741
    rows = Rows.of("queue task rank key id", starts, n=range(len(groups)))
    contended = False
    for n, found in (yield _PEEKS[lifo], {"rows": rows, "depth": depth, "now": tx.now}):
        group, ids = groups[n], tx.dialect.read_list(found)
        ids.sort(reverse=not lifo)
        group.ahead, group.drained = ids, len(ids) < depth
        contended |= not ids or (ids[-1] != group.edge and group.edge != MAX_ID)
        if ids:
            group.edge = ids[0] - 1 if lifo else ids[0] + 1
    return contended


def take_merged(same_key: list[KeyGroup], most: int, lifo: bool) -> int:
    """Take the first jobs of these groups together, as far as their order is known."""
    if len(same_key) == 1:
        return same_key[0].take(most)
    seen = sorted([job for group in same_key for job in group.ahead], reverse=lifo)[:most]
    # Past the last job seen of a group, its next one might come first.
    ends = [seen[-1], *[group.ahead[0] for group in same_key if not group.drained]]
    last = max(ends) if lifo else min(ends)
    chosen = set(seen[: seen.index(last) + 1])
    return sum(
        group.take(count) for group in same_key if (count := len(chosen.intersection(group.ahead)))
    )
