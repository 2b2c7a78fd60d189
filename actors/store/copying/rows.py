"""Reading a table in the order of its key, and writing it, in batches of a bounded size."""

from collections.abc import Iterator, Sequence
from typing import Any

from actors.store.copying import marks, triggers
from actors.store.copying.marks import Mark, Place
from actors.store.schema.tables import Table
from actors.store.sql.operation import Operation, Query, count_fitting, reads_clock_itself
from actors.store.transaction import STATES, Transaction

_MOST_ROWS = 2000
# A larger row is a batch by itself. Each byte is in memory several times on its way.
_MOST_BYTES = 4 * 2**20

_JOBS = f"SELECT coalesce(CAST(sum({' + '.join(STATES)}) AS bigint), 0) FROM actors_counts"


@reads_clock_itself
def count_jobs(tx: Transaction) -> Operation[int]:
    jobs: int = (yield _JOBS, {})[0][0]
    return jobs


@reads_clock_itself
def plan_batches(tx: Transaction, table: Table, after: Sequence[Any]) -> Operation[list[int]]:
    """The number of rows in each of the next few batches. It is empty at the table's end."""
    length = "octet_length" if tx.dialect.concurrent else "length"
    texts = [column for column, kind in table.types.items() if kind == "text"]
    size = " + ".join(["0", *(f"coalesce({length}({column}), 0)" for column in texts)])
    sizes = [each for (each,) in (yield _select(size, table, after, _MOST_ROWS))]
    return list(_split(sizes))


def _split(sizes: list[int]) -> Iterator[int]:
    while sizes:
        yield (count := count_fitting(sizes, _MOST_BYTES))
        sizes = sizes[count:]


@reads_clock_itself
def read_batch(
    tx: Transaction, copy_id: str, table: Table, after: Sequence[Any], count: int
) -> Operation[Sequence[Any]]:
    yield from marks.check_still_marked(tx, copy_id)
    rows: Sequence[Any] = yield _select(", ".join(table.types), table, after, count)
    return rows


def key_of(table: Table, row: Sequence[Any]) -> list[Any]:
    by_column = dict(zip(table.types, row, strict=True))
    return [by_column[column] for column in table.key]


def _select(what: str, table: Table, after: Sequence[Any], count: int) -> Query:
    key, values = ", ".join(table.key), _numbered(after)
    where = f"WHERE ({key}) > ({', '.join(f':{name}' for name in values)})" if after else ""
    statement = f"SELECT {what} FROM {table.name} {where} ORDER BY {key} LIMIT :count"
    return statement, values | {"count": count}


@reads_clock_itself
def write_batch(
    tx: Transaction, mark: Mark, table: Table, rows: Sequence[Any], place: Place
) -> Operation[None]:
    """The rows and the new place are one commit, which is what makes a kill safe."""
    yield from marks.advance(tx, mark, place)
    yield from triggers.despite_triggers(tx, _insert(tx, table, rows))


def _insert(tx: Transaction, table: Table, rows: Sequence[Any]) -> Operation[None]:
    # Not through `Rows`: on SQLite those travel as JSON, which keeps not every float as it is.
    into = f"INSERT INTO {table.name} ({', '.join(table.types)})"
    types = _numbered(list(table.types.values()))
    if tx.dialect.concurrent:
        arrays = ", ".join(f"CAST(:{name} AS {kind}[])" for name, kind in types.items())
        columns = [list(column) for column in zip(*rows, strict=True)]
        yield f"{into} SELECT * FROM unnest({arrays})", _numbered(columns)
    else:
        statement = f"{into} VALUES ({', '.join(f':{name}' for name in types)})"
        for row in rows:
            yield statement, dict(zip(types, row, strict=True))


def _numbered(values: Sequence[Any]) -> dict[str, Any]:
    return {f"v{number}": value for number, value in enumerate(values)}
