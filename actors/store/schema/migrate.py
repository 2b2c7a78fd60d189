"""Finding the version of the tables, and bringing them up to date.

There are two numbers. `actors_meta.version` is the oldest version whose code can still use the
tables, and any release refuses one that is newer than its own. `actors_migrations` lists the
later versions, which only add to that one.
"""

from actors.model.errors import StoreLost
from actors.store.schema import job_indexes, version_1, version_2
from actors.store.sql.dialects import TABLES_SCHEMA
from actors.store.sql.operation import Operation, reads_clock_itself, repeatable
from actors.store.transaction import Transaction

MIGRATIONS = {1: version_1, 2: version_2}
VERSION = max(MIGRATIONS)
_OLDEST_COMPATIBLE = 1

NO_TABLES = "it has no actors tables; run `actors migrate` or open a client on it once"
TOO_NEW = f"SELECT version FROM actors_meta WHERE version > {VERSION}"

USE_TABLES_SCHEMA = f"SELECT set_config('search_path', quote_ident({TABLES_SCHEMA}), true)"
# Taken whole and first, since a weaker lock that is raised later can deadlock with a worker.
# All others queue behind the wait for it, so each wait is short and is followed by a rest. The
# first lock stops nobody, and its wait is long enough for the server to call autovacuum off.
_LOCK_JOBS = """
    DO $$ DECLARE usual text = current_setting('lock_timeout'); BEGIN
        PERFORM set_config('lock_timeout', '3s', true);
        LOCK TABLE actors_jobs IN SHARE UPDATE EXCLUSIVE MODE;
        PERFORM set_config('lock_timeout', '200ms', true);
        FOR try IN 1..6 LOOP
            BEGIN
                LOCK TABLE actors_jobs IN ACCESS EXCLUSIVE MODE;
                PERFORM set_config('lock_timeout', usual, true);
                RETURN;
            EXCEPTION WHEN lock_not_available THEN PERFORM pg_sleep(0.8);
            END;
        END LOOP;
        RAISE lock_not_available USING MESSAGE = 'an open transaction keeps actors_jobs in use';
    END $$"""
# Roles that were granted the old tables must not be locked out by an upgrade.
_GRANT_AS_FOR_JOBS = """
    DO $$ DECLARE granted record; BEGIN
        FOR granted IN
            SELECT CASE WHEN grantee = 0 THEN 'PUBLIC'
                    ELSE CAST(CAST(grantee AS regrole) AS text) END AS role,
                bool_or(privilege_type IN ('INSERT', 'UPDATE', 'DELETE')) AS writes
            FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
            WHERE oid = to_regclass('actors_jobs') GROUP BY grantee
        LOOP
            EXECUTE concat('GRANT SELECT',
                CASE WHEN granted.writes THEN ', INSERT, UPDATE, DELETE' END,
                ' ON ', '%s TO ', granted.role);
        END LOOP;
    END $$"""


def check_version(version: int) -> None:
    if version > VERSION:
        raise StoreLost(
            f"its schema is version {version}, newer than the version {VERSION} "
            "that this release knows; upgrade trio-actors"
        )


def is_migrated(tx: Transaction) -> Operation[bool]:
    """Whether the tables are past version 1."""
    return len((yield "{tables}", {"schema": tx.dialect.schema})) > 1


@reads_clock_itself
def read_version(tx: Transaction) -> Operation[int]:
    """0 if there are no tables."""
    tables = {name for (name,) in (yield "{tables}", {"schema": tx.dialect.schema})}
    if "actors_meta" not in tables:
        return 0
    queries = ["SELECT version FROM actors_meta"]
    if "actors_migrations" in tables:
        queries.append("SELECT max(version) FROM actors_migrations")
    versions: list[int] = [rows[0][0] for rows in (yield [(query, {}) for query in queries])]
    check_version(versions[0])
    return max(versions)


@repeatable
def migrate(tx: Transaction) -> Operation[None]:
    """All in one transaction, so it is safe to kill, and to run from many processes."""
    tx.lock(["migration"])
    version = yield from read_version(tx)
    # IF NOT EXISTS would need the right to create schemas, even when this one is there.
    schema = {"schema": tx.dialect.schema}
    if tx.dialect.schema and not (
        yield "SELECT 1 FROM pg_namespace WHERE nspname = :schema", schema
    ):
        yield "CREATE SCHEMA", {}
    left_for_later: list[str] = []
    if 0 < version < VERSION and tx.dialect.concurrent:
        yield USE_TABLES_SCHEMA, schema  # New tables go beside the old, whatever the search path.
        left_for_later = yield from job_indexes.left_for_later(tx)
        yield _LOCK_JOBS, {}
    for number in range(version + 1, VERSION + 1):
        migration = MIGRATIONS[number]
        for template in migration.STATEMENTS:
            statement = template.format_map(version_1.FRAGMENTS[tx.dialect.name])
            if statement not in left_for_later:
                yield statement, {}
        if number <= _OLDEST_COMPATIBLE:
            yield "UPDATE actors_meta SET version = :version", {"version": number}
            continue
        yield "INSERT INTO actors_migrations VALUES (:version)", {"version": number}
        if version and tx.dialect.concurrent:
            yield _GRANT_AS_FOR_JOBS % ", ".join(migration.TABLES), {}
