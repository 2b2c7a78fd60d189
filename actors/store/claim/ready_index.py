"""Finding ready jobs by seeks in the ready index, however many others lie between them.

The index is ordered by queue, task, rank, key and id, where rank is minus the priority:

    queue  task  rank  key   ids
    mail   send  -5    acme  31 40       one key group  |
    mail   send   0    acme  12 17 18    another        | one lane
    mail   send   0    zeta  25          another        |
    mail   sync   0          9 10        one key group, and a lane by itself

A lane is the pending jobs of one task in one queue. A key group is those of a lane that share a
priority and a key. Within a group, jobs go by id, and the first is its head. A suspect is a job
that has been in several crashes. Names in braces are filled in by `store/sql/dialects.py`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from actors.model.validation import MAX_COUNT, MAX_ID
from actors.store.claim.groups import KeyGroup, Lane
from actors.store.schema.indexes import READY, SUSPECT
from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_READY_JOBS = f"actors_jobs INDEXED BY actors_ready WHERE {READY}"
_UNEXPIRED = "coalesce(expires_at > {now}, true)"
_IN_GROUP = "queue = r.queue AND task = r.task AND rank = r.rank AND key = r.key"


def _next_group(columns: str, lane: str, after: str) -> tuple[str, str]:
    """Two queries, of which the first to find a row gives the group after that of row `after`."""
    jobs = f"SELECT {columns} FROM {_READY_JOBS} AND {lane}"
    return (
        f"({jobs} AND rank = {after}.rank AND key > {after}.key ORDER BY key, {{place}} LIMIT 1)",
        f"({jobs} AND rank > {after}.rank ORDER BY rank, key, {{place}} LIMIT 1)",
    )


_IN_LANE = "queue = lane.queue AND task = lane.task"
_LANES = f"""
    SELECT lane.queue, lane.task,
        coalesce(head.rank, (SELECT min(rank) FROM actors_jobs WHERE {SUSPECT} AND {_IN_LANE}), 0),
        coalesce(head.key, ''), head.id,
        coalesce({", ".join(_next_group("id", _IN_LANE, "head"))}),
        (SELECT 1 FROM actors_jobs WHERE {SUSPECT} AND {_IN_LANE} LIMIT 1),
        (SELECT max(id) FROM actors_jobs), lane.pending
    FROM (
        SELECT queue, task, CAST(sum(pending) AS bigint) AS pending FROM actors_counts
        GROUP BY queue, task HAVING sum(pending) > 0
    ) AS lane LEFT JOIN actors_jobs head ON head.id = {{one}}(
        SELECT id FROM {_READY_JOBS} AND {_IN_LANE}
        ORDER BY rank, key, {{place}} LIMIT 1){{end}}"""
_GOES_ON = """walk.found < :steps AND (walk.rank < :end_rank OR walk.rank = :end_rank
    AND coalesce(walk.key < :end_key, true))"""
_START = "SELECT 0, CAST(:rank AS integer), CAST(:key AS text) {collate}"
_THIS_LANE = "queue = :queue AND task = :task"
# SQLite has no LATERAL, so it finds the id and then looks the row up.
_WALK_BY_ID = f"""
    WITH RECURSIVE walk(found, rank, key, id) AS (
        {_START}, 0
        UNION ALL
        SELECT walk.found + 1, j.rank, j.key, j.id FROM walk JOIN actors_jobs j
        ON j.id = coalesce({", ".join(_next_group("id", _THIS_LANE, "walk"))}) WHERE {_GOES_ON}
    ) SELECT rank, key, id FROM walk WHERE found > 0"""
# A seek makes PostgreSQL read the rest of an index page, so each step takes the groups close by.
# Where groups are large that finds none, and is then tried only now and again.
_CLOSE_BY = f"""
    SELECT walk.rank, keys, ids FROM (
        SELECT array_agg(key) AS keys, array_agg(id) AS ids FROM (
            SELECT DISTINCT ON (key) key, id FROM (
                SELECT key, {{place}} AS id FROM {_READY_JOBS} AND {_THIS_LANE}
                    AND rank = walk.rank AND key > walk.key
                ORDER BY key, {{place}} LIMIT :stride
            ) AS jobs ORDER BY key, id
        ) AS heads OFFSET 0
    ) AS lists WHERE ids IS NOT NULL AND (cardinality(walk.ids) > 2 OR walk.found % 64 = 0)"""
_STEP = " UNION ALL ".join(
    [_CLOSE_BY, *_next_group("rank, ARRAY[key], ARRAY[id]", _THIS_LANE, "walk")]
)
_WALK_IN_STRIDES = f"""
    WITH RECURSIVE walk(found, rank, key, keys, ids) AS (
        {_START}, CAST(NULL AS text[]) {{collate}}, CAST(NULL AS bigint[])
        UNION ALL
        SELECT walk.found + cardinality(j.ids), j.rank, j.keys[cardinality(j.ids)], j.keys, j.ids
        FROM walk, LATERAL ({_STEP} LIMIT 1) j(rank, keys, ids)
        WHERE {_GOES_ON}
    ) SELECT rank, unnest(keys), unnest(ids) FROM walk LIMIT :steps"""
_LONGEST_STRIDE = 40
_RANKS = f"""
    WITH RECURSIVE heads(rank, key, run_at) AS (
        SELECT CAST(:after AS integer), CAST('' AS text) {{collate}}, CAST(NULL AS double precision)
        UNION ALL
        SELECT j.rank, j.key, j.run_at FROM heads JOIN actors_jobs j ON j.id = {{one}}(
            SELECT id FROM {_READY_JOBS} AND queue = :queue AND task = :task AND rank > heads.rank
            ORDER BY rank, key, {{place}} LIMIT 1){{end}}
    ) SELECT rank, key, run_at FROM heads WHERE run_at IS NOT NULL"""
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
            SELECT id, failures FROM {_READY_JOBS} AND {_IN_GROUP} ORDER BY {{place}} LIMIT 200
        ) AS first ORDER BY failures, id LIMIT 1
    ) FROM {{rows}}"""
_NEWEST = f"""
    SELECT r.n, (SELECT id FROM {_READY_JOBS} AND {_IN_GROUP} ORDER BY {{place}} DESC LIMIT 1)
    FROM {{rows}}"""
_PEEK = f"""
    SELECT r.n, {{list_begin}}
        SELECT id FROM {_READY_JOBS} AND {_IN_GROUP} AND {{place}} %s r.id AND {_UNEXPIRED}
        ORDER BY {{place}} %s LIMIT :depth {{skip}}
    {{list_end}} FROM {{rows}}"""
_PEEK_OLDEST, _PEEK_NEWEST = _PEEK % (">=", "ASC"), _PEEK % ("<=", "DESC")
# A replacement may have moved a job to another queue. `IS TRUE` keeps it on the primary key.
_HEADS = f"""
    SELECT {{list_begin}}
        SELECT id FROM actors_jobs
        WHERE id IN :ids AND (state = 'pending' AND queue = :queue AND {_UNEXPIRED}) IS TRUE
        {{skip}}
    {{list_end}}"""
_SUSPECTS = f"""
    SELECT rank, key, min({{place}}) FROM actors_jobs
    WHERE {SUSPECT} AND queue = :queue AND task = :task GROUP BY rank, key ORDER BY 1, 3"""

NEXT_IN_GROUP = f"""
    SELECT id FROM {_READY_JOBS} AND queue = :queue AND task = :task AND rank = :rank AND key = ''
        AND {{place}} >= :head AND {_UNEXPIRED}
    ORDER BY {{place}} LIMIT :most {{skip}}"""
"""Locks the next jobs of a group that has no key."""


class Position(NamedTuple):
    """A place between groups: just after this rank and key. A key of None is after all keys."""

    rank: int
    key: str | None

    def is_before(self, rank: int, key: str) -> bool:
        return rank > self.rank or (rank == self.rank and self.key is not None and key > self.key)


FIRST = Position(-MAX_COUNT - 1, None)


class RankHead(NamedTuple):
    """The first job of a rank."""

    rank: int
    key: str
    ready_since: float


def ready_lanes() -> Operation[list[Lane]]:
    """Every lane with pending jobs. The counts say which, and one seek finds each one's head."""
    return list(map(Lane._make, (yield _LANES, {})))


def suspects(lane: Lane) -> Operation[list[KeyGroup]]:
    """The first suspect of each group. Suspects are kept out of the ready index."""
    rows = yield _SUSPECTS, {"queue": lane.queue, "task": lane.task}
    return [KeyGroup.of_job(lane, *row) for row in rows]


def walk(
    tx: Transaction, lane: Lane, after: Position, end: Position, steps: int
) -> Operation[list[KeyGroup]]:
    """The lane's first `steps` groups between two positions."""
    bounds = {"rank": after.rank, "key": after.key, "end_rank": end.rank, "end_key": end.key}
    length = {"steps": steps, "stride": min(steps, _LONGEST_STRIDE)}
    statement = _WALK_IN_STRIDES if tx.dialect.concurrent else _WALK_BY_ID
    rows = yield statement, {"queue": lane.queue, "task": lane.task, **length, **bounds}
    groups = [KeyGroup(lane, rank, key, head) for rank, key, head in rows]
    while groups and end.is_before(groups[-1].rank, groups[-1].key):
        groups.pop()
    return groups


def heads_of_ranks(lane: Lane, after: int) -> Operation[list[RankHead]]:
    rows = yield _RANKS, {"queue": lane.queue, "task": lane.task, "after": after}
    return list(map(RankHead._make, rows))


def visit(lane: Lane, places: Sequence[tuple[int, str]]) -> Operation[list[KeyGroup]]:
    """The lane's groups at those of these ranks and keys that have jobs, in order."""
    rows = Rows.of("rank key", places)
    heads = yield _VISIT, {"queue": lane.queue, "task": lane.task, "rows": rows}
    return [KeyGroup(lane, rank, key, head) for rank, key, head in sorted(heads) if head]


def stretches_in_turn(
    last_keys: Mapping[int, str], max_rank: int
) -> Iterator[tuple[Position, Position]]:
    """Stretches that cover a lane once: by rank, and in each from the key after its last served."""
    start = FIRST
    for rank in sorted(last_keys):
        if rank <= max_rank:
            yield start, Position(rank - 1, None)
            yield from stretches_of(rank, last_keys)
            start = Position(rank, None)
    yield start, Position(max_rank, None)


def stretches_of(rank: int, last_keys: Mapping[int, str]) -> list[tuple[Position, Position]]:
    start, end = Position(rank - 1, None), Position(rank, None)
    if rank not in last_keys:
        return [(start, end)]
    return [(Position(rank, last_keys[rank]), end), (start, Position(rank, last_keys[rank]))]


def skip_newer(group: KeyGroup, newest: int) -> Operation[str | None]:
    """Where a round goes on, so as to skip the keys whose jobs are all newer than `newest`.

    That is just before the next key that has an older job, or None if there is no such key.
    """
    place = dict(zip(("queue", "task", "rank", "key"), group.name, strict=True))
    for (key,) in (yield _OLDER, {**place, "newest": newest}):
        below = min(ord(key[-1]) - 1, 0x7F)  # Any database takes ASCII, but for NUL.
        return max(group.key, str(key[:-1]) + (f"{below:c}\x7f" if below else ""))
    return None


def start_at_least_failed(groups: Sequence[KeyGroup]) -> Operation[None]:
    """A breaker's probe tests the service, and so must not be one bad job again and again."""
    return _move_cursors(groups, _LEAST_FAILED)


def start_at_newest(groups: Sequence[KeyGroup]) -> Operation[None]:
    return _move_cursors(groups, _NEWEST)


def _move_cursors(groups: Sequence[KeyGroup], statement: str) -> Operation[None]:
    rows = Rows.of("queue task rank key", [each.name for each in groups], n=range(len(groups)))
    for n, job in (yield statement, {"rows": rows}) if groups else ():
        groups[n].cursor = job or groups[n].cursor


def lock_heads(tx: Transaction, groups: Sequence[KeyGroup]) -> Operation[None]:
    """Lock the job at each group's cursor, if it is still there to take."""
    by_queue: dict[str, dict[int, KeyGroup]] = {}
    for group in groups:
        by_queue.setdefault(group.lane.queue, {})[group.cursor] = group
    replies = yield [(_HEADS, {"ids": by_queue[x], "queue": x, "now": tx.now}) for x in by_queue]
    for heads, [(locked,)] in zip(by_queue.values(), replies, strict=True):
        for job in tx.dialect.read_list(locked):
            group = heads[job]
            group.locked, group.cursor = [job], job + 1


def lock_next(
    tx: Transaction, groups: Sequence[KeyGroup], depth: int, *, lifo: bool
) -> Operation[bool]:
    """Lock the next `depth` jobs of each group. True if another worker got to one first."""
    starts = [(*group.name, group.cursor) for group in groups]
    rows = Rows.of("queue task rank key id", starts, n=range(len(groups)))
    parameters = {"rows": rows, "depth": depth, "now": tx.now_if_known}
    contended = False
    for n, found in (yield _PEEK_NEWEST if lifo else _PEEK_OLDEST, parameters):
        group, ids = groups[n], tx.dialect.read_list(found)
        ids.sort(reverse=not lifo)
        group.locked, group.exhausted = ids, len(ids) < depth
        contended |= not ids or group.cursor not in (ids[-1], MAX_ID)
        if ids:
            group.cursor = ids[0] - 1 if lifo else ids[0] + 1
    return contended
