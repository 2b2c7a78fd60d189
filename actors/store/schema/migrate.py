"""The tables, and the migrations that make them."""

from actors.model.errors import StoreError
from actors.model.states import SUSPECT_CRASHES
from actors.store.sql.dialects import Operation
from actors.store.transaction import STATES, Transaction

# A query can use a partial index only if it repeats the index's condition.
READY = f"state = 'pending' AND crashes < {SUSPECT_CRASHES}"
SUSPECT = f"state = 'pending' AND crashes >= {SUSPECT_CRASHES}"
RUNNING_KEYED = "state = 'running' AND key <> ''"
STOPPING = "state = 'running' AND verdict IS NOT NULL"
PARKED = "(state = 'dead' OR state = 'cancelled' OR state = 'waiting' OR state = 'blocked')"
HOLDS_KEY = "unique_key IS NOT NULL AND finished_at IS NULL AND superseded = 0"

_VERSION_1 = [
    # last_id is the highest job id ever deleted, so that SQLite gives none out twice.
    "CREATE TABLE actors_meta (version integer NOT NULL, last_id bigint NOT NULL)",
    "INSERT INTO actors_meta VALUES (0, 0)",
    # Instants are seconds since 1970 on the store's clock. Payloads are JSON in ASCII.
    # Indexed columns come first, since each update has PostgreSQL step through the row to each.
    """CREATE TABLE actors_jobs (
        id {job_id},
        run_at double precision NOT NULL,
        rank integer NOT NULL,
        crashes smallint NOT NULL DEFAULT 0,
        superseded smallint NOT NULL DEFAULT 0,
        state text {collate} NOT NULL,
        queue text {collate} NOT NULL,
        task text {collate} NOT NULL,
        key text {collate} NOT NULL,
        token bigint,
        finished_at double precision,
        expires_at double precision,
        parent_id bigint,
        unique_key text {collate},
        verdict text,
        created_at double precision NOT NULL,
        started_at double precision,
        scheduled_for double precision,
        timeout double precision,
        root_id bigint,
        first_child bigint,
        children integer,
        children_left integer,
        children_failed integer,
        failures integer NOT NULL DEFAULT 0,
        phase smallint NOT NULL DEFAULT 0,
        optional smallint NOT NULL,
        fail_fast smallint NOT NULL,
        has_finalize smallint,
        has_abort smallint,
        progress text,
        headers text,
        errors text,
        result text,
        arguments text NOT NULL
    ) {hot}""",
    f"CREATE INDEX actors_ready ON actors_jobs (queue, task, rank, key, {{place}}) WHERE {READY}",
    f"CREATE INDEX actors_suspects ON actors_jobs (queue, task) WHERE {SUSPECT}",
    "CREATE INDEX actors_running ON actors_jobs (token) WHERE state = 'running'",
    f"CREATE INDEX actors_running_keys ON actors_jobs (task, key) WHERE {RUNNING_KEYED}",
    f"CREATE INDEX actors_stopping ON actors_jobs (verdict) WHERE {STOPPING}",
    "CREATE INDEX actors_scheduled ON actors_jobs (run_at) WHERE state = 'scheduled'",
    "CREATE INDEX actors_expiring ON actors_jobs (expires_at) WHERE expires_at IS NOT NULL",
    f"CREATE INDEX actors_parked ON actors_jobs (state, {{place}}) WHERE {PARKED}",
    "CREATE INDEX actors_children ON actors_jobs (parent_id, {place}) WHERE parent_id IS NOT NULL",
    f"CREATE UNIQUE INDEX actors_unique ON actors_jobs (unique_key, task, key) WHERE {HOLDS_KEY}",
    # An edge that is not strict only orders two jobs: any end of the first one meets it.
    """CREATE TABLE actors_edges (
        job_id bigint NOT NULL,
        needs bigint NOT NULL,
        strict smallint NOT NULL,
        met smallint NOT NULL,
        checked smallint NOT NULL,
        PRIMARY KEY (job_id, needs)
    ) {clustered}""",
    "CREATE INDEX actors_edges_needs ON actors_edges (needs, met)",
    "CREATE INDEX actors_edges_open ON actors_edges (job_id, met) WHERE met = 0",
    "CREATE INDEX actors_edges_unchecked ON actors_edges (checked) WHERE checked = 0",
    f"""CREATE TABLE actors_counts (
        queue text {{collate}} NOT NULL,
        task text {{collate}} NOT NULL,
        shard bigint NOT NULL,
        {", ".join(f"{state} bigint NOT NULL" for state in STATES)},
        PRIMARY KEY (queue, task, shard)
    ) {{clustered}}""",
    """CREATE TABLE actors_limits (
        key text {collate} NOT NULL,
        task text {collate} NOT NULL,
        queue text {collate} NOT NULL,
        paused smallint NOT NULL DEFAULT 0,
        idle_at double precision NOT NULL DEFAULT 0,
        policy text,
        usage text,
        PRIMARY KEY (key, task, queue)
    ) {clustered}""",
    """CREATE TABLE actors_workers (
        id {serial},
        started_at double precision NOT NULL,
        heartbeat_at double precision NOT NULL,
        lease double precision NOT NULL,
        profile text NOT NULL,
        report text
    )""",
    """CREATE TABLE actors_schedules (
        name text {collate} PRIMARY KEY,
        ticks text NOT NULL,
        next_at double precision NOT NULL
    ) {clustered}""",
]

MIGRATIONS = [_VERSION_1]
VERSION = len(MIGRATIONS)

NO_TABLES = "it has no actors tables; run `actors migrate` or open a client on it once"


def check_version(version: int) -> int:
    if version > VERSION:
        raise StoreError(
            f"its schema is version {version}, newer than the version {VERSION} "
            "that this release knows; upgrade trio-actors"
        )
    return version


def read_version(tx: Transaction) -> Operation[int]:
    schemas = [tx.dialect.schema] if tx.dialect.schema else None
    [(exists,)] = yield "{has_tables}", {"schemas": schemas}
    if not exists:
        return 0
    [(version,)] = yield "SELECT version FROM actors_meta", {}
    return check_version(version)


def migrate(tx: Transaction) -> Operation[None]:
    yield from tx.lock(["migration"])
    version = yield from read_version(tx)
    # IF NOT EXISTS would need the right to create schemas, even when this one is there.
    name = {"name": tx.dialect.schema}
    if tx.dialect.schema and not (yield "SELECT 1 FROM pg_namespace WHERE nspname = :name", name):
        yield "CREATE SCHEMA", {}
    for migration in MIGRATIONS[version:]:
        for statement in migration:
            yield statement, {}
    yield "UPDATE actors_meta SET version = :version", {"version": VERSION}


def reserve_ids(tx: Transaction, count: int) -> Operation[range | list[int]]:
    """Job ids that were never used, in ascending order."""
    if tx.dialect.concurrent:
        table = f"{tx.dialect.quoted_schema()}.actors_jobs" if tx.dialect.schema else "actors_jobs"
        [(version, first, scattered)] = yield _NEXT_IDS, {"table": table, "count": count}
        ids = scattered or range(first, first + count)
    else:
        [(version, last)] = yield _LAST_ID, {}
        ids = range(last + 1, last + 1 + count)
    # A caller's own connection gets no other check.
    check_version(version)
    reserved: range | list[int] = ids
    return reserved


_NEXT_IDS = """
    SELECT (SELECT version FROM actors_meta), min(id),
        CASE WHEN max(id) - min(id) >= :count THEN array_agg(id) END
    FROM (
        SELECT nextval((SELECT CAST(pg_get_serial_sequence(:table, 'id') AS regclass))) AS id
        FROM generate_series(1, CAST(:count AS bigint))
    ) AS reserved"""
_LAST_ID = """
    SELECT version, max(last_id, coalesce((SELECT max(id) FROM actors_jobs), 0)) FROM actors_meta"""
