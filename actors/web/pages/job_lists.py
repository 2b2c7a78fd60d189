"""The list of jobs, and the search box."""

from contextlib import suppress

from werkzeug.exceptions import BadRequest

import actors
from actors.ops import bulk, jobs
from actors.ops.names import unknown_names
from actors.web.pages.paging import PAGE
from actors.web.visit import Answer, Page, Redirect, Visit, address

_MOST_FOR_EACH_READING = 10


async def listed(visit: Visit) -> Page:
    given = visit.given(*jobs.FILTERS, "before")
    filters, before = visit.filters(given), visit.number("before")
    given.pop("before", None)
    listing = await jobs.list_jobs(visit.client, PAGE, before, **filters)
    counts = await jobs.look_up_counts(visit.client, **filters | {"state": None})
    state = filters.get("state")
    total: int | None
    if counts is not None:
        total = counts[state] if state else counts.total()
    else:
        total = None if listing.older or before else len(listing.jobs)
    # An action is offered if it may have something to do.
    present = [
        each for each in actors.State if state in (None, each) and (not counts or counts[each])
    ]
    values = {
        "listing": listing,
        "filters": given,
        "before": before,
        "counts": counts,
        "total": total,
        "verbs": [verb for verb, states in bulk.STATES.items() if states.intersection(present)],
        "remarks": [] if listing.jobs else await unknown_names(visit.client, filters),
    }
    return Page("jobs.html", values)


async def search(visit: Visit) -> Answer:
    """Text that can be meant in only one way leads straight there."""
    if not (text := visit.given("q").get("q", "").strip()):
        return Redirect("jobs")
    try:
        readings, job_id, is_spelt_out = jobs.read_search(text)
    except ValueError as error:
        raise BadRequest(str(error)) from None
    if is_spelt_out:
        return Redirect(address("jobs", **readings[0]))
    by_id = await jobs.summarize(visit.client, job_id) if job_id else []
    found = []
    for filters in readings:
        if visit.access.payloads or "error" not in filters:
            found += await _look_for(visit, filters)
    matches = [(filters, listing) for filters, listing in found if listing.jobs]
    unfinished = [filters for filters, listing in found if listing.is_cut_short]
    groups = []
    if any("error" in filters for filters in unfinished):  # A group is found however old it is.
        groups = [x for x in await visit.client.error_groups() if text in jobs.group_error(x)]
    if by_id and not matches:
        return Redirect(f"jobs/{job_id}")
    if len(matches) == 1 and not (by_id or groups):
        return Redirect(address("jobs", **matches[0][0]))
    values = {"text": text, "by_id": by_id, "matches": matches, "unfinished": unfinished}
    return Page("search.html", values | {"groups": groups[:_MOST_FOR_EACH_READING]})


async def _look_for(
    visit: Visit, filters: dict[str, str]
) -> list[tuple[dict[str, str], jobs.Listing]]:
    with suppress(actors.ConfigError):  # Text that is too long for a tag may be in an error.
        listing = await jobs.list_jobs(visit.client, _MOST_FOR_EACH_READING, None, **filters)
        if listing.is_cut_short and "error" in filters and "state" not in filters:
            # The dead have an index of their own, in which a search reaches much further back.
            return [(filters, listing), *await _look_for(visit, filters | {"state": "dead"})]
        return [(filters, listing)]
    return []
