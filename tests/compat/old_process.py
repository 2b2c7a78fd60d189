"""A program for earlier releases, which keeps a client open and does what each line of input says.

usage: old_process.py URL
"""

import json
import sys

import trio

import actors


@actors.task(name="nap", queue="old")
async def nap() -> None:
    await trio.sleep_forever()


async def read_line():
    return (await trio.to_thread.run_sync(sys.stdin.readline)).strip()


async def try_every_write(client, running, waiting):
    """The names of those that were acknowledged."""

    async def start_a_worker():
        async with actors.open_worker(client, [nap], grace=0):
            pass

    async def on_own_connection():
        import sqlite3

        import psycopg

        url = sys.argv[1]
        with (psycopg if "://" in url else sqlite3).connect(url) as connection:
            actors.enqueue_on(connection, [nap.bind()])

    writes = {
        "enqueue": lambda: client.enqueue(nap.bind()),
        "enqueue unique": lambda: client.enqueue(nap.bind().options(unique_key="one")),
        "enqueue_on": on_own_connection,
        "cancel running": running.cancel,
        "cancel waiting": waiting.cancel,
        "pause": lambda: client.pause(queue="old"),
        "worker": start_a_worker,
    }
    if hasattr(waiting, "signal"):
        schedule = actors.Schedule("hourly", 3600, nap.bind())
        writes |= {
            "signal": lambda: waiting.signal("go"),
            "run_now": waiting.run_now,
            "set_limit": lambda: client.set_limit(queue="old", max_concurrent=1),
            "set_schedule": lambda: client.set_schedule(schedule),
        }
    acknowledged = []
    for name, write in writes.items():
        try:
            await write()
        except actors.StoreError:
            continue
        acknowledged.append(name)
    return acknowledged


async def main():
    async with actors.open_client(sys.argv[1]) as client:
        calls = [nap.bind(), nap.bind().options(delay=3600)]
        running, waiting = await client.enqueue_many(calls)
        async with actors.open_worker(client, [nap], grace=0):
            while (await running.info()).state != "running":
                await trio.sleep(0.01)
            print("working", flush=True)
            await read_line()
        print("stopped", flush=True)
        await read_line()
        print(json.dumps(await try_every_write(client, running, waiting)), flush=True)


trio.run(main)
