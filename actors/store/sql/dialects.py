"""One way of writing SQL, and its translation for each database.

Statements name parameters as `:name`. `IN :name` takes a list. `{rows}` is the relation `r`,
made from the `Rows` in the parameter `rows`. Other braces are a dialect's fragments. `{now}` is
the parameter `now`, or if that is None, the time at which the server began the transaction.

Statistics mislead both planners about a queue, so three forms leave them no choice:
`INDEXED BY index`, `id = {one}value{end}` for a row by its key, and
`SEEK table alias BY index ON column = value` for a join.

For a row of `actors_workers` there are `{heard_at}`, `{has_lease}`, `{is_dead}` and `{is_alive}`.
"""

import json
import operator
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from actors.store.sql.column_types import cast, check_listed
from actors.store.sql.operation import Query
from actors.store.sql.rows import Rows

_Picker = Callable[[dict[str, Any]], Sequence[Any]]
_Compiled = tuple[str, _Picker | None, list[str]]  # The last are the parameters that are lists.

# The schema that holds the tables, which names their locks and their channel. Clients must agree
# on it, though one spells it out and others reach it through search paths that differ.
# Before the first migration, it is the schema in which the tables will be created.
TABLES_SCHEMA = """coalesce(
    :schema,
    (SELECT nspname FROM pg_namespace WHERE oid =
        (SELECT relnamespace FROM pg_class WHERE oid = to_regclass('actors_meta'))),
    current_schema(),
    '')"""

_BEGAN = "date_part('epoch', now())"
_NOW = f"coalesce(CAST(:now AS double precision), {_BEGAN})"
_MOST_STATEMENTS = 2000
_BY_ID = "= {one}r.id{end}"
_SEEK = r"SEEK (\w+) (\w+) BY (\w+) ON (\w+) = ([\w.]+)"
_dump = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode
_load = json.JSONDecoder().raw_decode


def _liveness(now: str, touched_at: str | None = None, is_dead: str = "false") -> dict[str, str]:
    """A heartbeat from the future is as old as one from the past: the clock has stepped back."""
    heard_at, has_lease = "heartbeat_at", f"abs(heartbeat_at - {now}) < lease"
    if touched_at:
        heard_at = f"coalesce({touched_at}, heartbeat_at)"
        has_lease += f" OR abs({heard_at} - {now}) < lease"
    return {
        "heard_at": heard_at,
        "has_lease": f"({has_lease})",
        "is_dead": is_dead,
        "is_alive": f"(({has_lease}) AND NOT {is_dead})",
    }


def _picker(names: list[str]) -> _Picker:
    pick = operator.itemgetter(*names)
    return pick if len(names) > 1 else lambda parameters: (pick(parameters),)


class Dialect:
    fragments: ClassVar[dict[str, str]]
    name: ClassVar[str]
    concurrent: ClassVar[bool]
    """Whether several transactions write at once, so that they must take locks."""

    def __init__(self, schema: str | None = None) -> None:
        self.schema = schema
        self._compiled: dict[Any, _Compiled] = {}

    def translate(self, query: Query) -> tuple[str, Sequence[Any]]:
        """The statement and its values, in order, as the driver takes them."""
        text, parameters = query
        rows: Rows | None = parameters.get("rows")
        shape = (text, *rows.constant, 0, *rows.counted, 0, *rows.varying) if rows else text
        if not (compiled := self._compiled.get(shape)):
            if len(self._compiled) >= _MOST_STATEMENTS:
                self._compiled.clear()
            compiled = self._compiled[shape] = self._compile(text, rows)
        statement, pick, lists = compiled
        if rows:
            parameters = parameters | rows.constant
            if rows.varying:
                parameters |= rows.counted | (
                    rows.varying if "id" in lists else self._bind_rows(rows)
                )
        if lists:
            parameters = parameters | {name: self._bind_list(parameters[name]) for name in lists}
        return statement, pick(parameters) if pick else ()

    def _compile(self, text: str, rows: Rows | None) -> _Compiled:
        fragments = self.fragments
        if rows:
            check_listed(*rows.constant, *rows.counted, *rows.varying)
            columns = [f"{self._constant(name)} AS {name}" for name in rows.constant]
            columns += [
                f"{cast(f':{name}', name)} + {{position}} AS {name}" for name in rows.counted
            ]
            names = list(rows.varying)
            # Where rows differ only in their id, a list of ids is cheaper than a join.
            if names == ["id"] and not rows.counted and _BY_ID in text:
                text, names = text.replace(_BY_ID, "IN :id"), []
            if not (names or rows.counted) and text.lstrip().startswith("UPDATE"):
                text = self._without_join(text)
            varying, source = self._unpack(names) if names else ([], "")
            relation = f"(SELECT {', '.join(columns + varying)} {source}) AS r"
            text = text.replace("{rows}", relation).replace("{names}", rows.names)
        text = re.sub(_SEEK, fragments["seek"], text.format_map(fragments))
        text = re.sub(r"INDEXED BY \w+", fragments["indexed_by"], text)
        text = re.sub(r"\bLIMIT :(\w+)", fragments["limit"], text)
        lists = re.findall(r"\bIN :(\w+)", text)
        text = re.sub(r"\bIN :(\w+)", fragments["in_list"], text)
        names = []
        text = re.sub(r"(?<![:\w]):(\w+)", lambda match: self._placeholder(match[1], names), text)
        return self._finish(text), _picker(names) if names else None, lists

    def _without_join(self, update: str) -> str:
        """For rows whose values are all the same. A join with them would slow SQLite down."""
        update, joins = re.subn(r"FROM \{rows\}\s+WHERE", "WHERE", update)
        return re.sub(r"\br\.(\w+)", lambda x: self._constant(x[1]), update) if joins else update

    def _constant(self, column: str) -> str:
        return cast(f":{column}", column)

    def _placeholder(self, name: str, names: list[str]) -> str:
        if name not in names:
            names.append(name)
        return f"{self.fragments['marker']}{names.index(name) + 1}"

    def quoted_schema(self) -> str:
        assert self.schema
        return '"' + self.schema.replace('"', '""') + '"'

    def full_name(self, table: str) -> str:
        """For a table that is named in a parameter. In a statement this is done for it."""
        return f"{self.quoted_schema()}.{table}" if self.schema else table

    def _finish(self, text: str) -> str:
        """The last changes to a statement."""
        return text

    def _unpack(self, names: list[str]) -> tuple[list[str], str]:
        """The expressions for these varying columns, and the FROM clause that supplies them."""
        raise NotImplementedError

    def _bind_rows(self, rows: Rows) -> dict[str, Any]:
        raise NotImplementedError

    def _bind_list(self, values: Any) -> Any:
        raise NotImplementedError

    def read_list(self, value: Any) -> list[int]:
        """The ids that `{list_begin} ... {list_end}` gathered."""
        raise NotImplementedError


class Sqlite(Dialect):
    name = "sqlite"
    concurrent = False
    fragments: ClassVar = {
        "marker": "?",
        # Newer versions plan for the value of a bare parameter, and so compile again at each call.
        "limit": r"LIMIT :\1 + 0",
        "in_list": r"IN (SELECT value FROM json_each(:\1))",
        "indexed_by": r"\g<0>",
        "seek": r"CROSS JOIN \1 \2 INDEXED BY \3 ON \2.\4 = \5",
        "one": "(",
        "end": ")",
        "position": "each.key",
        "list_begin": "(SELECT json_group_array(id) FROM (",
        "list_end": "))",
        "json_list": "json_array",
        "gather": "json_group_array",
        "lock": "",
        "share": "",
        "skip": "",
        "place": "id",
        "shard": "0",
        "own_stamp": "0",
        "stamp": "(SELECT coalesce(max(stamp), 0) + 1 FROM actors_news)",
        "snapshot": """(SELECT newest || ':' || (newest + 1) || ':'
            FROM (SELECT coalesce(max(stamp), 0) AS newest FROM actors_news))""",
        # Read as bytes, so that one damaged row cannot fail the statement for the others.
        "arguments": "CAST(arguments AS BLOB)",
        "collate": "",
        "now": ":now",
        **_liveness(":now"),
        "in_begin": "IN (",
        "in_end": ")",
        "payload_size": "(length(arguments) + coalesce(length(result), 0))",
        "end_size": "(coalesce(length(result), 0) + coalesce(length(errors), 0))",
        "tables": "SELECT name FROM sqlite_master WHERE name GLOB 'actors_m*'",
    }

    def _unpack(self, names: list[str]) -> tuple[list[str], str]:
        columns = [f"json_extract(each.value, '$[{n}]') AS {name}" for n, name in enumerate(names)]
        if len(names) == 1:
            columns = [f"each.value AS {names[0]}"]
        return columns, "FROM json_each(:rows) AS each"

    def _bind_rows(self, rows: Rows) -> dict[str, Any]:
        columns = list(rows.varying.values())
        return {
            "rows": _dump(columns[0] if len(columns) == 1 else list(zip(*columns, strict=True)))
        }

    def _bind_list(self, values: Any) -> Any:
        return _dump(list(values))

    def read_list(self, value: Any) -> list[int]:
        ids: list[int] = _load(value)[0]
        return ids


class OwnSqlite(Sqlite):
    """For our own connections, where any error rolls the whole transaction back."""

    # These functions read the workers' files: see drivers/sqlite/worker_files.py.
    fragments: ClassVar = Sqlite.fragments | _liveness(
        ":now", "actors_touched_at(instance)", "actors_is_dead(instance)"
    )

    def _finish(self, text: str) -> str:
        # Otherwise SQLite copies each page that a statement changes, to undo that one alone.
        return text.replace("UPDATE actors_jobs", "UPDATE OR FAIL actors_jobs")


class Postgres(Dialect):
    name = "postgres"
    concurrent = True
    fragments: ClassVar = {
        "marker": "$",
        "limit": r"\g<0>",
        "in_list": r"= ANY(:\1)",
        "indexed_by": "",
        "seek": r"JOIN LATERAL (SELECT * FROM \1 WHERE \4 = \5 OFFSET 0) \2 ON true",
        "one": "ANY(ARRAY[",
        "end": "])",
        "position": "each.position - 1",
        "list_begin": "ARRAY(",
        "list_end": ")",
        "json_list": "json_build_array",
        "gather": "array_agg",
        "lock": "FOR UPDATE",
        "share": "FOR KEY SHARE",
        "skip": "FOR UPDATE SKIP LOCKED",
        # An order that the primary key cannot give, so no statistics can lure a claim onto it.
        "place": "(id + 0)",
        # Each connection counts in rows of its own, and so never waits for another. They are new
        # each minute, since under an old snapshot an update passes every earlier version of a row.
        # A transaction that was prepared for two-phase commit keeps its connection's rows, and this
        # lock with them. The connection's next one then has rows of its own.
        "shard": f"""(SELECT CASE
            WHEN pg_try_advisory_xact_lock(hashtext('actors counts') * {2**32} + pg_backend_pid())
            THEN CAST({_BEGAN} / 60 AS bigint) * {2**32} + pg_backend_pid()
            ELSE -txid_current() END)""",
        "stamp": "txid_current()",
        "own_stamp": "txid_current_if_assigned()",
        "snapshot": "CAST(txid_current_snapshot() AS text)",
        "arguments": "arguments",
        # Python and both databases must agree on the order of keys.
        "collate": 'COLLATE "C"',
        "now": _NOW,
        **_liveness(_NOW),
        "clock": "date_part('epoch', clock_timestamp())",
        "in_begin": "= ANY(ARRAY(",
        "in_end": "))",
        "payload_size": "(octet_length(arguments) + coalesce(octet_length(result), 0))",
        "end_size": "(coalesce(octet_length(result), 0) + coalesce(octet_length(errors), 0))",
        "tables": f"""SELECT CAST(tablename AS text) FROM pg_tables
            WHERE tablename IN ('actors_meta', 'actors_migrations')
                AND schemaname = {TABLES_SCHEMA}""",
    }

    def _constant(self, column: str) -> str:
        value = super()._constant(column)
        # These are never NULL, so None can stand for the server's time.
        return f"coalesce({value}, {_BEGAN})" if column in ("created_at", "run_at") else value

    def _finish(self, text: str) -> str:
        if not self.schema:
            return text
        prefix = self.quoted_schema()
        if text == "CREATE SCHEMA":
            return f"{text} {prefix}"
        before_table = r"\b(FROM|JOIN|INTO|UPDATE|TABLE|ON)\s+(?=actors_)"
        return re.sub(before_table, lambda match: f"{match[0]}{prefix}.", text)

    def _unpack(self, names: list[str]) -> tuple[list[str], str]:
        arrays = ", ".join(cast(f":{name}", name, "[]") for name in names)
        source = f"FROM unnest({arrays}) WITH ORDINALITY AS each({', '.join(names)}, position)"
        return [f"each.{name}" for name in names], source

    def _bind_rows(self, rows: Rows) -> dict[str, Any]:
        return {name: list(column) for name, column in rows.varying.items()}

    def _bind_list(self, values: Any) -> Any:
        return list(values)

    def read_list(self, value: Any) -> list[int]:
        ids: list[int] = value
        return ids


def channel_of(tables_schema: str) -> str:
    """The channel on which PostgreSQL carries wakeups for the tables in this schema."""
    return f"actors_{zlib.crc32(tables_schema.encode()):x}"
