"""Triggers that refuse every write while a database is the source or target of a copy.

Only the database itself can stop all who might write: clients that are open, callers' own
connections, and older releases. Triggers also cost nothing until a copy makes them.
"""

import re

from actors.model.validation import printable
from actors.store.copying.tables import copied_tables
from actors.store.schema.migrate import USE_TABLES_SCHEMA
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

_EVENTS = ("INSERT", "UPDATE", "DELETE")

_SQLITE_TRIGGER = """
    CREATE TRIGGER %(table)s_refuse_%(event)s BEFORE %(event)s ON %(table)s
    WHEN NOT EXISTS (SELECT 1 FROM actors_copies WHERE writing = 1)
    BEGIN SELECT RAISE(ABORT, '%(message)s'); END"""
_POSTGRES_FUNCTION = """
    CREATE FUNCTION actors_refuse_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF current_setting('actors.copying', true) = 'on' THEN RETURN NULL; END IF;
        RAISE EXCEPTION USING MESSAGE = convert_from(decode('%s', 'hex'), 'UTF8');
    END $$"""
_POSTGRES_TRIGGER = f"""
    CREATE TRIGGER actors_refuse_write BEFORE {" OR ".join(_EVENTS)} OR TRUNCATE ON %s
    FOR EACH STATEMENT EXECUTE FUNCTION actors_refuse_write()"""


def refuse_writes(tx: Transaction, message: str) -> Operation[None]:
    """This waits for the transactions that have written already, so their rows are not missed."""
    yield from allow_writes(tx)
    tables, message = [table.name for table in copied_tables()], printable(message)
    if tx.dialect.concurrent:
        statements = [_POSTGRES_FUNCTION % message.encode().hex()]
        statements += [_POSTGRES_TRIGGER % table for table in tables]
    else:
        statements = [
            _SQLITE_TRIGGER % {"table": table, "event": event, "message": _as_literal(message)}
            for table in tables
            for event in _EVENTS
        ]
    yield [(statement, {}) for statement in statements]


def allow_writes(tx: Transaction) -> Operation[None]:
    if tx.dialect.concurrent:
        yield USE_TABLES_SCHEMA, {"schema": tx.dialect.schema}  # The function is beside the tables.
        yield "DROP FUNCTION IF EXISTS actors_refuse_write() CASCADE", {}
    else:
        names = [f"{table.name}_refuse_{event}" for table in copied_tables() for event in _EVENTS]
        yield [(f"DROP TRIGGER IF EXISTS {name}", {}) for name in names]


def despite_triggers(tx: Transaction, writes: Operation[None]) -> Operation[None]:
    """The copy's own writes. No other transaction ever sees what lets them through."""
    if tx.dialect.concurrent:
        tx.defer("SELECT set_config('actors.copying', 'on', true)", {})
        yield from writes
    else:
        yield "UPDATE actors_copies SET writing = 1", {}
        yield from writes
        yield "UPDATE actors_copies SET writing = 0", {}


def _as_literal(text: str) -> str:
    """A trigger takes no parameters. Nothing in the text may pass for one, or for a fragment."""
    doubled = re.sub(r"['{}]", r"\g<0>\g<0>", text)
    return re.sub(r"(?<![:\w]):(?=\w)", "%3A", doubled)
