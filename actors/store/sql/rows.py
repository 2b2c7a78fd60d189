"""Many rows as the parameters of one statement."""

import functools
from collections.abc import Sequence
from typing import Any

_split = functools.cache(str.split)


class Rows:
    """Columns to bind in one statement. One that never varies is sent as a single value."""

    __slots__ = ("constant", "counted", "varying")

    def __init__(self, size: int, constant: dict[str, Any] | None = None, **columns: Any) -> None:
        self.constant = constant or {}
        self.counted: dict[str, int] = {}
        self.varying: dict[str, Sequence[Any]] = {}
        for name, column in columns.items():
            if size == 1 or (column[0] == column[-1] and column.count(column[0]) == size):
                self.constant[name] = column[0]
            elif isinstance(column, range):
                self.counted[name] = column.start
            else:
                self.varying[name] = column
        if size > 1 and not self.varying:  # Something must give the relation its length.
            self.varying["filler"] = [0] * size

    @classmethod
    def of(cls, names: str, rows: Sequence[Sequence[Any]], **more: Any) -> "Rows":
        if len(rows) == 1:
            return cls(1, dict(zip(_split(names), rows[0], strict=True)), **more)
        columns = zip(_split(names), zip(*rows, strict=True), strict=True)
        return cls(len(rows), None, **dict(columns), **more)

    @property
    def names(self) -> str:
        names = [*self.constant, *self.counted, *self.varying]
        return ", ".join(name for name in names if name != "filler")
