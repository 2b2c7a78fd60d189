"""Finding ready jobs by seeks in the ready index, however many others lie between them.

A line is the pending jobs of one task in one queue. A lane is those of a line that share a
priority and a key. Within a lane, jobs go by id.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from actors.model.limiter import Gate
from actors.model.validation import MAX_COUNT, MAX_ID
from actors.store.schema.migrate import READY, SUSPECT
from actors.store.sql.dialects import Operation, Rows
from actors.store.transaction import Transaction

# A place between lanes: just after this rank and key. A key of None is after all keys.
Position = tuple[int, str | None]
FIRST: Position = (-MAX_COUNT - 1, None)


_READY_JOBS = f"actors_jobs INDEXED BY actors_ready WHERE {READY}"


def _next_lane(columns: str, line: str, after: str) -> tuple[str, str]:
    """Two queries, of which the first to find a row gives the lane after that of row `after`."""
    lanes = f"SELECT {columns} FROM {_READY_JOBS} AND {line}"
    return (
        f"({lanes} AND rank = {after}.rank AND key > {after}.key ORDER BY key, {{place}} LIMIT 1)",
        f"({lanes} AND rank > {after}.rank ORDER BY rank, key, {{place}} LIMIT 1)",
    )


_IN_LINE = "queue = line.queue AND task = line.task"
_SURVEY = f"""
    SELECT line.queue, line.task, head.rank, head.key, head.id,
        coalesce({", ".join(_next_lane("id", _IN_LINE, "head"))}),
        (SELECT 1 FROM actors_jobs WHERE {SUSPECT} AND {_IN_LINE} LIMIT 1),
        (SELECT max(id) FROM actors_jobs)
    FROM (
        SELECT queue, task FROM actors_counts GROUP BY queue, task HAVING sum(pending) > 0
    ) AS line LEFT JOIN actors_jobs head ON head.id = {{one}}(
        SELECT id FROM {_READY_JOBS} AND {_IN_LINE}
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
_WALK_BY_ID = _WALK % f"actors_jobs j ON j.id = coalesce({', '.join(_next_lane('id', *_STEP))})"
_WALK_LATERAL = _WALK % (
    f"LATERAL ({' UNION ALL '.join(_next_lane('rank, key, id', *_STEP))} LIMIT 1) j ON true"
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
class Line:
    queue: str
    task: str
    rank: int  # These three are of its first lane, if it has one.
    key: str
    head: int | None
    several: int | None  # Whether it has more lanes.
    has_suspects: int | None
    newest: int  # The highest id of any job.


@dataclass(slots=True)
class Lane:
    line: Line
    rank: int
    key: str
    head: int  # No job of it had a lower id when it was found.
    edge: int = field(init=False)  # The next job to look at has this id or lies beyond it.
    gates: list[Gate] = field(default_factory=list)
    ahead: list[int] = field(default_factory=list)  # Jobs seen and locked, the next one last.
    taken: list[int] = field(default_factory=list)
    drained: bool = False

    def __post_init__(self) -> None:
        self.edge = self.head

    @property
    def room(self) -> int:
        return min([gate.room for gate in self.gates]) if self.gates else MAX_COUNT

    def take(self, most: int) -> int:
        ids = self.ahead[: -most - 1 : -1]
        del self.ahead[-most:]
        self.taken += ids
        for gate in self.gates:
            gate.admit(ids)
        return len(ids)


def survey() -> Operation[list[Line]]:
    return [Line(*row) for row in (yield _SURVEY, {})]


def suspects(line: Line) -> Operation[list[Lane]]:
    """The first suspect of each lane. Suspects are kept out of the ready index."""
    rows = yield _SUSPECTS, {"queue": line.queue, "task": line.task}
    return [Lane(line, *row) for row in rows]


def walk(
    tx: Transaction, line: Line, after: Position, end: Position, steps: int
) -> Operation[list[Lane]]:
    """The line's first `steps` lanes between two positions."""
    (rank, key), (end_rank, end_key) = after, end
    bounds = {"rank": rank, "key": key, "end_rank": end_rank, "end_key": end_key}
    statement = _WALK_LATERAL if tx.dialect.concurrent else _WALK_BY_ID
    rows = yield statement, {"queue": line.queue, "task": line.task, "steps": steps, **bounds}
    lanes = [Lane(line, *row) for row in rows]
    if lanes and beyond(lanes[-1].rank, lanes[-1].key, end):
        lanes.pop()
    return lanes


def visit(line: Line, places: Sequence[tuple[int, str]]) -> Operation[list[Lane]]:
    """The line's lanes at those of these ranks and keys that have jobs, in order."""
    rows = Rows.of("rank key", places)
    heads = yield _VISIT, {"queue": line.queue, "task": line.task, "rows": rows}
    return [Lane(line, rank, key, head) for rank, key, head in sorted(map(tuple, heads)) if head]


def beyond(rank: int, key: str, end: Position) -> bool:
    return rank > end[0] or (rank == end[0] and end[1] is not None and key > end[1])


def in_turn(last_keys: Mapping[int, str], max_rank: int) -> Iterator[tuple[Position, Position]]:
    """Stretches that cover a line once: by rank, and in each from the key after its last served."""
    start = FIRST
    for rank, key in sorted(last_keys.items()):
        if rank <= max_rank:
            yield start, (rank - 1, None)
            yield (rank, key), (rank, None)
            yield (rank - 1, None), (rank, key)
            start = rank, None
    yield start, (max_rank, None)


def skip_newer(lane: Lane, newest: int) -> Operation[str | None]:
    """A key just short of the next one after the lane's that has a job up to an id, if any has."""
    place = {"queue": lane.line.queue, "task": lane.line.task, "rank": lane.rank, "key": lane.key}
    for (key,) in (yield _OLDER, {**place, "newest": newest}):
        below = min(ord(key[-1]) - 1, 0x7F)  # Any database takes ASCII, but for NUL.
        return max(lane.key, str(key[:-1]) + (f"{below:c}\x7f" if below else ""))
    return None


def start_at_least_failed(lanes: Sequence[Lane]) -> Operation[None]:
    """A breaker's probe tests the service, and so must not be one bad job again and again."""
    places = [(each.line.queue, each.line.task, each.rank, each.key) for each in lanes]
    rows = Rows.of("queue task rank key", places, n=range(len(lanes)))
    for n, job in (yield _LEAST_FAILED, {"rows": rows}):
        lanes[n].edge = job or lanes[n].edge


def peek_heads(tx: Transaction, lanes: Sequence[Lane]) -> Operation[None]:
    """Lock the job at each lane's edge, if it is still there to take."""
    heads = {lane.edge: lane for lane in lanes}
    for job, queue, ready in (yield _HEADS, {"ids": heads, "now": tx.now}):
        if ready and queue == heads[job].line.queue:  # A replacement may have moved it.
            heads[job].ahead, heads[job].edge = [job], job + 1


def peek(tx: Transaction, lanes: Sequence[Lane], depth: int, *, lifo: bool) -> Operation[bool]:
    """Lock the next `depth` jobs of each lane. True if another worker got to one first."""
    starts = [(l.line.queue, l.line.task, l.rank, l.key, l.edge) for l in lanes]  # noqa: E741
    rows = Rows.of("queue task rank key id", starts, n=range(len(lanes)))
    contended = False
    for n, found in (yield _PEEKS[lifo], {"rows": rows, "depth": depth, "now": tx.now}):
        lane, ids = lanes[n], tx.dialect.read_list(found)
        ids.sort(reverse=not lifo)
        lane.ahead, lane.drained = ids, len(ids) < depth
        contended |= not ids or (ids[-1] != lane.edge and lane.edge != MAX_ID)
        if ids:
            lane.edge = ids[0] - 1 if lifo else ids[0] + 1
    return contended


def take_merged(group: list[Lane], most: int, lifo: bool) -> int:
    """Take the first jobs of these lanes together, as far as their order is known."""
    if len(group) == 1:
        return group[0].take(most)
    seen = sorted([job for lane in group for job in lane.ahead], reverse=lifo)[:most]
    # Past the last job seen of a lane, its next one might come first.
    ends = [seen[-1], *[lane.ahead[0] for lane in group if not lane.drained]]
    last = max(ends) if lifo else min(ends)
    chosen = set(seen[: seen.index(last) + 1])
    return sum(
        lane.take(count) for lane in group if (count := len(chosen.intersection(lane.ahead)))
    )
