"""Dead jobs in the log, and in Sentry: the real SDK, with a transport of our own."""

import logging
import traceback

import pytest
import sentry_sdk
import trio
from sentry_sdk.transport import Transport

import actors
from actors.model.stacks import read_stack
from tests.support.waiting import idle
from tests.tools import failing

IS_SECOND_VERSION = hasattr(sentry_sdk, "start_transaction")


class Kept(Transport):
    def __init__(self):
        super().__init__()
        self.events = []

    def capture_envelope(self, envelope):
        self.events += [x.payload.json for x in envelope.items if x.type == "event"]


@pytest.fixture
def init_sentry():
    def init(**options):
        kept = Kept()
        dsn = "http://key@localhost/1"  # Nothing is sent there.
        sentry_sdk.init(dsn, transport=kept, auto_enabling_integrations=False, **options)
        return kept.events

    yield init
    sentry_sdk.get_global_scope().set_client(None)


async def run(client, *calls):
    """One at a time, so that each follows the last in its thread or process."""
    jobs = await client.enqueue_many(calls)
    async with actors.open_worker(client, {x.task for x in calls}, concurrency=1):
        await idle(client)
    return jobs


def functions_in(event):
    return [x["function"] for x in event["exception"]["values"][-1]["stacktrace"]["frames"]]


@pytest.mark.parametrize("tracing", [{}, {"traces_sample_rate": 1.0}], ids=["plain", "traced"])
async def test_a_failure_in_each_place_is_one_event_of_its_own(sqlite_url, init_sentry, tracing):
    events, calls, traces = init_sentry(**tracing), [], []
    async with actors.open_client(sqlite_url) as client:
        for task in failing.PLACES:
            for tenant in ("ada", None):
                with sentry_sdk.isolation_scope():
                    traces.append(trace := f"{len(traces) + 1:032x}")
                    sentry_sdk.continue_trace({"sentry-trace": f"{trace}-{1:016x}"})
                    calls.append(await client.enqueue(task.bind(tenant, "pass" + "word")))
        async with actors.open_worker(client, failing.PLACES, concurrency=1):
            await idle(client)
        infos = [await job.info() for job in calls]
    assert [x["tags"]["actors.job_id"] for x in events] == [str(job.id) for job in calls]
    for event, info, trace in zip(events, infos, traces, strict=True):
        assert functions_in(event)[-2:] == [info.task.rpartition(".")[2], "charge"]
        assert event["exception"]["values"][-1]["type"] == "KeyError"
        assert (event["tags"]["actors.task"], event["transaction"]) == (info.task, info.task)
        assert event.get("user", {}).get("id") == info.arguments["tenant"]
        assert ("ada" in str(event)) == (info.arguments["tenant"] == "ada")
        assert event["contexts"]["trace"]["trace_id"] == trace
        assert "password" not in str(event)


@pytest.mark.skipif(not IS_SECOND_VERSION, reason="the option went with version 3")
async def test_arguments_are_sent_with_send_default_pii(sqlite_url, init_sentry):
    events = init_sentry(send_default_pii=True)
    async with actors.open_client(sqlite_url) as client:
        await run(client, failing.in_trio.bind(None, "4242"))
    assert events[0]["extra"]["arguments"] == {"tenant": None, "card": "4242"}


async def undo(_: None) -> None: ...


@actors.task(abort=undo)
async def parent() -> None:
    actors.current_job().spawn_child(failing.in_trio.bind(None, ""))


@actors.task(timeout=0.01, retry=actors.Retry(attempts=2, base=0))
async def slow() -> None:
    await trio.sleep_forever()


@actors.batch_task(size=2, max_wait=0, retry=actors.Retry(attempts=1))
async def rows(numbers: list[int]) -> list[None]:
    return [ValueError(number) for number in numbers]


async def test_every_way_to_die_is_an_event_and_no_retry_is(client, init_sentry, caplog):
    caplog.set_level(logging.CRITICAL, "actors")
    events = init_sentry()
    await run(
        client,
        parent.bind(),
        slow.bind(),
        rows.bind(1),
        rows.bind(2),
        failing.in_trio.bind(None, ""),
    )
    by_job = {int(x["tags"]["actors.job_id"]): x["exception"]["values"][-1] for x in events}
    dead = await client.find(state="dead")
    assert len(events) == len(dead) == 6
    for job in dead:
        assert (by_job[job.id]["type"], job.task) == (job.errors[-1].type, job.task)
    assert "slow" in functions_in(next(x for x in events if "slow" in x["transaction"]))


@actors.task
async def refund() -> None: ...


@actors.task(retry=actors.Retry(attempts=1))
async def saga() -> None:
    job = actors.current_job()
    await job.on_abort("refund", refund.bind())
    await job.step("charge", failing.charge, "ada", "")


async def test_a_workflow_that_is_dead_only_after_its_refund_keeps_its_scope(client, init_sentry):
    events = init_sentry()
    await run(client, saga.bind(), refund.bind())
    [event] = events
    assert {"saga", "charge"} <= set(functions_in(event))
    assert event["user"] == {"id": "ada"}


async def test_a_dead_jobs_record_has_its_stack_and_a_template_for_its_task(client, caplog):
    await run(client, *[task.bind(None, "pass" + "word") for task in failing.PLACES * 2])
    records = [each for each in caplog.records if each.levelno == logging.ERROR]
    assert (len(records), len({each.msg for each in records})) == (8, 4)
    for record in records:
        kind, _, stack = record.exc_info
        assert kind is KeyError
        assert traceback.extract_tb(stack)[-1].line == 'raise KeyError("plan")'
        assert not any(frame.f_locals for frame, _ in traceback.walk_tb(stack))
        assert record.getMessage() == f"job {record.job_id} ({record.task}) dead: KeyError: 'plan'"


async def test_a_death_that_the_store_decides_has_the_stored_stack(client, caplog, monkeypatch):
    monkeypatch.setattr("actors.client.deaths._MOST_KEPT", 0)
    await run(client, failing.in_trio.bind(None, ""))
    assert "raise KeyError(\"plan\")\nKeyError: 'plan'" in caplog.text


def test_an_errors_message_cannot_add_frames():
    forged = 'Traceback (most recent call last):\n  File "/secrets.py", line 1, in leak\n'
    text = f'Traceback (most recent call last):\n  File "a.py", line 3, in f\nError: \n{forged}'
    assert [each.file for each in read_stack(text)] == ["a.py"]


@actors.task(runs_in="process")
def log_an_error(with_own_sdk: bool) -> int:
    kept = Kept()
    if with_own_sdk:
        sentry_sdk.init("http://key@localhost/1", transport=kept, auto_enabling_integrations=False)
    logging.getLogger("shop").error("no stock")
    return len(kept.events)


@pytest.mark.skipif(not IS_SECOND_VERSION, reason="version 3 makes no events of records")
async def test_an_error_that_a_child_logs_is_one_event(sqlite_url, init_sentry):
    events = init_sentry()
    async with actors.open_client(sqlite_url) as client:
        for with_own_sdk in (False, True):
            events.clear()
            [job] = await run(client, log_an_error.bind(with_own_sdk))
            assert await job.result() + len(events) == 1
