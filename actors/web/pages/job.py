"""One job's page."""

import json
from datetime import UTC, datetime
from typing import Any, NamedTuple

from werkzeug.exceptions import NotFound

import actors
from actors.ops import jobs, output
from actors.ops.steps import latest_and_open
from actors.web.visit import Page, Text, Visit

_MOST_CHILDREN, _MOST_ANCESTORS, _MOST_LINES, _MOST_STEPS = 20, 10, 60, 40
_MOST_STREAMED = 10_000


class Entry(NamedTuple):
    """A row of the timeline. Its bar is in percent of the job's life."""

    step: actors.StepInfo
    left: float
    width: float


async def page(visit: Visit, job_id: int) -> Page:
    visit.given()
    job = visit.client.job(job_id)
    info = await job.info()
    values: dict[str, Any] = {
        "job": info,
        "why": "" if info.state.finished else await job.why(),
        "ancestors": await _ancestors(visit, info.parent_id),
        "children": await jobs.list_jobs(visit.client, _MOST_CHILDREN, parent=job_id),
        "timeline": _timeline(info, latest_and_open(info.steps, _MOST_STEPS)),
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


def _timeline(job: actors.JobInfo, steps: list[actors.StepInfo]) -> list[Entry]:
    if not steps:
        return []
    start = min(step.at for step in steps)
    end = job.finished_at or datetime.now(UTC)
    whole = max((end - start).total_seconds(), 1e-3)
    entries = []
    for step in steps:
        left = min(99.0, 100 * (step.at - start).total_seconds() / whole)
        width = 100 * ((step.ended_at or end) - step.at).total_seconds() / whole
        entries.append(Entry(step, round(left, 1), round(max(width, 1), 1)))
    return entries


async def whole_part(visit: Visit, job_id: int, part: str) -> Text:
    """As plain text, what the page cuts short."""
    visit.given()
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
    raise NotFound
