"""The pages of errors, limits, schedules, workers and the log."""

from actors.ops import log
from actors.web.pages.paging import PAGE, page_of
from actors.web.visit import Page, Visit


async def errors(visit: Visit) -> Page:
    given = visit.given("queue", "task", "skip")
    filters = {name: given[name] for name in ("queue", "task") if name in given}
    groups = await visit.client.error_groups(**filters)
    shown = page_of(groups, visit.number("skip"), 25)
    dead = sum(group.count for group in groups)
    return Page("errors.html", {"groups": shown, "filters": filters, "dead": dead})


async def limits(visit: Visit) -> Page:
    visit.given("skip")
    found = await visit.client.limits()
    return Page("limits.html", {"limits": page_of(found, visit.number("skip"))})


async def schedules(visit: Visit) -> Page:
    visit.given("skip")
    found = await visit.client.schedules()
    return Page("schedules.html", {"schedules": page_of(found, visit.number("skip"))})


async def workers(visit: Visit) -> Page:
    visit.given("skip")
    snapshot = await visit.client.snapshot()
    found = sorted(snapshot.workers, key=lambda worker: (not worker.alive, worker.id))
    running = sorted(snapshot.running, key=lambda job: (job.started_at or snapshot.at, job.id))
    values = {
        "snapshot": snapshot,
        "workers": page_of(found, visit.number("skip")),
        "running": running[:PAGE],
    }
    return Page("workers.html", values)


async def actions(visit: Visit) -> Page:
    visit.given("before")
    entries = await log.read(visit.client, PAGE + 1, visit.number("before"))
    older = entries[PAGE - 1].id if len(entries) > PAGE else None
    return Page("log.html", {"entries": entries[:PAGE], "older": older})
