"""Remarks on names that may be mistyped."""

from collections.abc import Mapping
from typing import Any

import actors
from actors.spelling import slip_for
from actors.store.limits.names import read_names
from actors.store.search.names import find_unknown


async def unknown_names(client: actors.Client, filters: Mapping[str, Any]) -> list[str]:
    """One for each of the filters' queue, task and key that nothing has."""
    return await client._store.read(find_unknown, *map(filters.get, ("queue", "task", "key")))


async def queue_meant(client: actors.Client, queue: str) -> str | None:
    """The queue that there is, if this one is new and its name is nearly the same."""
    return slip_for(queue, (await client._store.read(read_names)).by_kind["queue"])
