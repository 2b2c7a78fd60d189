"""Showing a long list some rows at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

PAGE = 50


class Slice(NamedTuple):
    rows: Sequence[Any]
    total: int
    skipped: int
    size: int


def page_of(rows: Sequence[Any], skip: int | None, size: int = PAGE) -> Slice:
    skip = skip or 0
    return Slice(rows[skip : skip + size], len(rows), skip, size)
