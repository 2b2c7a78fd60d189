"""`run_job` on the real clock: it skips every wait of the store's, and shows what went wrong."""

import traceback
from datetime import UTC, datetime, timedelta

import pytest
import trio

import actors
from actors.testing import run_job as run_without_limit
from tests.support.stage import ONCE

HOUR = 3600


async def run_job(call, *tasks):
    with trio.fail_after(10):
        return await run_without_limit(call, tasks)


def frames(error):
    return [frame.name for frame in traceback.extract_tb(error.__traceback__)]


def buggy_helper():
    return {}["missing"]


@pytest.mark.parametrize("in_thread", [False, True], ids=["async", "def"])
async def test_a_bug_comes_out_with_its_own_traceback(in_thread):
    def plain() -> None:
        attempts.append(actors.current_job().attempt)
        buggy_helper()

    async def in_trio() -> None:
        plain()

    attempts = []
    with pytest.raises(actors.JobFailed) as caught:
        await run_job(actors.task(plain if in_thread else in_trio, name="buggy").bind())
    assert attempts == list(range(1, 21))
    assert isinstance(caught.value.__cause__, KeyError)
    assert frames(caught.value.__cause__)[-2:] == ["plain", "buggy_helper"]


async def test_the_cause_of_a_tree_s_failure_is_its_child_s_error(stage):
    stage.spawn("parent", stage.task("child").bind("child"))
    stage.fail("child", error=KeyError("lost"))
    stage.fail("parent:abort", error=OSError())
    with pytest.raises(actors.JobFailed) as caught:
        await run_job(stage.task("parent", steps=["abort"]).bind("parent"), *stage.tasks)
    assert isinstance(caught.value.__cause__, KeyError)


async def test_a_timeout_shows_where_the_handler_was():
    @actors.task(timeout=0.01, retry=ONCE)
    async def hang() -> None:
        await trio.sleep_forever()

    with pytest.raises(actors.JobFailed, match="timed out") as caught:
        await run_job(hang.bind())
    assert "in hang" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("error", "policy"),
    [
        (OSError(), {"retry": actors.Retry(base=HOUR)}),
        (actors.Snooze(HOUR), {}),
        (actors.RetryAfter(HOUR), {}),
        (actors.RetryAfter(datetime.now(UTC) + timedelta(hours=1)), {}),
        (actors.RetryAfter(HOUR, pause="task"), {}),
        (actors.RetryAfter(HOUR, pause="key"), {}),
        (OSError(), {"rate_limit": "1/h"}),
        (OSError(), {"rate_limit_per_key": "1/h"}),
        (OSError(), {"breaker": actors.Breaker(1, HOUR, HOUR)}),
    ],
)
async def test_it_skips_the_wait_for_another_attempt(stage, error, policy):
    stage.fail("x", error=error, times=3)
    assert await run_job(stage.task(**policy).bind("x").options(key="k")) == "x"
    assert len(stage.started) == 4


async def test_it_skips_delays_in_their_order(stage):
    work = stage.task()
    stage.spawn("parent", *[work.bind(str(n)).options(delay=n * HOUR) for n in (3, 1, 2)])
    await run_job(work.bind("parent").options(delay=HOUR))
    assert stage.started == ["parent", "1", "2", "3"]


async def test_it_skips_no_time_while_a_job_could_start(stage):
    work = stage.task(max_concurrent=1)
    stage.spawn("parent", *[work.bind(str(n)).options(expires_in=60) for n in range(5)])
    await run_job(work.bind("parent").options(expires_in=60))
    assert len(stage.started) == 6


@actors.task
async def other() -> str:
    return "other"


@actors.task
async def enqueue_other(then: str) -> str:
    job = await actors.current_job().client.enqueue(other.bind().options(delay=HOUR))
    if then == "depend":
        actors.current_job().spawn_child(enqueue_other.bind("go").options(depends_on=[job]))
    return await job.result() if then == "await" else "left"


async def test_it_skips_the_delay_of_an_awaited_job():
    assert await run_job(enqueue_other.bind("await"), other) == "other"


async def test_a_job_that_is_only_enqueued_needs_no_task():
    assert await run_job(enqueue_other.bind("go")) == "left"


@pytest.mark.parametrize("then", ["await", "depend"])
async def test_it_names_the_task_of_a_job_that_would_be_waited_for_in_vain(then):
    with pytest.raises(actors.ConfigError, match=r"not in tasks: .*\.other"):
        await run_job(enqueue_other.bind(then))


@actors.task(ordered="strict", retry=ONCE)
async def deliver(event: str) -> str:
    if event == "bad":
        raise ConnectionError("down")
    return event


@actors.task(retry=ONCE)
async def deliver_all(how: str) -> str | None:
    job = actors.current_job()
    calls = [deliver.bind(event).options(key="acme") for event in ("bad", "good")]
    if how == "spawn":
        return job.spawn_children(calls)
    bad, good = await job.client.enqueue_many(calls)
    if how == "purge":
        await trio.sleep(0.05)
        with pytest.raises(actors.JobFailed):
            await bad.result()
        await bad.purge()
    return await good.result()


@pytest.mark.parametrize("how", ["spawn", "await"])
async def test_it_names_the_dead_job_that_would_hold_a_key_for_ever(how):
    with pytest.raises(actors.ConfigError, match=r"job 2 .* ConnectionError: down.* key 'acme'"):
        await run_job(deliver_all.bind(how).options(fail_fast=False), deliver)


async def test_a_dead_key_that_the_job_gets_past_is_no_mistake():
    assert await run_job(deliver_all.bind("purge"), deliver) == "good"
    with pytest.raises(actors.JobFailed):
        await run_job(deliver_all.bind("spawn"), deliver)


async def test_it_skips_the_waits_for_a_costly_job_and_for_a_batch():
    tokens, batches = actors.Limit("tokens", rate="100/h"), []

    @actors.batch_task(size=2, max_wait=HOUR, limits=[tokens])
    async def index(rows: list[int]) -> None:
        batches.append(rows)

    @actors.task
    async def index_all() -> None:
        calls = [index.bind(n).options(cost={tokens: 50}) for n in range(5)]
        actors.current_job().spawn_children(calls)

    await run_job(index_all.bind(), index)
    assert batches == [[0, 1], [2, 3], [4]]


async def test_a_handler_may_pause_and_resume():
    @actors.task
    async def steer() -> bool:
        client = actors.current_job().client
        await client.pause(queue="mail")
        return await client.resume(queue="mail")

    assert await run_job(steer.bind())
