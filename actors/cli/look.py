"""The commands that only read: `stats`, `jobs`, `show` and `dashboard`."""

import json
from typing import Any

import click
from rich.filesize import decimal

import actors
from actors.cli import counting, options
from actors.cli.exits import note, safe
from actors.cli.limits import print_limits
from actors.cli.options import ROW_ID, Database, given, in_trio, with_database
from actors.cli.output import (
    note_unknown_names,
    plain,
    print_json,
    print_table,
    printing_json_list,
)
from actors.cli.workers import print_workers
from actors.ops.holds import old_transaction
from actors.ops.jobs import visit_jobs
from actors.ops.steps import Entry, latest_and_open
from actors.spelling import plural

_CHILDREN_SHOWN = 20
_STEPS_SHOWN = 50
_DETAIL_WIDTH = 60
_ERROR_WIDTH = 120


@click.command()
@with_database
@in_trio
async def dashboard(database: Database) -> None:
    """Watch and steer the whole cluster live.

    Prints one snapshot if the output is not a terminal.
    """
    from actors.dashboard import run_dashboard

    async with database.open() as client:
        await run_dashboard(client)


@click.command()
@with_database
@options.as_json
@in_trio
async def stats(database: Database, as_json: bool) -> None:
    """Print counts by state, holds, limits and workers."""
    async with database.open() as client:
        snapshot, limits = await client.snapshot(), await client.limits()
    if as_json:
        return print_json(plain(snapshot) | {"limits": limits})
    states = list(actors.State)
    lanes = [(each.queue, each.task, *map(each.counts.get, states)) for each in snapshot.lanes]
    total = ("all", "all", *map(snapshot.counts.get, states))
    print_table([("QUEUE", "TASK", *map(str.upper, states)), *lanes, total])
    if oldest := snapshot.oldest_pending:
        seconds = (snapshot.at - oldest).total_seconds()
        click.echo(f"\nThe oldest ready job has waited {seconds:,.0f} s.")
    if dead := snapshot.counts[actors.State.DEAD]:
        click.echo(
            f"\nDead: {plural(dead, 'job')}, about {decimal(snapshot.dead_bytes, precision=0)}."
        )
    if warning := old_transaction(snapshot):
        click.echo(f"\n{safe(warning)}")
    if snapshot.holds:
        click.echo()
        holds = [
            (hold.reason, hold.limit, hold.queue, hold.task, hold.key, hold.until, hold.detail)
            for hold in snapshot.holds
        ]
        print_table([("HELD BY", "LIMIT", "QUEUE", "TASK", "KEY", "UNTIL", "DETAIL"), *holds])
    if limits:
        click.echo()
        print_limits(limits)
    click.echo()
    print_workers(snapshot.workers)


@click.command()
@with_database
@options.job_filters(*actors.State)
@click.option("--limit", type=options.whole(1), default=100, show_default=True, metavar="N")
@options.filter_option(
    "--before", type=ROW_ID, metavar="ID", help="Only older jobs: the next page."
)
@click.option(
    "--count-by",
    type=click.Choice(counting.FIELDS),
    help="Count all that match, and print the --limit largest groups.",
)
@options.as_json
@in_trio
async def jobs(
    database: Database, limit: int, count_by: str | None, as_json: bool, **filters: Any
) -> None:
    """List jobs, newest first, or count them."""
    filters = given(filters)
    if count_by:
        async with database.open() as client:
            return await counting.print_counts(client, count_by, limit, as_json, filters)
    async with database.open() as client:
        if as_json:
            with printing_json_list() as print_item:
                count = await visit_jobs(client, print_item, limit, **filters)
        else:
            count = len(rows := await _read_rows(client, limit, **filters))
        if not count:
            await note_unknown_names(client, filters)
    if as_json:
        return
    if rows:
        _print_jobs(rows)
        if count == limit:
            note(f"For older jobs, add --before {rows[-1][0]}")
    else:
        note("No jobs match." if filters else "There are no jobs.")


@click.command()
@click.argument("job_id", metavar="ID", type=ROW_ID)
@with_database
@options.as_json
@in_trio
async def show(database: Database, job_id: int, as_json: bool) -> None:
    """Print why a job waits, and its arguments, result, steps, errors and children."""
    async with database.open() as client:
        job = await client.job(job_id).info()
        why = await client.job(job_id).why()
        if as_json:
            return print_json(plain(job) | {"why": why, "steps": await _all_steps(client, job_id)})
        entries = await latest_and_open(client, job, _STEPS_SHOWN, _DETAIL_WIDTH)
        children = await _read_rows(client, _CHILDREN_SHOWN, parent=job_id)
    lists = ("errors", "steps", "unread_signals")
    fields = {field: getattr(job, field) for field in plain(job) if field not in lists} | {
        "arguments": _json(job.arguments),
        "result": _json(job.result) if job.state == actors.State.COMPLETED else None,
        "progress": job.progress and _progress(job.progress),
        "depends_on": ", ".join(map(str, job.depends_on)) or None,
        "headers": _json(job.headers) if job.headers else None,
        "tags": _json(job.tags) if job.tags else None,
        "timeout": job.timeout and f"{job.timeout:.12g} s",
    }
    rows = [row for row in fields.items() if row[1] is not None]
    if not job.state.finished:
        rows.insert(rows.index(("state", job.state)) + 1, ("why", why))
    print_table(rows, heading=False)
    if job.steps:
        _print_steps(job, entries)
    if job.unread_signals:
        click.secho("\nUnread signals", bold=True)
        signals = [(each.name, each.count, each.at) for each in job.unread_signals]
        print_table([("NAME", "COUNT", "OLDEST"), *signals])
    for error in job.errors:
        when = error.at.astimezone().isoformat(" ", "seconds")
        # The runtime's own reasons, such as a cancel, have no traceback and are no attempt's error.
        title = f"Attempt {error.attempt} ({error.phase})" if error.traceback else "Ended"
        click.secho(f"\n{title}, {when}", bold=True)
        for line in (error.traceback or str(error)).rstrip("\n").split("\n"):
            click.echo(f"  {actors.printable(line)}")
    if children:
        click.secho("\nChildren", bold=True)
        _print_jobs(children)
        if len(children) == _CHILDREN_SHOWN:
            note(f"For all of them: actors jobs --parent {job_id}")


async def _all_steps(client: actors.Client, job_id: int) -> list[actors.StepDetails]:
    steps: list[actors.StepDetails] = []
    while page := await client.job(job_id).steps(steps[-1].number if steps else 0):
        steps += page
    return steps


def _print_steps(job: actors.JobInfo, shown: list[Entry]) -> None:
    click.secho("\nSteps", bold=True)
    print_table([("NAME", "KIND", "STATUS", "TIME", "OUTCOME"), *map(_step_row, shown)])
    if len(shown) < len(job.steps):
        note(f"For all {len(job.steps):,} steps: actors show {job.id} --json")


def _step_row(entry: Entry) -> tuple[object, ...]:
    step = entry.step
    if step.ended_at:
        return step.name, step.kind, step.state, step.ended_at, entry.outcome[:_ERROR_WIDTH]
    if step.due_at:
        return step.name, step.kind, "open until", step.due_at, ""
    return step.name, step.kind, "open since", step.at, ""


async def _read_rows(client: actors.Client, limit: int, **filters: Any) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = []
    await visit_jobs(client, lambda job: rows.append(_row(job)), limit, **filters)
    return rows


def _row(job: actors.JobInfo) -> tuple[object, ...]:
    return job.id, job.state, job.queue, job.task, job.key, job.attempts, job.created_at, _gist(job)


def _print_jobs(rows: list[tuple[object, ...]]) -> None:
    print_table([("ID", "STATE", "QUEUE", "TASK", "KEY", "ATTEMPTS", "CREATED", "DETAIL"), *rows])


def _gist(job: actors.JobInfo) -> str:
    if job.state == actors.State.RUNNING and job.progress:
        text = _progress(job.progress)
    elif job.errors and job.state != actors.State.COMPLETED:
        text = str(job.errors[-1])
    else:
        text = _json(job.arguments)
    return text if len(text) <= _DETAIL_WIDTH else text[: _DETAIL_WIDTH - 3] + "..."


def _progress(progress: actors.Progress) -> str:
    total = "" if progress.total is None else f"/{progress.total:.12g}"
    return f"{progress.done:.12g}{total} {progress.message}".rstrip()


def _json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False)
