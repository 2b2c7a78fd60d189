"""`actors_inbox`, `actors_status` and `actors_backlog`. The SQL here is a published format."""

import json
from datetime import UTC, date, datetime, timedelta

import psycopg
import pytest
import trio

import actors
from tests.support.connections import connect, is_postgres, sql
from tests.support.waiting import idle, reaches, result, until

ONCE = actors.Retry(attempts=1)
BACKLOG = "SELECT queue, task, ready, running FROM actors_backlog ORDER BY queue, task"


@actors.task(name="receipt", queue="mail", priority=3, aliases=["old.receipt"], retry=ONCE)
async def receipt(order_id: int, on: date | None = None) -> dict:
    if order_id < 0:
        raise ValueError('no "such"\norder é')
    return {"sent": order_id}


@actors.task(name="in_turn", ordered="strict")
async def in_turn(number: int) -> None: ...


@actors.task(name="listen")
async def listen() -> list:
    return [await actors.current_job().receive("answer") for _ in range(2)]


TASKS = [receipt, in_turn, listen]


def insert(url, *rows):
    """In one transaction."""
    with connect(url) as connection:
        add(connection, *rows)
        connection.commit()


def add(connection, *rows):
    marker = "%s" if isinstance(connection, psycopg.Connection) else "?"
    for row in rows:
        statement = "INSERT INTO actors_inbox ({}) VALUES ({})"
        markers = ", ".join([marker] * len(row))
        connection.execute(statement.format(", ".join(row), markers), list(row.values()))


def call(task="receipt", arguments=None, **columns):
    return {"task": task, "arguments": json.dumps(arguments or {"order_id": 7}), **columns}


async def taken(url, but=0):
    await until(lambda: sql(url, "SELECT count(*) FROM actors_inbox") == [(but,)])


async def declare(client, **options):
    """As a fleet does before it is scaled to zero."""
    async with actors.open_worker(client, TASKS, **options):
        pass


async def test_the_columns(url, client):
    with connect(url) as connection:
        columns = {
            name: [x[0] for x in connection.execute(f"SELECT * FROM actors_{name}").description]
            for name in ("inbox", "status", "backlog")
        }
    assert {name: " ".join(each) for name, each in columns.items()} == {
        "inbox": "id task arguments key unique_key queue priority run_at tags job_id signal stamp",
        "status": "id task queue key unique_key state result error",
        "backlog": "queue task ready running",
    }


async def test_a_row_becomes_a_job_with_the_tasks_defaults(url, client):
    status = """SELECT id, state, result, error FROM actors_status
        WHERE task = 'receipt' AND unique_key = 'order-7'"""
    sql(
        url,
        """INSERT INTO actors_inbox (task, arguments, key, unique_key)
        VALUES ('receipt', '{"order_id": 7.0, "on": "2030-01-31"}', 'acme', 'order-7')""",
    )
    assert sql(url, status) == [(None, "pending", None, None)]
    async with actors.open_worker(client, TASKS):
        await idle(client)
    [job] = await client.find()
    assert (job.queue, job.priority, job.key) == ("mail", 3, "acme")
    assert job.arguments == {"order_id": 7, "on": "2030-01-31"}
    assert sql(url, status) == [(job.id, "completed", '{"sent":7}', None)]


async def test_a_status_has_the_error_of_a_job_that_failed(url, client):
    insert(url, call("old.receipt", {"order_id": -1}))
    async with actors.open_worker(client, TASKS):
        await idle(client)
    assert sql(url, "SELECT task, queue, key, state, result, error FROM actors_status") == [
        ("receipt", "mail", None, "dead", None, 'ValueError: no "such"\norder é')
    ]


async def test_the_options_and_each_way_to_write_a_time(url, client):
    at = datetime(2100, 1, 31, 9, tzinfo=UTC)
    times = [
        "2100-01-31T09:00:00.000Z",
        "2100-01-31 11:00+02",
        "2100-01-31 09:00:00",
        at.timestamp(),
    ]
    options = {"queue": "slow", "priority": 0, "tags": '["a", "b"]', "key": 12}
    insert(url, *(call(run_at=each, **options) for each in times))
    in_an_hour = "now() + interval '1 hour'" if is_postgres(url) else "datetime('now', '+1 hour')"
    sql(url, f"INSERT INTO actors_inbox (task, run_at, key) VALUES ('listen', {in_an_hour}, '')")
    async with actors.open_worker(client, TASKS):
        await taken(url)
    later, *jobs = await client.find(state="scheduled")
    assert [(x.run_at, x.queue, x.priority, x.tags, x.key) for x in jobs] == [
        (at, "slow", 0, ["a", "b"], "12")
    ] * 4
    assert abs(later.run_at - later.created_at - timedelta(hours=1)) < timedelta(minutes=1)


async def test_rows_keep_their_order_and_their_unique_keys_under_several_workers(url, client):
    rows = [call("in_turn", {"number": n}, key="k", run_at="2100-01-01") for n in range(2100)]
    twins = [call(unique_key="once", run_at="2100-01-01")] * 2
    async with (
        actors.open_client(url) as other,
        actors.open_worker(client, TASKS),
        actors.open_worker(other, TASKS),
    ):
        await trio.to_thread.run_sync(insert, url, twins[0], *rows, twins[1])
        await taken(url)
    jobs = await client.find(limit=5000)
    assert [x.arguments.get("number") for x in reversed(jobs)] == [None, *range(2100)]


BAD = [
    ({"task": None}, "it has no task"),
    ({"task": "x" * 300}, "at most 255 bytes"),
    ({"arguments": "{'order_id': 7}"}, "not valid JSON at column 2"),
    ({"arguments": '{"order_id": 1, "order_id": 2}'}, "twice"),
    ({"arguments": "[7]"}, "must be an object"),
    ({"arguments": "[" * 100_000}, "nested too deeply"),
    ({"arguments": " " * (actors.MAX_PAYLOAD_BYTES + 5)}, "past the limit"),
    ({"arguments": '{"order_id": "7\\u0000"}'}, "expected int"),
    ({"arguments": '{"order": 7}'}, "takes no argument 'order'"),
    ({"arguments": None}, "'order_id' is missing"),
    ({"task": "in_turn", "arguments": '{"number": 1}'}, "key="),
    ({"task": "in_turn", "arguments": "{}", "key": "k"}, "'number' is missing"),
    ({"key": "k" * 5000}, "at most 1000 bytes"),
    ({"priority": 2**40}, "priority="),
    ({"run_at": "01/02/2030"}, "run_at="),
    ({"run_at": 1_900_000_000_000}, "run_at="),
    ({"tags": "{a,b}"}, "tags: not valid JSON"),
    ({"tags": '"a"'}, "give a list"),
    ({"job_id": 1}, "signal="),
    ({"signal": "answer"}, "job_id="),
    ({"job_id": 10**9, "signal": "answer"}, "there is no job 1000000000"),
]
BAD_ON_SQLITE = [
    ({"arguments": b'{"\xff": 1}'}, "arguments is not UTF-8"),
    ({"key": b"\xff"}, "key is not UTF-8"),
    ({"priority": "high"}, "priority='high'"),
    ({"job_id": "first", "signal": "answer"}, "job_id="),
]


async def test_a_bad_row_is_a_dead_job_that_says_why_and_holds_up_no_other(url, client):
    bad = BAD if is_postgres(url) else BAD + BAD_ON_SQLITE
    holder = await client.enqueue(receipt.bind(1).options(unique_key="held", delay=3600))
    insert(
        url,
        *(call(unique_key=str(n)) | row for n, (row, _) in enumerate(bad)),
        call(unique_key="held", tags="oops"),
        call("in_turn", {"number": 1}, key="k", unique_key="good"),
    )
    async with actors.open_worker(client, TASKS):
        await taken(url)
        [good] = await client.find(unique_key="good")
        await result(client.job(good.id))
    errors = dict(sql(url, "SELECT unique_key, error FROM actors_status WHERE state = 'dead'"))
    assert len(errors) == len(bad) + 1 == (await client.snapshot()).counts["dead"]
    for number, (_, cause) in enumerate(bad):
        assert cause in errors[str(number)]
    assert (await holder.info()).state == "scheduled"
    kept = [(await client.find(unique_key=key))[0].arguments for key in ("2", "8")]
    assert kept == [{"inbox row": 3, "text": "{'order_id': 7}"}, {"order": 7}]


async def test_a_row_for_an_unknown_task_waits_and_shows_as_a_hold(url, client, caplog):
    insert(url, call("os.system"), call("in_turn", {"number": 1}, key="k"), call())
    async with actors.open_worker(client, [receipt]):
        await taken(url, but=2)
        holds = [x for x in (await client.snapshot()).holds if "actors_inbox" in x.detail]
        assert [(x.task, x.reason) for x in holds] == [
            ("in_turn", "no_worker"),
            ("os.system", "no_worker"),
        ]
        await until(lambda: "no worker knows task os.system" in caplog.text)
        async with actors.open_worker(client, [in_turn]):
            await taken(url, but=1)
    assert sql(url, "SELECT task FROM actors_status WHERE id IS NULL") == [("os.system",)]


async def test_rows_send_signals_in_order_and_once_for_a_unique_key(url, client):
    async with actors.open_worker(client, TASKS):
        await reaches(job := await client.enqueue(listen.bind()), "waiting")
        signal = {"job_id": job.id, "signal": "answer"}
        first = signal | {"arguments": '{"ok": true}', "unique_key": "a"}
        insert(url, first, first, signal)
        assert await result(job) == [{"ok": True}, None]
        insert(url, signal)
        await taken(url)
    assert len(await client.find()) == 1


async def test_a_row_that_waits_for_a_lock_holds_up_only_its_own_transaction(postgres_url):
    url = postgres_url
    async with actors.open_client(url) as client:
        with connect(url) as other:
            actors.blocking.enqueue_on(other, [receipt.bind(1).options(unique_key="taken")])
            insert(url, call(unique_key="taken"), call(arguments={"order_id": 2}))
            insert(url, call(arguments={"order_id": 3}))
            async with actors.open_worker(client, TASKS):
                await taken(url, but=2)
                other.rollback()
                await idle(client)
        assert [x.arguments["order_id"] for x in await client.find()] == [2, 7, 3]


async def test_one_grant_each_is_enough_to_enqueue_and_to_read(postgres_url):
    role = f"writer_{postgres_url.rpartition('/')[2]}"
    async with (
        actors.open_client(postgres_url, schema="jobs") as client,
        actors.open_worker(client, TASKS),
    ):
        with connect(postgres_url) as connection:
            connection.execute(
                f"""CREATE ROLE {role}; GRANT USAGE ON SCHEMA jobs TO {role};
                GRANT INSERT ON jobs.actors_inbox TO {role};
                GRANT SELECT ON jobs.actors_status, jobs.actors_backlog TO {role};
                SET ROLE {role};
                INSERT INTO jobs.actors_inbox (task, arguments)
                VALUES ('receipt', json_build_object('order_id', 7))"""
            )
            connection.commit()
            await idle(client)
            read = (
                "SELECT result, (SELECT count(*) FROM jobs.actors_backlog) FROM jobs.actors_status"
            )
            assert connection.execute(read).fetchall() == [('{"sent":7}', 0)]


async def test_waiting_rows_move_with_a_copy(sqlite_url, postgres_url):
    async with actors.open_client(sqlite_url):
        insert(sqlite_url, call(unique_key="a", priority=1, run_at="2020-01-01"))
    await actors.copy_database(sqlite_url, postgres_url)
    insert(postgres_url, call(unique_key="b"))
    async with actors.open_client(postgres_url) as client, actors.open_worker(client, TASKS):
        await idle(client)
    statuses = sql(postgres_url, "SELECT unique_key, state FROM actors_status ORDER BY id")
    assert statuses == [("a", "completed"), ("b", "completed")]


async def test_a_status_is_found_by_an_index(url, client):
    query = "SELECT * FROM actors_status WHERE task = 'receipt' AND unique_key = 'order-7'"
    await client.enqueue_many(receipt.bind(n).options(unique_key=str(n)) for n in range(1000))
    plan = sql(url, f"EXPLAIN {'' if is_postgres(url) else 'QUERY PLAN'} {query}")
    assert "actors_by_unique_key" in str(plan)


async def test_the_backlog_counts_what_is_due_and_leaves_paused_jobs_out(url, client):
    await declare(client)
    assert sql(url, BACKLOG) == []
    await client.enqueue_many(receipt.bind(1).options(key=key) for key in (None, "a", "b", "b"))
    await client.enqueue(receipt.bind(1).options(delay=3600))
    await client.enqueue(receipt.bind(1).options(delay=0.01, key="b"))
    insert(url, call(key="b"), call("old.receipt"), call(queue="slow"), call("unknown"))
    others = [("default", "unknown", 1, 0), ("mail", "old.receipt", 1, 0)]
    slow = [("slow", "receipt", 1, 0)]
    await until(lambda: sql(url, BACKLOG) == [*others, ("mail", "receipt", 6, 0), *slow])
    await client.pause(task="receipt", key="b")
    assert sql(url, BACKLOG) == [*others, ("mail", "receipt", 2, 0), *slow]
    await client.pause(queue="slow")
    assert sql(url, BACKLOG) == [*others, ("mail", "receipt", 2, 0)]
    await client.pause(task="receipt")
    assert sql(url, BACKLOG) == others[:1]
    assert sql(
        url, "SELECT coalesce(sum(ready + running), 0) FROM actors_backlog WHERE queue = 'mail'"
    ) == [(0,)]


async def test_the_backlog_counts_running_jobs_and_those_of_dead_workers(url, client):
    @actors.task(name="hang")
    async def hang() -> None:
        await trio.sleep_forever()

    async with actors.open_worker(client, [hang], grace=0):
        await reaches(await client.enqueue(hang.bind()), "running")
        assert sql(url, BACKLOG) == [("default", "hang", 0, 1)]
    sql(url, f"UPDATE actors_jobs SET state = 'running', token = {1 << 36}")
    sql(url, "UPDATE actors_counts SET running = running + pending, pending = 0")
    assert sql(url, BACKLOG) == [("default", "hang", 1, 0)]


def signal_on(connection, url, job_id):
    with actors.blocking.open_client(url) as client:
        client.job(job_id).signal("answer", connection=connection)


@pytest.mark.parametrize("cause", ["time", "row", "caller's signal"])
async def test_the_backlog_wakes_a_fleet_for_a_workflow(url, client, cause):
    @actors.task(name="flow", queue="flows")
    async def flow() -> None:
        await actors.current_job().receive("answer", timeout=3600)

    async with actors.open_worker(client, [flow]):
        await reaches(job := await client.enqueue(flow.bind()), "waiting")
    assert sql(url, BACKLOG) == []
    if cause == "time":
        sql(url, "UPDATE actors_steps SET due_at = due_at - 3600")
    elif cause == "row":
        insert(url, {"job_id": job.id, "signal": "answer"})
    else:
        with connect(url) as connection:
            await trio.to_thread.run_sync(signal_on, connection, url, job.id)
            connection.commit()
    assert sql(url, BACKLOG) == [("flows", "flow", 1, 0)]


async def test_the_backlog_counts_a_due_schedule_until_it_leaves_the_code(url, client):
    await declare(client, schedules=[actors.Schedule("coded", "@daily", receipt.bind(1))])
    await client.set_schedule(actors.Schedule("stored", "@daily", listen.bind()))
    assert sql(url, BACKLOG) == []
    sql(url, "UPDATE actors_schedules SET next_at = next_at - 86400")
    assert sql(url, BACKLOG) == [("default", "listen", 1, 0), ("mail", "receipt", 1, 0)]
    await client.pause_schedule("stored")
    await declare(client, queues=["other"])
    assert sql(url, BACKLOG) == [("mail", "receipt", 1, 0)]
    await declare(client)
    assert sql(url, BACKLOG) == []
