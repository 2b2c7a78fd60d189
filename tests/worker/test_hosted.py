"""Workers inside asyncio and blocking programs, and the test clients of those styles."""

import asyncio
import contextvars
import signal
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest
import uvloop

import actors
import actors.testing.aio
import actors.testing.blocking
from tests.handlers.jobs import double

request_id = contextvars.ContextVar("request_id", default=None)


def on_loop(function):
    return asyncio.run(asyncio.wait_for(function(), 30))


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("timeout", [None, 30])
def test_asyncio_handlers_share_the_applications_loop_and_queues(url, run, timeout):
    async def main():
        inbox, loop = asyncio.Queue(), asyncio.get_running_loop()

        @actors.task(runs_in="asyncio", timeout=timeout)
        async def relay() -> int:
            assert (asyncio.get_running_loop(), request_id.get()) == (loop, "lifespan")
            job = actors.aio.current_job()
            number = await job.step("take", inbox.get)
            return await (await job.client.enqueue(double.bind(number))).result()

        request_id.set("lifespan")
        handlers = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)]
        async with (
            actors.aio.open_client(url) as client,
            actors.aio.open_worker(client, [relay, double], concurrency=4) as worker,
        ):
            assert (worker.concurrency, worker.ready) == (4, True)
            assert handlers == [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)]
            jobs = await client.enqueue_many([relay.bind()] * 10)
            for number in range(10):
                inbox.put_nowait(number)
            assert sorted([await job.result(30) for job in jobs]) == list(range(0, 20, 2))
            await client.drain_worker(worker.id)
            await worker.wait_stopped()

    run(main())


@pytest.mark.parametrize("how", ["end", "error", "cancel", "no grace", "cancel all"])
def test_leaving_the_block_gives_grace_unless_it_is_cancelled(sqlite_url, how):
    async def main():
        began, may_end = asyncio.Event(), asyncio.Event()

        @actors.task(runs_in="asyncio")
        async def wait() -> None:
            began.set()
            await may_end.wait()

        async def serve():
            async with actors.aio.open_worker(client, [wait], grace=30 * (how != "no grace")) as w:
                workers.append(w)
                await began.wait()
                if how == "error":
                    raise KeyError
                if how.startswith("cancel"):
                    await asyncio.Event().wait()

        async with actors.aio.open_client(sqlite_url) as client:
            job, workers, ours = await client.enqueue(wait.bind()), [], asyncio.all_tasks()
            serving = asyncio.create_task(serve())
            await began.wait()
            if how in ("end", "error"):
                while not (workers and workers[0].draining):
                    await asyncio.sleep(0.001)
                may_end.set()
            for task in {"cancel": [serving], "cancel all": asyncio.all_tasks() - ours}.get(
                how, ()
            ):
                task.cancel()
            [ending] = await asyncio.gather(serving, return_exceptions=True)
            assert not (await client.snapshot()).workers
            return type(ending), (await job.info()).state

    ending, state = on_loop(main)
    if how.startswith("cancel"):
        assert ending is asyncio.CancelledError and state in ("pending", "scheduled")
    else:
        assert ending is (KeyError if how == "error" else type(None))
        assert state == ("pending" if how == "no grace" else "completed")


def test_timeouts_and_cancels_reach_handlers_on_the_applications_loop(sqlite_url):
    async def main():
        began = asyncio.Event()

        @actors.task(runs_in="asyncio", retry=actors.Retry(attempts=1))
        async def hang() -> None:
            began.set()
            await asyncio.Event().wait()

        async with (
            actors.aio.open_client(sqlite_url) as client,
            actors.aio.open_worker(client, [hang]),
        ):
            job = await client.enqueue(hang.bind())
            await began.wait()
            await job.cancel()
            with pytest.raises(actors.JobCancelled):
                await job.result()
            with pytest.raises(actors.JobFailed, match="timed out"):
                await (await client.enqueue(hang.bind().options(timeout=0.05))).result()

    on_loop(main)


def test_a_blocking_worker_runs_in_the_background_and_hears_its_own_client_at_once(
    url, monkeypatch
):
    monkeypatch.setattr("actors.store.clock.Clock.poll_interval", lambda self, seconds: 60.0)
    threads = set(threading.enumerate())
    with (
        actors.blocking.open_client(url) as client,
        actors.blocking.open_worker(client, [double]) as worker,
    ):
        assert [client.enqueue(double.bind(n)).result(20) for n in range(3)] == [0, 2, 4]
        assert [each.id for each in client.snapshot().workers] == [worker.id]
    assert not [x for x in set(threading.enumerate()) - threads if not x.daemon]


def test_a_worker_that_fails_says_so_at_once_and_raises_at_the_blocks_end(
    sqlite_url, monkeypatch, caplog
):
    monkeypatch.setattr("actors.worker.dispatcher.Dispatcher._obey", lambda *_: 1 / 0)
    with (
        actors.blocking.open_client(sqlite_url) as client,
        pytest.raises(ExceptionGroup) as raised,
        actors.blocking.open_worker(client, [double]) as worker,
    ):
        client.enqueue(double.bind(1))
        worker.wait_stopped()
        seen = worker.ready, "the worker has failed" in caplog.text
    assert raised.group_contains(ZeroDivisionError) and seen == (False, True)


def test_mistakes_are_raised_where_the_worker_is_opened(sqlite_url):
    with actors.blocking.open_client(sqlite_url) as client:
        with (
            pytest.raises(actors.ConfigError, match="concurency"),
            actors.blocking.open_worker(client, [double], concurency=2),
        ):
            pass

        async def main():
            async with actors.aio.open_worker(client, [double]):
                pass

        with pytest.raises(actors.ConfigError, match="not one of another style"):
            on_loop(main)


@actors.task(runs_in="asyncio")
async def trial() -> str:
    job = actors.aio.current_job()
    await job.sleep("free month", timedelta(days=30))
    try:
        return await job.receive("plan", str, timeout=timedelta(days=7))
    except TimeoutError:
        return "closed"


def test_an_asyncio_tests_time_passes_only_while_it_waits_for_a_job():
    async def main():
        async with (
            actors.testing.aio.open_test_client() as client,
            actors.aio.open_worker(client, [trial]),
        ):
            chosen, lapsed = await client.enqueue_many([trial.bind()] * 2)
            await client.advance(timedelta(days=36))
            await asyncio.sleep(0.1)
            assert await chosen.signal("plan", "yearly")
            assert await chosen.result() == "yearly"
            assert (await lapsed.info()).state == "waiting"
            assert await lapsed.result() == "closed"

    on_loop(main)


def test_a_blocking_test_runs_a_day_of_schedules_and_retries():
    @actors.task(retry=actors.Retry(base=60))
    def report() -> None:
        if actors.blocking.current_job().attempt < 3:
            raise ConnectionError

    schedule, began = actors.Schedule("report", "0 */6 * * *", report.bind()), time.monotonic()
    with (
        actors.testing.blocking.open_test_client(datetime(2030, 1, 1, 1, tzinfo=UTC)) as client,
        actors.blocking.open_worker(client, [report], schedules=[schedule]),
    ):
        client.advance(timedelta(days=1))
        assert [job.attempts for job in client.find(state="completed")] == [3, 3, 3, 3]
        client.enqueue(report.bind())
        client.wait_idle()
    assert time.monotonic() - began < 60
