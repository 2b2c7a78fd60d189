"""Listing, counting and searching for jobs."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Unpack

import actors
from actors.client.filters import Filters, read_before, read_filter
from actors.model.causes import GROUP_ID
from actors.ops import parsing
from actors.store.history.error_groups import find_cause
from actors.store.search import listing
from actors.store.search.ids import find_ids
from actors.store.search.jobs import find_page
from actors.store.search.listing import JobSummary as JobSummary
from actors.store.search.listing import Listing as Listing

FILTERS = tuple(Filters.__annotations__)
_MOST_AT_ONCE = 1000


class Search(NamedTuple):
    """The ways in which some typed text may be meant."""

    filters: list[dict[str, Any]]
    job_id: int | None = None
    is_spelt_out: bool = False
    """Whether it named its filters, so that there is only one way."""


def read_search(text: str) -> Search:
    if text.startswith(tuple(f"{name}=" for name in FILTERS)):
        given = parsing.settings(text, FILTERS)
        read_filter(read_typed(given))
        return Search([given], is_spelt_out=True)
    exact = [{"key": text}, {"tag": text}, {"unique_key": text}]
    if GROUP_ID.fullmatch(text):
        exact.append({"error_group": text})
    if number := re.fullmatch("#?([0-9]{1,18})", text):
        return Search(exact, int(number[1]))
    return Search([*exact, {"error": text}])


def read_typed(texts: Mapping[str, str]) -> dict[str, Any]:
    """Filters for the client, from their text."""
    filters: dict[str, Any] = dict(texts)
    if texts.get("state") not in (None, *actors.State):
        raise ValueError(f"The states are {', '.join(actors.State)}.")
    if "parent" in texts:
        if not re.fullmatch("[0-9]{1,18}", texts["parent"]):
            raise ValueError("The parent is given by its id, which is a whole number.")
        filters["parent"] = int(texts["parent"])
    return filters | {x: parsing.time_or_age(texts[x]) for x in ("since", "until") if x in texts}


async def list_jobs(
    client: actors.Client, limit: int, before: int | None = None, **filters: Any
) -> Listing:
    """One page. It may be short, or empty, and yet lead on to older jobs."""
    match = read_filter(filters)._replace(ceiling=read_before(before))
    return await client._store.read(listing.list_jobs, match, limit)


async def summarize(client: actors.Client, *ids: int) -> list[JobSummary]:
    """Those of these jobs that exist, the newest first."""
    return await client._store.read(listing.summarize, ids)


async def look_up_counts(client: actors.Client, **filters: Any) -> Counter[str] | None:
    """How many jobs of each state match, or None if they would have to be looked through."""
    return await client._store.read(listing.look_up_counts, read_filter(filters))


async def count_jobs(client: actors.Client, before: int | None = None, **filters: Any) -> int:
    """However long it takes."""
    if before is None and (known := await look_up_counts(client, **filters)) is not None:
        return known.total()
    match, below, total = read_filter(filters), read_before(before), 0
    while ids := await client._store.read(find_ids, match, 10 * _MOST_AT_ONCE, below):
        total, below = total + len(ids), ids[-1]
    return total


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
        jobs, may_be_more = await client._store.read(find_page, match, most, below)
        visited += len(jobs)
        jobs.reverse()
        while jobs:  # Each can take megabytes, and is let go before the next page is read.
            below = jobs[-1].id
            visit(jobs.pop())
        if not may_be_more:
            break
    return visited


def is_of_attempt(error: actors.ErrorInfo) -> bool:
    """The runtime's own reasons have no traceback. Only two of them tell how an attempt went."""
    return bool(error.traceback) or error.type in ("WorkerLost", "RetryBudgetSpent")


async def error_group_of(client: actors.Client, job: actors.JobInfo) -> str | None:
    return await client._store.read(find_cause, job.id) if job.state == "dead" else None


def group_error(group: actors.ErrorGroup) -> str:
    return f"{group.type}: {group.message}" if group.message else group.type
