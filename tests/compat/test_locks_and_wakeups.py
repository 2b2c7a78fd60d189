"""The numbers of PostgreSQL's advisory locks, and the notifications that carry wakeups."""

import re

import psycopg
import pytest

import actors
from tests.support.connections import connect, sql
from tests.support.waiting import result, until

# A lock has two numbers: hashtext('actors ' || schema), and half the CRC-32 of its name.
SPACES = {None: 1819627581, "public": 1819627581, "jobs": 1238685084}
MIGRATION = 1636719329  # migration
COUNTS = 1545308957  # counts
BACKLOG_OF_MAIL = 1249123232  # backlog mail
LIMITS_OF_WORK = 1886429998  # ('', 'work')
LIMITS_OF_MAIL = 512862817  # ('mail', '')

CHANNELS = {None: "actors_3bb42e1d", "public": "actors_3bb42e1d", "jobs": "actors_a8936dc5"}

each_schema = pytest.mark.parametrize("schema", [None, "public", "jobs"])


def watch_locks(url, trigger, returns="trigger"):
    """Have the server note the advisory locks of each transaction that fires `trigger`."""
    sql(
        url,
        f"""CREATE TABLE seen (space bigint, id bigint);
        CREATE FUNCTION note_locks() RETURNS {returns} LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO public.seen SELECT classid, objid FROM pg_locks
            WHERE locktype = 'advisory' AND objsubid = 2 AND pid = pg_backend_pid();
            {"RETURN NULL;" if returns == "trigger" else ""}
        END $$;
        CREATE {trigger} EXECUTE FUNCTION note_locks()""",
    )
    return lambda: set(sql(url, "SELECT space, id FROM seen"))


@each_schema
async def test_the_lock_of_a_migration(postgres_url, schema):
    seen = watch_locks(postgres_url, "EVENT TRIGGER watch ON ddl_command_end", "event_trigger")
    async with actors.open_client(postgres_url, schema=schema):
        assert seen() == {(SPACES[schema], MIGRATION)}


@each_schema
async def test_the_lock_of_a_bounded_queue(postgres_url, schema, stage):
    async with actors.open_client(postgres_url, schema=schema, max_pending={"mail": 9}) as client:
        jobs = f"{schema or 'public'}.actors_jobs"
        seen = watch_locks(postgres_url, f"TRIGGER watch AFTER INSERT ON {jobs} FOR EACH ROW")
        await client.enqueue(stage.task(queue="mail").bind("job"))
    assert seen() == {(SPACES[schema], BACKLOG_OF_MAIL)}


@each_schema
@pytest.mark.parametrize(
    "change",
    [
        "INSERT ON {}.actors_limits FOR EACH ROW WHEN (new.policy IS NOT NULL)",
        "UPDATE ON {}.actors_jobs FOR EACH ROW WHEN (new.state = 'running')",
    ],
    ids=["declaring", "claiming"],
)
async def test_the_locks_of_limits(postgres_url, schema, change, stage):
    work = stage.task(queue="mail", max_concurrent=1)
    async with actors.open_client(postgres_url, schema=schema) as client:
        seen = watch_locks(postgres_url, f"TRIGGER watch AFTER {change.format(schema or 'public')}")
        policies = {"mail": actors.QueuePolicy(max_concurrent=1)}
        async with stage.worker(client, queue_policies=policies):
            await result(await client.enqueue(work.bind("job")))
    assert seen() == {(SPACES[schema], LIMITS_OF_WORK), (SPACES[schema], LIMITS_OF_MAIL)}


async def test_the_lock_of_adding_up_counts(postgres_url, stage):
    async with actors.open_client(postgres_url) as client:
        seen = watch_locks(postgres_url, "TRIGGER watch AFTER DELETE ON actors_counts FOR EACH ROW")
        await client.enqueue(stage.task().bind("job"))
        async with stage.worker(client):
            assert await until(seen) == {(SPACES[None], COUNTS)}


@pytest.fixture
def listener(postgres_url, schema):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(f"LISTEN {CHANNELS[schema]}")
        yield connection


async def hear(listener, topic):
    """The sender of the next notification about `topic`."""

    def sender():
        for notification in listener.notifies(timeout=0):
            name, *topics = notification.payload.split(" ")
            if topic in topics:
                return name

    return await until(sender)


@each_schema
async def test_a_client_sends_its_name_and_the_topics(postgres_url, schema, listener, stage):
    work = stage.task()
    stage.hold("job")
    async with actors.open_client(postgres_url, schema=schema) as client:
        job = await client.enqueue(work.bind("job"))
        name = await hear(listener, "ready")
        assert re.fullmatch("[0-9a-f]{32}", name)
        await client.enqueue(work.bind("later").options(delay=3600))
        assert await hear(listener, "timer") == name
        async with stage.worker(client):
            await stage.starts("job")
            await job.cancel()
            assert await hear(listener, "cancel") == name
        await (await client.enqueue(work.bind("unwanted"))).cancel()
        assert await hear(listener, "ended") == name


@each_schema
async def test_a_caller_leaves_the_topics_in_a_row(postgres_url, schema, stage):
    call = stage.task().bind("job")
    async with actors.open_client(postgres_url, schema=schema):
        with connect(postgres_url) as caller:
            actors.enqueue_on(caller, [call, call.options(delay=3600)], schema=schema)
            caller.commit()
    table = f'"{schema}".actors_wakeups' if schema else "actors_wakeups"
    assert sql(postgres_url, f"SELECT topics FROM {table}") == [("ready timer",)]
