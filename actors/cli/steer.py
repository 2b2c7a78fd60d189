"""The commands that change what is stored: cancel, replay, purge, pause, migrate and the like."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import click

import actors
from actors import Client, Job, State
from actors.cli import options
from actors.cli.exits import Exit, code_for, note, safe
from actors.cli.options import ROW_ID, Command, Database, given, in_trio, with_database
from actors.cli.output import note_unknown_names, progress, warnings_as_notes
from actors.ops.cancels import watch_cancelled
from actors.spelling import plural


@dataclass(frozen=True)
class _Action:
    done: str
    one: Callable[[Job[Any]], Awaitable[bool]]
    many: Callable[..., Awaitable[int]]
    rule: str


def _selects(*states: State) -> Callable[[Command], Command]:
    return options.stack(
        click.argument("ids", metavar="[ID]...", nargs=-1, type=ROW_ID),
        with_database,
        options.job_filters(*states),
        click.option("--all", "everything", is_flag=True, help="Every such job, with no filter."),
        in_trio,
    )


@click.command()
@_selects(*(state for state in State if not state.finished))
async def cancel(
    database: Database, ids: tuple[int, ...], everything: bool, **filters: Any
) -> None:
    """Cancel unfinished jobs and their descendants.

    A running job is asked to stop. The command waits a few seconds, and says whether it did.
    """
    filters = _check_selection(ids, everything, filters)
    stopping: list[int] = []

    async def cancel_one(job: Job[Any]) -> bool:
        if asked := await job.cancel():
            stopping.append(job.id)
        return asked

    cancel_many = functools.partial(Client.cancel_all, on_stopping=stopping.append)
    rule = "it has ended, or was told to stop before"
    action = _Action("Asked to cancel", cancel_one, cancel_many, rule)
    async with database.open() as client:
        count, code = await _act_on_all(client, action, ids, filters)
        report = await watch_cancelled([client.job(job_id) for job_id in stopping])
    click.echo(f"Cancelled {plural(count - report.not_cancelled, 'job')}.")
    for sentence in report.sentences():
        click.echo(sentence)
    # A job that was named and ended by itself is a refusal, whether before the cancel or after.
    if ids and (report.completed or report.dead):
        code = max(code, Exit.REFUSED)
    click.get_current_context().exit(code)


@click.command()
@click.option("--from-start", is_flag=True, help="Drop a workflow's steps, so that all run again.")
@click.option("--from-step", metavar="NAME", help="Drop this step and all later ones.")
@click.option("--only-failed", is_flag=True, help="Keep a tree's children that completed.")
@_selects(State.DEAD, State.CANCELLED)
async def replay(
    database: Database, from_start: bool, from_step: str | None, only_failed: bool, **selection: Any
) -> None:
    """Run dead or cancelled jobs again. A workflow keeps its stored steps."""
    flags = from_start + (from_step is not None) + only_failed
    if flags > 1:
        raise click.UsageError("Give only one of --from-start, --from-step and --only-failed.")
    if flags and not selection["ids"]:
        raise click.UsageError("--from-start, --from-step and --only-failed need job ids.")
    replay_one = functools.partial(
        Job.replay, from_start=from_start, from_step=from_step, only_failed=only_failed
    )
    rule = "only a dead or cancelled job can be replayed"
    await _act(database, _Action("Replayed", replay_one, Client.replay_all, rule), **selection)


@click.command()
@_selects(*(state for state in State if state.finished))
async def purge(database: Database, **selection: Any) -> None:
    """Delete finished jobs and their descendants for good."""
    rule = "only a finished job that no unfinished job needs can be purged"
    await _act(database, _Action("Purged", Job.purge, Client.purge, rule), **selection)


@click.command("run-now")
@_selects(State.SCHEDULED, State.BLOCKED)
async def run_now(database: Database, **selection: Any) -> None:
    """End the delay or backoff of jobs. This cannot be undone.

    Filters also match jobs that are delayed on purpose; --error keeps to those that have failed.
    Limits, pauses and dependencies still hold, and so does a workflow's sleep.
    """
    rule = "it is in no delay or backoff"
    action = _Action("Ended the delay of", Job.run_now, Client.run_all_now, rule)
    await _act(database, action, **selection)


async def _act(
    database: Database, action: _Action, ids: tuple[int, ...], everything: bool, **filters: Any
) -> None:
    filters = _check_selection(ids, everything, filters)
    async with database.open() as client:
        count, code = await _act_on_all(client, action, ids, filters)
    click.echo(f"{action.done} {plural(count, 'job')}.")
    click.get_current_context().exit(code)


def _check_selection(
    ids: tuple[int, ...], everything: bool, filters: dict[str, Any]
) -> dict[str, Any]:
    """The filters that were given."""
    filters = given(filters)
    if sum(map(bool, (ids, filters, everything))) != 1:
        raise click.UsageError("Give job ids, or filters, or --all: exactly one of the three.")
    return filters


async def _act_on_all(
    client: Client, action: _Action, ids: tuple[int, ...], filters: dict[str, Any]
) -> tuple[int, Exit]:
    """How many jobs took the action, and the exit code."""
    count, codes = 0, [Exit.OK]
    with progress(action.done) as update:
        if ids:
            for job_id in dict.fromkeys(ids):
                codes.append(await _act_on_one(client.job(job_id), action))
                count += codes[-1] == Exit.OK
                update(count)
        else:
            count = await action.many(client, on_progress=update, **filters)
    if not count:
        await note_unknown_names(client, filters)
    return count, max(codes)


async def _act_on_one(job: Job[Any], action: _Action) -> Exit:
    """A job that refuses does not keep the others from their turn."""
    try:
        if await action.one(job):
            return Exit.OK
        problem, code = f"job {job.id} is {(await job.info()).state}; {action.rule}", Exit.REFUSED
    except (actors.JobNotFound, actors.DuplicateJob) as error:
        problem, code = str(error), code_for(error)
    except actors.ConfigError as error:
        problem, code = str(error), Exit.REFUSED
    note(f"Error: {problem}")
    return code


def _lane(filters: dict[str, Any]) -> tuple[dict[str, str], str]:
    if not (lane := given(filters)):
        raise click.UsageError("Give at least one of --queue, --task and --key.")
    return lane, ", ".join(f"{part} {name!r}" for part, name in lane.items())


@click.command()
@with_database
@options.lane_filters
@in_trio
async def pause(database: Database, **filters: Any) -> None:
    """Stop all workers from starting matching jobs.

    Running jobs carry on. The pause is stored, and lasts until `resume` with the same filters.
    """
    lane, label = _lane(filters)
    async with database.open() as client:
        with warnings_as_notes():
            await client.pause(**lane)
    click.echo(safe(f"Paused {label}."))


@click.command()
@with_database
@options.lane_filters
@in_trio
async def resume(database: Database, **filters: Any) -> None:
    """Lift the pause that has the same filters."""
    lane, label = _lane(filters)
    async with database.open() as client:
        if not (done := await client.resume(**lane)):
            await note_unknown_names(client, lane)
        left = await _pauses(client)
    click.echo(safe(f"Resumed {label}." if done else f"There was no pause on {label}."))
    for other in left:
        note(f"Still paused: {other}")


async def _pauses(client: Client) -> list[str]:
    return [
        _lane({"queue": hold.queue, "task": hold.task, "key": hold.key})[1]
        for hold in (await client.snapshot()).holds
        if hold.reason == actors.HoldReason.PAUSE
    ]


@click.command()
@with_database
@in_trio
async def migrate(database: Database) -> None:
    """Create the tables, or bring them up to date."""
    async with database.open(create=True) as client:
        click.echo(safe(f"{client.location} is up to date."))
