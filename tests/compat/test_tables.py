"""The tables, as each database reports them."""

import pytest

import actors
from actors.store.schema.tables import all_tables
from tests.compat.test_formats import load
from tests.support.connections import is_postgres, sql

SQLITE = [
    """SELECT t.name, 'column', c.cid, c.name, upper(c.type), iif(c."notnull", 'NOT NULL', NULL),
        'DEFAULT ' || c.dflt_value, 'PRIMARY KEY ' || nullif(c.pk, 0)
    FROM sqlite_master t, pragma_table_info(t.name) c
    WHERE t.type = 'table' AND t.name LIKE 'actors%' ORDER BY t.name, c.cid""",
    """SELECT name, 'table', iif(sql LIKE '%WITHOUT ROWID%', 'WITHOUT ROWID', NULL),
        iif(sql LIKE '%AUTOINCREMENT%', 'AUTOINCREMENT', NULL)
    FROM sqlite_master WHERE type = 'table' AND name LIKE 'actors%' ORDER BY name""",
    "SELECT sql FROM sqlite_master WHERE type IN ('index', 'view') AND sql <> '' ORDER BY name",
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
    """One line for each column, table, index and view."""
    rows = [row for query in (POSTGRES if is_postgres(url) else SQLITE) for row in sql(url, query)]
    lines = [" ".join(str(part) for part in row if part is not None) for row in rows]
    return [" ".join(line.split()) for line in lines]


@pytest.fixture
def new_url(url, tmp_path, request):
    """An empty database of the same kind as `url`."""
    if is_postgres(url):
        return request.getfixturevalue("cluster").create_database()
    return str(tmp_path / "new.db")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_database_comes_to_have_the_tables_of_a_new_one(url, new_url, version):
    load(url, version)
    for each in (url, new_url):
        with actors.blocking.open_client(each) as client:
            client.snapshot()
        assert sql(each, "SELECT version FROM actors_meta") == [(3,)]
    assert describe(url) == describe(new_url)


def test_every_table_has_a_primary_key():
    assert [table.name for table in all_tables() if not table.key] == []
