"""Finding the version of the tables, and bringing them up to date."""

import re
from collections.abc import Sequence

from actors.model.errors import StoreError, StoreLost, UpgradeBlocked
from actors.store.schema import job_indexes, version_1, version_2, version_3
from actors.store.schema.changes import Change, filled_in
from actors.store.schema.version_3 import views
from actors.store.sql.dialects import TABLES_SCHEMA
from actors.store.sql.operation import Operation, reads_clock_itself
from actors.store.transaction import Transaction

MIGRATIONS: dict[int, Sequence[Change]] = {
    1: version_1.STATEMENTS,
    2: version_2.STATEMENTS,
    3: version_3.STATEMENTS,
}
VERSION = max(MIGRATIONS)

OTHER_VERSION = f"SELECT version FROM actors_meta WHERE version <> {VERSION}"

_OLDER_WORKERS = f"""
    SELECT id FROM actors_workers
    WHERE heartbeat_at + lease > :now AND (SELECT version FROM actors_meta) < {VERSION}
    ORDER BY id"""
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
                LOCK TABLE actors_jobs, actors_workers IN ACCESS EXCLUSIVE MODE;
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


class NoTables(StoreError):
    @classmethod
    def at(cls, location: str) -> "NoTables":
        advice = "run `actors migrate` or open a client on it once"
        return cls(f"{location}: it has no actors tables; {advice}")


class TablesOutdated(StoreError):
    """Met only on a caller's own connection, since a client upgrades the tables as it opens."""


def check_version(version: int) -> None:
    if version > VERSION:
        raise StoreLost(
            f"its schema is version {version}, newer than the version {VERSION} "
            "that this release knows; upgrade trio-actors"
        )
    if version < VERSION:
        raise TablesOutdated(
            "its tables are those of an older release; stop that release's workers, "
            "and run `actors migrate`"
        )


@reads_clock_itself
def read_version(tx: Transaction) -> Operation[int]:
    """0 if there are no tables."""
    tables = {name for (name,) in (yield "{tables}", {"schema": tx.dialect.schema})}
    if "actors_meta" not in tables:
        return 0
    version: int = (yield "SELECT version FROM actors_meta", {})[0][0]
    if version > VERSION:
        check_version(version)
    # Version 2 left the number at 1, and added this table.
    return 2 if version == 1 and "actors_migrations" in tables else version


def check_no_older_workers(tx: Transaction) -> Operation[None]:
    """They would misread what an upgrade changes."""
    if live := [str(worker) for (worker,) in (yield _OLDER_WORKERS, {"now": tx.now})]:
        raise UpgradeBlocked(
            "the tables need an upgrade, which cannot begin while workers of an older release "
            f"are alive (ids: {', '.join(live)}); stop them, and try again. "
            "One that was killed counts until its lease ends"
        )


def migrate(tx: Transaction) -> Operation[None]:
    version = yield from read_version(tx)
    if version == VERSION:
        return
    if not tx.dialect.concurrent:
        yield from _apply_later_versions(tx, version)
        return

    schema = {"schema": tx.dialect.schema}
    # IF NOT EXISTS would need the right to create schemas, even when this one is there.
    if tx.dialect.schema and not (
        yield "SELECT 1 FROM pg_namespace WHERE nspname = :schema", schema
    ):
        yield "CREATE SCHEMA", {}
    [(search_path,)] = yield "SELECT current_setting('search_path')", {}
    yield USE_TABLES_SCHEMA, schema  # New tables go beside the old, whatever the search path.
    left_for_later: list[str] = []
    if version:
        left_for_later = yield from job_indexes.left_for_later(tx)
        yield _LOCK_JOBS, {}
    yield from _apply_later_versions(tx, version, left_for_later)
    if version:
        yield _GRANT_AS_FOR_JOBS % ", ".join([*_tables_added_since(version), *views.NAMES]), {}
    # The transaction may be a caller's, and go on.
    yield "SELECT set_config('search_path', :path, true)", {"path": search_path}


def _apply_later_versions(
    tx: Transaction, version: int, left_for_later: Sequence[str] = ()
) -> Operation[None]:
    if version:
        yield from check_no_older_workers(tx)
    for number in range(version + 1, VERSION + 1):
        for change in MIGRATIONS[number]:
            if not isinstance(change, str):
                yield from change(tx)
            elif (statement := filled_in(change, tx.dialect.name)) not in left_for_later:
                yield statement, {}
    yield "UPDATE actors_meta SET version = :version", {"version": VERSION}


def _tables_added_since(version: int) -> list[str]:
    added: list[str] = []
    for change in (each for n in range(version + 1, VERSION + 1) for each in MIGRATIONS[n]):
        if isinstance(change, str) and (found := re.match(r"(CREATE|DROP) TABLE (\w+)", change)):
            verb, table = found.groups()
            added = [*added, table] if verb == "CREATE" else [x for x in added if x != table]
    return added
