"""What we need of a caller's connection, whichever library it comes from."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from actors.store.sql.dialects import Dialect
from actors.store.sql.operation import Query


class Brackets(NamedTuple):
    """The statements to run before the work, after it, and after its failure."""

    begin: Sequence[str]
    end: Sequence[str]
    undo: Sequence[str]


SAVEPOINT = Brackets(
    ["SAVEPOINT actors"], ["RELEASE actors"], ["ROLLBACK TO actors", "RELEASE actors"]
)


@dataclass(slots=True)
class Adapter:
    dialect: Dialect
    brackets: Brackets
    execute: Callable[[Query], Sequence[Any]]


@dataclass(slots=True)
class AsyncAdapter:
    dialect: Dialect
    brackets: Brackets
    execute: Callable[[Query], Awaitable[Sequence[Any]]]


def is_a(value: object, module: str, *classes: str) -> bool:
    """Whether it is of one of a library's classes, without importing the library."""
    library = sys.modules.get(module)
    return library is not None and any(
        isinstance(value, getattr(library, name, ())) for name in classes
    )
