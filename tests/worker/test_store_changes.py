"""What a running worker makes of a store that others change."""

import json
import os
import threading
from contextlib import closing

import pytest
import trio

import actors
from tests.support.command import Shell
from tests.support.connections import sql
from tests.support.waiting import idle, result, until


def lose_file(url):
    os.remove(url)


def upgrade_schema(url):
    sql(url, "UPDATE actors_meta SET version = 99")


@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize(
    ("database", "damage", "cause"),
    [
        ("sqlite_url", lose_file, "deleted"),
        ("sqlite_url", upgrade_schema, "version 99.*upgrade"),
        ("postgres_url", upgrade_schema, "version 99.*upgrade"),
    ],
)
def test_a_worker_stops_with_one_clear_error(request, stage, database, damage, cause, is_busy):
    @actors.task
    def block() -> None:
        blocking.append(True)
        leave.wait(60)

    async def main():
        async with actors.open_client(url) as client, stage.worker(client, lease=0.5, grace=60):
            if is_busy:
                calls = [work.bind("x"), block.bind(), block.bind().options(timeout=60)]
                await client.enqueue_many(calls)
                await until(lambda: stage.started and len(blocking) == 2)
            await trio.to_thread.run_sync(damage, url)
            await trio.sleep(20)

    url, work = request.getfixturevalue(database), stage.task()
    blocking, leave = [], threading.Event()
    stage.tasks.append(block)
    stage.hold("x")
    try:
        with pytest.raises(actors.StoreError, match=cause):
            trio.run(main)
    finally:
        leave.set()
    assert not stage.running


@pytest.mark.parametrize(("damage", "cause"), [(lose_file, "deleted"), (upgrade_schema, "99")])
def test_the_command_exits_with_3(tmp_path, sqlite_url, damage, cause):
    with closing(Shell(tmp_path, sqlite_url)) as shell:
        worker = shell.start("worker", "shop", "--lease", "1")
        worker.expect("is ready")
        damage(sqlite_url)
        assert worker.wait(20) == 3, worker.log
        assert cause in worker.log.splitlines()[-1]
        assert "Traceback" not in worker.log


async def test_fields_that_a_later_release_stores_are_ignored(client, url, stage):
    def extend(data):
        if isinstance(data, dict):
            return {name: extend(value) for name, value in data.items()} | {"later": 1}
        return data

    work = stage.task(rate_limit="1000/s", max_concurrent=1, breaker=actors.Breaker(5, 5, 1))
    async with stage.worker(client):
        await result(await client.enqueue(work.bind("first")))
        [(policy, usage)] = await trio.to_thread.run_sync(
            sql, url, "SELECT policy, usage FROM actors_limits WHERE task = 'work'"
        )
        policy, usage = json.dumps(extend(json.loads(policy))), json.dumps([*json.loads(usage), 1])
        update = f"UPDATE actors_limits SET policy = '{policy}', usage = '{usage}'"
        await trio.to_thread.run_sync(sql, url, f"{update} WHERE task = 'work'")
        await client.enqueue_many(map(work.bind, "abc"))
        await idle(client)
        assert (await client.snapshot()).counts["completed"] == 4
    assert stage.peak == 1


async def test_a_worker_warns_once_of_jobs_that_nobody_serves(
    autojump_clock, polling, stage, caplog
):
    work = stage.task()
    misspelt, others = (actors.task(work.function, name=name) for name in ("wrok", "others"))
    await polling.pause(task="others")
    await polling.enqueue_many([misspelt.bind("a"), misspelt.bind("b"), others.bind("c")])
    await polling.enqueue(work.bind("d").options(queue="elsewhere"))
    async with (
        stage.worker(polling, queues=["default"]),
        actors.open_worker(polling, [others]),
    ):
        await trio.sleep(60)
    assert sorted(x for x in caplog.messages if "pause" not in x) == [
        *["no worker serves task work in queue elsewhere, which has 1 jobs waiting"] * 2,
        *["no worker serves task wrok in queue default, which has 2 jobs waiting"] * 2,
    ]
