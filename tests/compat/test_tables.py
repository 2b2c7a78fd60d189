"""The tables of each version, as each database reports them. A later one may only add to them."""

from pathlib import Path

import pytest

from tests.support.connections import is_postgres, sql

SQLITE = [
    """SELECT t.name, 'column', c.cid, c.name, upper(c.type), iif(c."notnull", 'NOT NULL', NULL),
        'DEFAULT ' || c.dflt_value, 'PRIMARY KEY ' || nullif(c.pk, 0)
    FROM sqlite_master t, pragma_table_info(t.name) c
    WHERE t.type = 'table' AND t.name LIKE 'actors%' ORDER BY t.name, c.cid""",
    """SELECT name, 'table', iif(sql LIKE '%WITHOUT ROWID%', 'WITHOUT ROWID', NULL),
        iif(sql LIKE '%AUTOINCREMENT%', 'AUTOINCREMENT', NULL)
    FROM sqlite_master WHERE type = 'table' AND name LIKE 'actors%' ORDER BY name""",
    "SELECT sql FROM sqlite_master WHERE type = 'index' AND sql IS NOT NULL ORDER BY name",
]
POSTGRES = [
    """SELECT table_name, 'column', ordinal_position, column_name, data_type,
        'COLLATE ' || collation_name, CASE is_nullable WHEN 'NO' THEN 'NOT NULL' END,
        'DEFAULT ' || column_default, 'IDENTITY ' || identity_generation
    FROM information_schema.columns WHERE table_schema = 'public' ORDER BY 1, 3""",
    """SELECT relname, 'table', array_to_string(reloptions, ' ') FROM pg_class
    WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace ORDER BY 1""",
    "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' ORDER BY indexname",
]


def describe(url):
    """One line for each column, table and index."""
    rows = [row for query in (POSTGRES if is_postgres(url) else SQLITE) for row in sql(url, query)]
    lines = [" ".join(str(part) for part in row if part is not None) for row in rows]
    return [" ".join(line.split()) for line in lines]


@pytest.mark.parametrize("version", [1, 2])
async def test_a_new_database_has_all_that_each_version_added(client, url, version):
    database = "postgres" if is_postgres(url) else "sqlite"
    pinned = Path(__file__).with_name(f"{database}-{version}.txt")
    found = describe(url)
    assert [line for line in pinned.read_text().splitlines() if line not in found] == []


async def test_the_version_stays_one_that_the_first_release_accepts(client, url):
    assert sql(url, "SELECT version, last_id FROM actors_meta") == [(1, 0)]
    assert sql(url, "SELECT version FROM actors_migrations") == [(2,)]
