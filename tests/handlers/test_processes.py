"""`runs_in="process"`: what a handler in a child can do, and what becomes of its job."""

import os
import signal
import threading
from datetime import UTC, datetime

import cattrs
import psutil
import pytest
import trio

import actors
from tests.handlers import jobs
from tests.support.command import is_gone
from tests.support.long import long_on
from tests.support.waiting import idle, reaches, result, until


@pytest.fixture
async def local(sqlite_url):
    """A client, for tests in which the database plays no part."""
    async with actors.open_client(sqlite_url) as client:
        yield client


async def progress_of(job):
    async def reported():
        return (await job.info()).progress

    return await until(reported)


@long_on("postgres")
async def test_a_job_is_claimed_only_for_a_free_child(client, tmp_path):
    gate = tmp_path / "gate"
    held = await client.enqueue_many([x.bind(str(gate)) for x in (jobs.pid, jobs.other_pid) * 3])
    async with actors.open_worker(client, [jobs.pid, jobs.other_pid, jobs.double], processes=2):
        pids = {(await progress_of(job)).done for job in held[:2]}
        assert await result(await client.enqueue(jobs.double.bind(2))) == 4
        assert [(await job.info()).state for job in held[2:]] == ["pending"] * 4
        gate.touch()
        assert {await result(job) for job in held} == pids
    assert len(pids - {os.getpid()}) == 2
    assert not any(map(psutil.pid_exists, pids))


@long_on("postgres")
async def test_a_death_is_a_crash_of_that_job_alone(client, tmp_path):
    gate = tmp_path / "gate"
    async with actors.open_worker(client, [jobs.pid, jobs.die], processes=2):
        bystander = await client.enqueue(jobs.pid.bind(str(gate)))
        before = (await progress_of(bystander)).done
        lucky = await client.enqueue(jobs.die.bind(str(tmp_path / "once")))
        assert await result(lucky) == "survived"  # With its one attempt unspent.
        gate.touch()
        assert await result(bystander) == before
    assert [(await job.info()).crashes for job in (lucky, bystander)] == [1, 0]


async def test_the_fifth_death_is_the_last_and_an_idle_death_is_nobodys(local):
    async with actors.open_worker(local, [jobs.pid, jobs.die], processes=1):
        with pytest.raises(actors.JobFailed, match="its process died 5 times"):
            await result(await local.enqueue(jobs.die.bind()))
        child = psutil.Process(await result(await local.enqueue(jobs.pid.bind())))
        child.kill()
        await until(lambda: is_gone(child) and child.num_threads() == 1)
        job = await local.enqueue(jobs.pid.bind())
        assert await result(job) != child.pid
    assert (await job.info()).crashes == 0


async def test_a_cancel_or_a_timeout_kills_the_child_and_all_that_it_started(local, tmp_path):
    async with actors.open_worker(local, [jobs.hold_the_gil, jobs.pid], processes=1):
        job = await local.enqueue(jobs.hold_the_gil.bind())
        progress = await progress_of(job)
        child, program = psutil.Process(progress.done), psutil.Process(progress.total)
        await job.cancel()
        await reaches(job, "cancelled")
        assert is_gone(child)
        await until(lambda: is_gone(program))

        # The new child needs longer than this for its imports, which do not count.
        job = await local.enqueue(jobs.pid.bind(str(tmp_path / "never")).options(timeout=0.15))
        with pytest.raises(actors.JobFailed, match="TimeoutError"):
            await result(job)
        info = await job.info()
        assert (info.crashes, psutil.pid_exists(info.progress.done)) == (0, False)


async def test_errors_are_judged_as_in_any_other_place(local, tmp_path):
    seen = []

    async def watch(job, call_next):
        try:
            await call_next()
        except jobs.Awkward as error:
            seen.append(error.status)
            raise

    expected = {
        "awkward": ("Awkward", "status 503", 3),
        "local": ("Local", "gone", 3),
        "group": ("ExceptionGroup", "both (2 sub-exceptions)", 3),
        "uncovered": ("ValueError", "bad", 1),
        "exit": ("SystemExit", "3", 1),
        "give up": ("GiveUp", "no", 1),
    }
    tasks = [jobs.fail, jobs.unsendable, jobs.use_state]
    options = {"processes": 1, "middleware": [watch], "state": [threading.Event()]}
    async with actors.open_worker(local, tasks, **options):
        for how, (kind, message, attempts) in expected.items():
            errors = (await reaches(await local.enqueue(jobs.fail.bind(how)), "dead")).errors
            assert [(x.type, x.message) for x in errors] == [(kind, message)] * attempts
            assert "raise errors[how]" in errors[0].traceback
        assert await result(await local.enqueue(jobs.fail.bind("snooze", f"{tmp_path}/x"))) == 1
        later = await reaches(await local.enqueue(jobs.fail.bind("later")), "scheduled")
        assert (later.run_at - datetime.now(UTC)).total_seconds() > 3000
        with pytest.raises(actors.JobFailed, match=r"PayloadError.*cannot be sent"):
            await result(await local.enqueue(jobs.unsendable.bind()))
        with pytest.raises(actors.JobFailed, match="gets only copies"):
            await result(await local.enqueue(jobs.use_state.bind()))
    assert seen == [503] * 3


async def test_the_context_works_as_in_a_thread(url, caplog):
    tasks = [jobs.look_around, jobs.double, jobs.enqueue_in_transactions, jobs.echo]
    async with (
        actors.open_client(url, headers=lambda: {"trace": "1"}) as client,
        actors.open_worker(client, tasks, processes=1, state=[jobs.Greeting("hello")]),
    ):
        job = await client.enqueue(jobs.look_around.bind())
        assert await result(job) == {
            "id": job.id,
            "state": "hello",
            "doubled": [2 * n for n in range(8)],
            "watched": "completed",
            "headers": {"trace": "1"},
            "found": 9,
            "workers": 1,
        }
        assert (await job.info()).progress.message == "done"
        assert [x.message for x in caplog.records if x.name == "shop"] == ["seen 1"]

        await client.purge(task=jobs.double)
        await result(await client.enqueue(jobs.enqueue_in_transactions.bind(url)))
        assert [x.arguments for x in await client.find(task=jobs.double)] == [{"number": 2}]

        large = "x" * 3_000_000
        assert await result(await client.enqueue(jobs.echo.bind(large))) == large


async def test_a_converter_applies_and_a_waiting_child_lends_its_place(sqlite_url):
    converter = cattrs.Converter()
    converter.register_unstructure_hook(jobs.Money, lambda money: money.cents)
    converter.register_structure_hook(jobs.Money, lambda cents, _: jobs.Money(cents))
    tasks = [jobs.add_tax, jobs.await_on_own_client, jobs.pid]
    async with (
        actors.open_client(sqlite_url, converter=converter) as client,
        actors.open_worker(client, tasks, processes=1),
    ):
        job = await client.enqueue(jobs.add_tax.bind(jobs.Money(5), again=True))
        assert await result(job) == jobs.Money(6)
        assert await result(await client.enqueue(jobs.await_on_own_client.bind(sqlite_url)))
        await until(lambda: count_children() == 1)


def count_children():
    processes = [each.info for each in psutil.process_iter(["ppid", "cmdline"])]
    return sum("processes.child" in str(x) for x in processes if x["ppid"] == os.getpid())


async def test_finalize_and_abort_run_in_a_child_too(local, tmp_path):
    tasks = [jobs.fan_out, jobs.double, jobs.clean_up_after, jobs.unsendable]
    async with actors.open_worker(local, tasks, processes=1):
        first, second, total = await result(await local.enqueue(jobs.fan_out.bind(4)))
        await local.enqueue(jobs.clean_up_after.bind(str(tmp_path / "aborted")))
        await idle(local)
    assert first == second == int((tmp_path / "aborted").read_text()) != os.getpid()
    assert total == 12


async def test_a_signal_to_the_child_stops_no_job_but_the_end_of_grace_does(local, tmp_path):
    async with actors.open_worker(local, [jobs.pid], processes=1, grace=0):
        job = await local.enqueue(jobs.pid.bind(str(tmp_path / "gate")))
        child = (await progress_of(job)).done
        os.kill(child, signal.SIGTERM)
        (tmp_path / "gate").touch()
        assert await result(job) == child
        job = await local.enqueue(jobs.pid.bind(str(tmp_path / "never")))
        await progress_of(job)
    info = await job.info()
    assert (info.state, info.crashes, info.errors) == ("pending", 0, info.errors[:0])
    assert not psutil.pid_exists(child)


async def test_a_task_that_a_child_cannot_import_is_refused_at_the_start(local):
    def nested(): ...

    for function in (nested, lambda: None):
        task = actors.task(function, name="t", runs_in="process")
        with pytest.raises(actors.ConfigError, match=r"'t'.*top level of a module"):
            await actors.serve_worker(local, [task])
    assert not (await local.snapshot()).workers


async def test_a_cancel_during_the_start_leaves_no_child(local):
    before = set(psutil.Process().children())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(actors.serve_worker, local, [jobs.pid])
        [child] = await until(lambda: set(psutil.Process().children()) - before)
        nursery.cancel_scope.cancel()
    assert not child.is_running()


def test_a_place_that_does_not_fit_the_function_is_refused():
    async def fetch(): ...

    def crunch(): ...

    for function, runs_in, advice in [
        (fetch, "process", r"plain `def fetch"),
        (crunch, "asyncio", r"`async def crunch"),
        (crunch, "subprocess", r'runs_in="process" on a plain def'),
    ]:
        with pytest.raises(actors.ConfigError, match=advice):
            actors.task(function, runs_in=runs_in)
