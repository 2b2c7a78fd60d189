"""What the store passes on to an operation, and from that to the database."""

import pytest

from actors.store.schema.tables import all_tables
from actors.store.sql.column_types import TYPES
from actors.store.sql.dialects import Postgres, Sqlite
from actors.store.sql.rows import Rows


def add(tx, first, *, second=0):
    [(total,)] = yield "SELECT CAST(:a AS integer) + CAST(:b AS integer)", {"a": first, "b": second}
    return total


async def test_keyword_arguments_reach_the_operation(client):
    assert await client._store.read(add, 1, second=2) == 3
    assert await client._link.write(add, 1, second=2) == 3


@pytest.mark.parametrize("dialect", [Sqlite, Postgres])
@pytest.mark.parametrize("values", [["a"], ["a", "b"]])
def test_a_column_of_no_listed_type_is_refused(dialect, values):
    query = "SELECT colour FROM {rows}", {"rows": Rows(len(values), colour=values)}
    with pytest.raises(LookupError, match="'colour'"):
        dialect().translate(query)


def test_the_listed_types_are_those_of_the_tables():
    widest = {"smallint": "bigint", "integer": "bigint"}
    declared = {(x, widest.get(y, y)) for table in all_tables() for x, y in table.types.items()}
    names = {name for name, _ in declared}
    assert {pair for pair in TYPES.items() if pair[0] in names} <= declared
