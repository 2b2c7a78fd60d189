"""What a version of the tables is made of."""

from collections.abc import Callable

from actors.store.schema.version_1 import FRAGMENTS
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

Change = str | Callable[[Transaction], Operation[None]]
"""A statement, whose braces are filled in from `FRAGMENTS`, or an operation that converts rows."""


def filled_in(statement: str, database: str) -> str:
    return statement.format_map(FRAGMENTS[database])


def only_on(database: str, *statements: str) -> Change:
    """For what "sqlite" and "postgres" cannot spell alike."""

    def change(tx: Transaction) -> Operation[None]:
        for statement in statements if tx.dialect.name == database else ():
            yield filled_in(statement, database), {}

    return change
