"""Fills a database, as a program for release 0.1.0.

usage: writer.py URL JOBS
"""

import logging
import sys

import trio

import actors

BATCH = 5000


@actors.task(name="double")
async def double(number: int) -> int:
    if number % 1000 == 7:
        raise actors.GiveUp("no stock")
    return 2 * number


def call(number):
    """One in a hundred is run now, and as many are left for the next release to run."""
    queue = {7: "now", 8: "sample"}.get(number % 100, "backlog")
    delay = 86400 if number % 10 == 0 else None
    return double.bind(number).options(queue=queue, key=f"key-{number % 50}", delay=delay)


async def main(url, jobs):
    async with actors.open_client(url) as client:
        for first in range(0, jobs, BATCH):
            await client.enqueue_many(map(call, range(first, min(first + BATCH, jobs))))
        async with actors.open_worker(client, [double], queues=["now"]):
            while await client.find(queue="now", state="pending", limit=1):
                await trio.sleep(0.2)


logging.disable()  # The failures are planned.
trio.run(main, sys.argv[1], int(sys.argv[2]))
