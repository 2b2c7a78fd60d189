"""actors.testing, as a user's own tests use it."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest
import trio

import actors
from actors.testing import assert_enqueued, open_test_client, run_job
from tests.support.stage import START


@actors.task
def scale(number: int, offset: int = 0) -> int:
    return number * actors.current_job().state(int) + offset


async def add(_: None, children: actors.Children[int]) -> int:
    return sum(await children.results())


@actors.task(finalize=add)
async def total(numbers: list[int]) -> None:
    actors.current_job().spawn_children(map(scale.bind, numbers))


async def test_run_job_runs_a_tree_with_state_on_the_real_clock():
    assert await run_job(total.bind([1, 2, 3]), tasks=[scale], state=[10]) == 60


async def test_run_job_runs_threads_on_virtual_time(autojump_clock):
    assert await run_job(total.bind([1, 2, 3]), tasks=[total, scale], state=[10]) == 60


async def test_run_job_retries_and_then_raises_the_failure(autojump_clock, stage):
    stage.fail("x")
    with pytest.raises(actors.JobFailed, match="x broke"):
        await run_job(stage.task().bind("x"))
    assert len(stage.started) == 20


async def test_run_job_names_a_childs_task_that_it_was_not_given(autojump_clock):
    with trio.fail_after(3600), pytest.raises(actors.ActorsError, match="scale"):
        await run_job(total.bind([1]))


async def test_a_day_of_retries_and_schedules_takes_few_commits(autojump_clock, virtual, stage):
    work = stage.task(retry=actors.Retry(attempts=24))
    stage.fail("flaky", error=actors.RetryAfter(3600), times=23)
    hourly = actors.Schedule("hourly", "0 * * * *", work.bind("tick"))
    async with stage.worker(virtual, schedules=[hourly]):
        job = await virtual.enqueue(work.bind("flaky"))
        await trio.sleep(86_401)
    assert stage.started.count("tick") == (await job.info()).attempts == 24
    # What makes a virtual day quick is that nothing polls through it.
    assert virtual.commits < 2000


async def test_the_clock_starts_at_now_and_follows_trios(autojump_clock, virtual, stage):
    await trio.sleep(90)
    job = await virtual.enqueue(stage.task().bind("x"))
    assert (await job.info()).created_at == START + timedelta(seconds=90)


async def test_a_jump_of_the_clock_robs_no_running_job(mock_clock, stage):
    work = stage.task()
    stage.hold("x")
    async with open_test_client() as client, stage.worker(client), stage.worker(client):
        job = await client.enqueue(work.bind("x"))
        for _ in range(3):
            await trio.testing.wait_all_tasks_blocked()
            mock_clock.jump(3600)
        stage.release()
        await job.result()
    assert stage.started == ["x"]


async def test_clients_share_nothing_and_leave_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with open_test_client() as one, open_test_client() as other:
        job = await one.enqueue(scale.bind(1))
        assert abs((await job.info()).created_at - datetime.now(UTC)) < timedelta(minutes=1)
        assert not await other.find()
    assert not list(tmp_path.iterdir())


async def test_a_naive_start_is_refused():
    with pytest.raises(actors.ConfigError, match="aware"):
        async with open_test_client(datetime(2030, 1, 1)):
            pass


async def test_assert_enqueued_finds_the_call_or_shows_what_is_there(autojump_clock, virtual):
    job, *_ = await virtual.enqueue_many(scale.bind(n, offset=7) for n in range(300))
    assert (await assert_enqueued(virtual, scale.bind(offset=7, number=0))).id == job.id
    with pytest.raises(AssertionError, match="scale"):
        await assert_enqueued(virtual, scale.bind(0, offset=8))
    with pytest.raises(AssertionError):
        await assert_enqueued(virtual, scale.bind(0, offset=7).options(queue="other"))


async def test_the_test_client_adds_headers():
    @actors.task
    async def tenant() -> str:
        return actors.current_job().headers["tenant"]

    async with (
        open_test_client(headers=lambda: {"tenant": "acme"}) as client,
        actors.open_worker(client, [tenant]),
    ):
        assert await (await client.enqueue(tenant.bind())).result() == "acme"


@pytest.mark.parametrize(
    "option",
    [
        {"delay": 0.1},
        {"run_at": START + timedelta(days=1)},
        {"expires_in": 60},
        {"timeout": 5},
        {"fail_fast": False},
    ],
    ids=lambda option: next(iter(option)),
)
async def test_assert_enqueued_wants_the_options_of_the_call(autojump_clock, virtual, option):
    call = scale.bind(1).options(**option)
    await virtual.enqueue(scale.bind(1))
    with pytest.raises(AssertionError, match=f"job 1: {next(iter(option))} is"):
        await assert_enqueued(virtual, call)
    job = await virtual.enqueue(call)
    assert (await assert_enqueued(virtual, call)).id == job.id


async def test_assert_enqueued_finds_a_debounced_job(autojump_clock, virtual):
    call = scale.bind(1).options(delay=60, unique_key="k", on_duplicate="replace")
    for _ in range(2):
        await virtual.enqueue(call)
        await trio.sleep(10)
    await assert_enqueued(virtual, call)
    await assert_enqueued(virtual, scale.bind(1).options(unique_key="k"))


async def test_assert_enqueued_knows_defaults_and_ignores_a_cancelled_job(autojump_clock, virtual):
    job, _ = await virtual.enqueue_many([scale.bind(1), scale.bind(2, 0)])
    await assert_enqueued(virtual, scale.bind(1, 0))
    await assert_enqueued(virtual, scale.bind(2))
    await job.cancel()
    with pytest.raises(AssertionError, match="job 1: cancelled"):
        await assert_enqueued(virtual, scale.bind(1))


async def test_run_job_says_what_it_takes():
    task = actors.task(lambda: None, name="task")
    with pytest.raises(actors.ConfigError, match="not a call"):
        await run_job(task)
    with pytest.raises(actors.ConfigError, match="decorated"):
        await run_job(task.bind(), tasks=[print])


async def test_the_clock_does_not_jump_past_a_working_thread(autojump_clock):
    @actors.task(timeout=60)
    def slow() -> str:
        time.sleep(0.02)
        trio.from_thread.check_cancelled()
        return "done"

    assert await run_job(slow.bind()) == "done"
    assert trio.current_time() < 60


async def test_assert_enqueued_wants_the_headers_of_the_call():
    async with open_test_client(headers=lambda: {"trace": "1"}) as client:
        await client.enqueue(scale.bind(1).options(headers={"tenant": "acme"}))
        for headers in [{}, {"tenant": "acme"}, {"tenant": "acme", "trace": "1"}]:
            await assert_enqueued(client, scale.bind(1).options(headers=headers))
        for headers in [{"tenant": "other"}, {"user": "ada"}]:
            with pytest.raises(AssertionError, match="job 1: headers is"):
                await assert_enqueued(client, scale.bind(1).options(headers=headers))


TOKENS, BYTES = actors.Limit("tokens", rate="1000/m"), actors.Limit("bytes", max_concurrent=99)


@actors.task(limits=[TOKENS, BYTES])
async def ask() -> None: ...


async def test_assert_enqueued_wants_the_costs_of_the_call(autojump_clock, virtual):
    await virtual.enqueue(ask.bind().options(cost={TOKENS: 40}))
    for cost in [{}, {TOKENS: 40}, {"tokens": 40}, {BYTES: 1}]:
        await assert_enqueued(virtual, ask.bind().options(cost=cost))
    for cost in [{TOKENS: 41}, {TOKENS: 0}, {TOKENS: 40, BYTES: 2}]:
        with pytest.raises(AssertionError, match="job 1: cost is"):
            await assert_enqueued(virtual, ask.bind().options(cost=cost))


def test_assert_enqueued_in_the_other_styles(url):
    call, other = (ask.bind().options(cost={TOKENS: n}, delay=60) for n in (40, 41))
    with actors.blocking.open_client(url) as client:
        job = client.enqueue(call)
        assert actors.testing.blocking.assert_enqueued(client, call).id == job.id
        with pytest.raises(AssertionError, match="cost is"):
            actors.testing.blocking.assert_enqueued(client, other)

    async def under_asyncio():
        async with actors.aio.open_client(url) as client:
            assert (await actors.testing.aio.assert_enqueued(client, call)).id == job.id
            with pytest.raises(AssertionError, match="cost is"):
                await actors.testing.aio.assert_enqueued(client, other)

    asyncio.run(under_asyncio())


def test_the_test_client_says_that_it_is_for_trio():
    with pytest.raises(actors.ConfigError, match=r"testing\.aio\.open_test_client"):
        asyncio.run(open_test_client().__aenter__())


async def test_assert_enqueued_wants_the_dependencies_of_the_call(autojump_clock, virtual):
    one, two, other = await virtual.enqueue_many([scale.bind(1), scale.bind(2), total.bind([])])
    await virtual.enqueue(scale.bind(9).options(depends_on=[one, two]))
    for needs in [[], [two, one], [one.id, scale.bind(2)], [scale.bind(2), scale.bind(1)]]:
        await assert_enqueued(virtual, scale.bind(9).options(depends_on=needs))
    for needs in [[one], [one, two, other], [one, scale.bind(1)], [one, total.bind([])]]:
        with pytest.raises(AssertionError, match="job 4: depends_on is"):
            await assert_enqueued(virtual, scale.bind(9).options(depends_on=needs))


async def test_assert_enqueued_says_what_it_takes(autojump_clock, virtual):
    with pytest.raises(actors.ConfigError, match="not a call"):
        await assert_enqueued(virtual, scale)
