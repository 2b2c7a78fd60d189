"""Connections, under a backend that reads its password from the file `token`."""

import asyncio
import pathlib

import pytest
import trio
from django.db import connection
from shop.models import Order

import actors
from actors.integrations.django import database_url

ONCE = actors.Retry(attempts=1)
OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


@actors.task(retry=ONCE)
def in_thread() -> int:
    return Order.objects.count()


@actors.task(retry=ONCE, runs_in="asyncio")
async def in_asyncio() -> int:
    return await Order.objects.acount() + await asyncio.to_thread(Order.objects.count)


@actors.task(retry=ONCE)
async def in_trio() -> int:
    return await trio.to_thread.run_sync(Order.objects.count)


def rotate(password):
    with connection.cursor() as cursor:
        cursor.execute(f"ALTER ROLE CURRENT_USER PASSWORD '{password}'")
        pathlib.Path("token").write_text(password)
        cursor.execute(f"SELECT pg_terminate_backend(pid, 5000) {OTHERS}")


@pytest.mark.django_db(transaction=True)
def test_no_job_fails_afterwards():
    tasks, url = [in_thread, in_asyncio, in_trio], database_url()

    async def main():
        async with actors.open_client(url) as client, actors.open_worker(client, tasks) as worker:
            assert worker.concurrency == 20
            for password in ("second", "third"):
                for task in tasks * 2:
                    assert await (await client.enqueue(task.bind())).result(20) == 0
                rotate(password)

    trio.run(main)
    rotate("first")
