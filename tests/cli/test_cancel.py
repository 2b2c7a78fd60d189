"""`actors cancel` and the dashboard say what became of a running job."""

import pytest
import trio
from click.testing import CliRunner

import actors
from actors.cli import main
from actors.dashboard import keys
from actors.ops import cancels
from actors.ops.targets import JobRef, Scope


@pytest.fixture
async def running(client, monkeypatch):
    """Starts job 1, whose handler meets a cancel in the given way, with job 2 pending behind it."""
    began, release = trio.Event(), trio.Event()

    @actors.task(name="work")
    async def work(reaction: str) -> None:
        began.set()
        try:
            await trio.sleep_forever()
        except trio.Cancelled:
            if reaction == "stops":
                raise
        if reaction == "lingers":
            with trio.CancelScope(shield=True):
                await release.wait()

    async def start(nursery, reaction):
        # Only a job that lingers runs the wait out.
        monkeypatch.setattr(cancels, "WAIT_SECONDS", 1 if reaction == "lingers" else 60)
        job = await client.enqueue(work.bind(reaction))
        await client.enqueue(work.bind(reaction).options(delay=3600))
        await nursery.start(actors.serve_worker, client, [work])
        await began.wait()
        return job, release

    return start


async def cancel(url, *selection):
    arguments = ["cancel", "--db", url, *selection]
    done = await trio.to_thread.run_sync(CliRunner().invoke, main, arguments)
    return done.exit_code, done.output


@pytest.mark.parametrize("selection", [["1", "2"], ["--all"]])
@pytest.mark.parametrize("reaction", ["stops", "returns", "lingers"])
async def test_the_command_reports_what_happened(url, running, selection, reaction):
    async with trio.open_nursery() as nursery:
        job, release = await running(nursery, reaction)
        code, output = await cancel(url, *selection)
        state = (await job.info()).state
        release.set()
        nursery.cancel_scope.cancel()
    expected_state, report = {
        "stops": ("cancelled", "Cancelled 2 jobs.\n"),
        "returns": ("completed", "Cancelled 1 job.\nJob 1 completed before"),
        "lingers": ("running", "Cancelled 1 job.\nJob 1 did not stop yet"),
    }[reaction]
    assert state == expected_state
    assert report in output
    assert code == (reaction == "returns" and "1" in selection)


@pytest.mark.parametrize("target", [JobRef(1, "work"), Scope(task="work")])
async def test_the_dashboard_does_not_call_a_completed_job_cancelled(client, running, target):
    async with trio.open_nursery() as nursery:
        await running(nursery, "returns")
        notice = await keys.plan("c", client, target, []).run()
        nursery.cancel_scope.cancel()
    others = "Cancelled 1 job. " if isinstance(target, Scope) else ""
    assert notice == f"{others}Job 1 completed before the cancel took effect."
