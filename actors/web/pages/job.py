"""One job's page."""

import json
from datetime import UTC, datetime
from typing import Any, NamedTuple

from werkzeug.exceptions import NotFound

import actors
from actors.ops import jobs, output, steps
from actors.web.pages.paging import Slice
from actors.web.visit import Page, Text, Visit

_MOST_CHILDREN, _MOST_ANCESTORS, _MOST_LINES, _MOST_STEPS = 20, 10, 60, 30
_MOST_STREAMED, _MOST_OF_A_RESULT = 10_000, 300


class Bar(NamedTuple):
    """A row of the timeline. `left` and `width` are in percent."""

    entry: steps.Entry
    seconds: float
    left: float
    width: float
    is_first_of_name: bool
    """A replay from a step begins at the first of its name."""


async def page(visit: Visit, job_id: int) -> Page:
    visit.given("skip")
    job = visit.client.job(job_id)
    info = await job.info()
    values: dict[str, Any] = {
        "job": info,
        "why": "" if info.state.finished else await job.why(),
        "ancestors": await _ancestors(visit, info.parent_id),
        "children": await jobs.list_jobs(visit.client, _MOST_CHILDREN, parent=job_id),
        "timeline": await _timeline(visit, info),
        "error_group": await jobs.error_group_of(visit.client, info),
        "lines": [],
        "stream": None,
    }
    if visit.access.payloads:
        values["lines"] = await output.latest_lines(visit.client, job_id, _MOST_LINES)
        values["stream"] = await output.latest_stream(visit.client, job_id, _MOST_STREAMED)
    return Page("job.html", values)


async def _ancestors(visit: Visit, parent_id: int | None) -> list[jobs.JobSummary]:
    """The highest first."""
    found: list[jobs.JobSummary] = []
    while parent_id and len(found) < _MOST_ANCESTORS:
        parents = await jobs.summarize(visit.client, parent_id)
        found, parent_id = [*parents, *found], parents[0].parent_id if parents else None
    return found


async def _timeline(visit: Visit, job: actors.JobInfo) -> Slice:
    """It opens on the latest entries."""
    if (skip := visit.number("skip")) is None:
        skip = max(0, len(job.steps) - _MOST_STEPS)
    entries = await steps.read_entries(visit.client, job, skip, _MOST_STEPS, _MOST_OF_A_RESULT)
    now = job.finished_at or datetime.now(UTC)
    start = min((entry.step.at for entry in entries), default=now)
    end = max((entry.step.ended_at or now for entry in entries), default=now)
    whole = max((end - start).total_seconds(), 1e-3)
    firsts = {step.name: place for place, step in reversed(list(enumerate(job.steps)))}
    bars = []
    for entry in entries:
        step = entry.step
        seconds = ((step.ended_at or now) - step.at).total_seconds()
        left = min(99.0, 100 * (step.at - start).total_seconds() / whole)
        width = max(1.0, 100 * seconds / whole)
        is_first = firsts.get(step.name) == entry.place
        bars.append(Bar(entry, seconds, round(left, 1), round(width, 1), is_first))
    return Slice(bars, len(job.steps), skip, _MOST_STEPS)


async def whole_part(visit: Visit, job_id: int, part: str) -> Text:
    """As plain text, what the page cuts short."""
    visit.given("place")
    visit.need_payloads("read this")
    job = visit.client.job(job_id)
    match part:
        case "arguments" | "result" | "headers":
            return Text(json.dumps(getattr(await job.info(), part), ensure_ascii=False))
        case "errors":
            errors = (await job.info()).errors
            return Text("\n".join(f"{x.at:%F %T} UTC\n{x.traceback or x}\n" for x in errors))
        case "log":
            return Text("".join(f"{output.log_line(line)}\n" for line in await job.logs()))
        case "step":
            return Text(
                await steps.whole_outcome(visit.client, job_id, visit.required_number("place"))
            )
    raise NotFound
