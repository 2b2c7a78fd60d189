"""Going through many jobs without holding them all, since each can take megabytes."""

from collections.abc import Callable
from typing import Unpack

import actors
from actors.client.filters import Filters, read_before, read_filter
from actors.store.jobs import find

_MOST_AT_ONCE = 1000


async def visit_jobs(
    client: actors.Client,
    visit: Callable[[actors.JobInfo], object],
    limit: int,
    *,
    before: int | None = None,
    **filters: Unpack[Filters],
) -> int:
    """Call `visit` with each job that `client.find` would return, and say how many there were."""
    match = read_filter(filters)
    below = read_before(before)
    visited = 0
    while visited < limit:
        most = min(limit - visited, _MOST_AT_ONCE)
        jobs, may_be_more = await client._store.read(find.find_page, match, most, below)
        visited += len(jobs)
        jobs.reverse()
        while jobs:  # Each is let go before the next page is read.
            below = jobs[-1].id
            visit(jobs.pop())
        if not may_be_more:
            break
    return visited
