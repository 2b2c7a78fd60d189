"""The lines that a job logs are stored with it."""

import logging
import os
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
import trio

import actors
from actors.model.logs import NewLine, NewLines
from actors.model.work import Report
from actors.store.jobs import reports
from tests.support.connections import sql
from tests.support.stage import AT_ONCE, ONCE, START
from tests.support.waiting import result, until
from tests.worker.claims import claim

elsewhere = logging.getLogger("shop.library")


def log_some(job):
    job.logger.debug("hidden")
    job.logger.info("attempt %d", job.attempt)
    elsewhere.warning("from a library")
    try:
        raise KeyError("sku")
    except KeyError:
        job.logger.getChild("part").exception("no\0such \ud800 é")
        if job.attempt == 1:
            raise


@actors.task(retry=AT_ONCE)
async def in_trio() -> None:
    log_some(actors.current_job())


@actors.task(retry=AT_ONCE, runs_in="asyncio")
async def in_asyncio() -> None:
    log_some(actors.aio.current_job())


@actors.task(retry=AT_ONCE)
def in_thread() -> None:
    log_some(actors.blocking.current_job())


@actors.task(retry=AT_ONCE, runs_in="process")
def in_process() -> None:
    log_some(actors.blocking.current_job())


async def texts(job, after=0):
    return [line.text for line in await job.logs(after)]


async def test_lines_are_stored_across_attempts_wherever_the_handler_runs(client, caplog):
    caplog.handler.addFilter(stamp := actors.JobLogFilter())
    tasks = [in_trio, in_asyncio, in_thread, in_process]
    try:
        async with actors.open_worker(client, tasks, processes=1):
            for task in tasks:
                caplog.clear()
                await result(job := await client.enqueue(task.bind()))
                lines = await job.logs()
                assert [(x.number, x.level, x.attempt) for x in lines] == [
                    *[(1, "INFO", 1), (2, "ERROR", 1), (3, "INFO", 2), (4, "ERROR", 2)]
                ]
                assert lines[2].text == "attempt 2"
                assert lines[3].text.startswith("no\\x00such \\ud800 é\nTraceback")
                assert lines[3].text.endswith("KeyError: 'sku'")
                # The application's own level, WARNING, decides what its handlers get.
                assert [(x.name, x.job_id, x.task) for x in caplog.records] == 2 * [
                    (name, job.id, task.name) for name in ("shop.library", "actors.job.part")
                ]
        elsewhere.warning("outside any job")
        assert (caplog.records[-1].job_id, caplog.records[-1].task) == ("-", "-")
    finally:
        caplog.handler.removeFilter(stamp)
        caplog.clear()  # pytest could not report the surrogate.


async def test_the_application_sets_the_level_and_can_hide_text(autojump_clock, virtual, caplog):
    @actors.task
    async def work() -> None:
        logger = actors.current_job().logger
        await trio.sleep(60)
        logger.debug("detail")
        logger.info("the password is hunter2")
        logger.propagate = False
        logger.info("%d", "not a number")

    def hide(record):
        record.msg = record.msg.replace("hunter2", "***")
        return True

    caplog.set_level(logging.DEBUG, "actors.job")
    logging.getLogger("actors.job").addFilter(hide)
    try:
        async with actors.open_worker(virtual, [work]):
            await (job := await virtual.enqueue(work.bind())).result()
    finally:
        logging.getLogger("actors.job").removeFilter(hide)
    first, second, third = await job.logs()
    assert [first.text, second.text] == caplog.messages == ["detail", "the password is ***"]
    assert "cannot format the record of test_job_logs.py" in third.text
    assert first.at == START + timedelta(seconds=60)


async def test_lines_can_be_read_while_it_runs_and_only_the_latest_are_kept(url, client):
    go_on, held = trio.Event(), []

    @actors.task
    async def chatter() -> None:
        logger = actors.current_job().logger
        for number in range(1, 2501):
            logger.info("line %d", number)
        held.append(len(logger.attempt.outbox.report().lines.lines))
        await go_on.wait()
        logger.info("x" * 1_000_000)

    async with actors.open_worker(client, [chatter], grace=0):
        job = await client.enqueue(chatter.bind())
        assert await until(lambda: texts(job)) == [f"line {n}" for n in range(1501, 2501)]
        go_on.set()
        await result(job)
        lines = await job.logs()
    assert held == [1000]
    assert [line.number for line in lines] == list(range(1502, 2502))
    [last] = await texts(job, after=2500)
    assert len(last) < 8100 and "992000 characters cut" in last
    assert await job.purge()
    assert sql(url, "SELECT count(*) FROM actors_logs") == [(0,)]
    with pytest.raises(actors.JobNotFound):
        await job.logs()


async def test_lines_sent_twice_are_stored_once_and_those_of_another_attempt_never(
    url, client, stage
):
    stage.hold("x")
    job = await client.enqueue(stage.task().bind("x"))
    async with stage.worker(client):
        await stage.starts("x")
        [(token,)] = sql(url, "SELECT token FROM actors_jobs")

        def send(job_id, token, count):
            lines = [NewLine(n, 0.0, "INFO", str(n)) for n in range(1, count + 1)]
            sender = claim(job_id)._replace(origin=claim(job_id).origin._replace(token=token))
            return client._store.write(reports.store, [Report(sender, lines=NewLines(lines))])

        for sent in (job.id, token, 2), (job.id, token - 1, 9), (99, token, 1), (job.id, token, 3):
            await send(*sent)
    assert await texts(job) == ["1", "2", "3"]
    assert sql(url, "SELECT count(*) FROM actors_logs") == [(3,)]


@pytest.mark.parametrize("commits", [True, False])
async def test_lines_go_with_complete_on_and_outlive_its_rollback(sqlite_url, commits):
    seen = []

    @actors.task
    def save() -> None:
        job = actors.blocking.current_job()
        job.logger.info("before")
        with closing(sqlite3.connect(sqlite_url)) as connection:
            job.complete_on(connection)
            connection.commit() if commits else connection.rollback()
        seen.extend(line.text for line in job.client.job(job.id).logs())
        job.logger.info("after")

    async with actors.open_client(sqlite_url) as client:
        async with actors.open_worker(client, [save]):
            await result(job := await client.enqueue(save.bind()))
        assert await texts(job) == ["before", "after"]
    assert seen == ["before"] or not commits


@actors.task(retry=ONCE, runs_in="process")
def dies_once(path: str) -> None:
    logger = actors.blocking.current_job().logger
    if not os.path.exists(path):
        os.mkdir(path)
        logger.info("last words")
        os._exit(1)
    logger.info("again")


async def test_the_last_words_of_a_child_process_are_kept(sqlite_url, tmp_path):
    async with (
        actors.open_client(sqlite_url) as client,
        actors.open_worker(client, [dies_once], processes=1),
    ):
        await result(job := await client.enqueue(dies_once.bind(str(tmp_path / "died"))))
        assert await texts(job) == ["last words", "again"]


async def test_a_workflow_keeps_the_lines_of_all_runs_until_it_is_pruned(autojump_clock, virtual):
    @actors.task
    async def flow() -> None:
        job = actors.current_job()
        job.logger.info("top")
        await job.sleep("nap", 60)
        job.logger.info("end")

    retention = actors.Retention(keep=0, min_age=600)
    async with actors.open_worker(virtual, [flow], retention=retention):
        await (job := await virtual.enqueue(flow.bind())).result()
        assert await texts(job) == ["top", "end"]
        await trio.sleep(7200)
    assert virtual._store.driver.connection.execute("SELECT * FROM actors_logs").fetchall() == []


def tick_three_times() -> None:
    job = actors.blocking.current_job()
    job.logger.info("begin")
    for turn in range(3):
        job.step(f"work-{turn}", job.logger.info, "work")
        job.sleep(f"rest-{turn}", 0.05)
        job.logger.info("tick")


ticks_in_process = actors.task(name="ticks", runs_in="process")(tick_three_times)


@pytest.mark.parametrize("task", [actors.task(tick_three_times), ticks_in_process])
async def test_a_resumed_workflow_does_not_store_its_lines_again(client, task):
    job = await client.enqueue(task.bind())
    async with actors.open_worker(client, [task], processes=1):
        await result(job)
    assert await texts(job) == ["begin", *["work", "tick"] * 3]
    assert [line.number for line in await job.logs()] == list(range(1, 8))


async def test_a_resumed_workflow_stores_what_differs_and_a_retry_stores_all(client):
    runs = []

    @actors.task(retry=AT_ONCE)
    async def flow() -> None:
        job = actors.current_job()
        runs.append(job.attempt)
        job.logger.info("begin")
        # Until the line is dealt with, so that it reaches the store apart from the later ones.
        while job.logger.attempt.outbox.report():
            await trio.sleep(0.01)
        job.logger.info("run %d", len(runs))
        await job.sleep("rest", 0.05)
        if job.attempt == 1:
            raise ValueError("once")

    job = await client.enqueue(flow.bind())
    async with actors.open_worker(client, [flow]):
        await result(job)
    assert runs == [1, 1, 2]
    assert await texts(job) == ["begin", "run 1", "run 2", "begin", "run 3"]
    assert [line.number for line in await job.logs()] == [1, 2, 3, 4, 5]
