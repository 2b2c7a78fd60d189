"""One member of a cluster of two, as a program that both releases can run.

usage: member.py URL RECORD NAME OTHER

It serves the queue NAME and a shared one, gives work to the member OTHER, and prints what it saw
as a line of JSON. Then it goes on serving until its input is closed.
"""

import json
import sys
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import trio

import actors

URL, RECORD, NAME, OTHER = sys.argv[1:]
CAP = 3


@dataclass
class Order:
    number: int
    due: date


def note(event):
    with open(RECORD, "a") as record:
        record.write(f"{event} {NAME}\n")


@actors.task(name="capped", queue="shared", max_concurrent=CAP, max_in_flight=CAP - 1)
async def capped() -> None:
    note("start")
    # No job ends until the cap is reached, which neither member can do alone.
    await trio.sleep(0.005)
    while Path(RECORD).read_text().count("start") < CAP:
        await trio.sleep(0.005)
    note("end")


@actors.task(name="sign", rate_limit_per_key="1000/s", breaker=actors.Breaker())
def sign(order: Order) -> str:
    return f"{order.number} due {order.due:%d %b}, by {NAME}"


async def gather(first: str, children: actors.Children[str]) -> list[str]:
    return [first, *await children.results()]


@actors.task(name="delegate", finalize=gather)
async def delegate() -> str:
    child = sign.bind(Order(2, date(2030, 1, 2))).options(queue=OTHER, key="acme")
    actors.current_job().spawn_child(child)
    return NAME


@actors.task(name="fail", retry=actors.Retry(attempts=2, base=0), retry_budget="100/s")
async def fail() -> None:
    actors.current_job().progress(1, 2, "halfway")
    raise ValueError(f"by {NAME}")


async def give_work(client):
    order = sign.bind(Order(1, date(2030, 1, 1))).options(key="acme")
    signed, tree, failed = await client.enqueue_many(
        call.options(queue=OTHER) for call in (order, delegate.bind(), fail.bind())
    )
    unique = await client.enqueue(order.options(unique_key="one", delay=3600))
    for job in await client.enqueue_many(capped.bind() for _ in range(50)):
        await job.result()
    while (failure := await failed.info()).state != "dead":
        await trio.sleep(0.01)
    return {
        "code": actors.__file__,
        "signed": await signed.result(),
        "tree": await tree.result(),
        "errors": [[error.type, error.message, error.attempt] for error in failure.errors],
        "progress": failure.progress.message,
        "unique": unique.id,
        "workers": sorted(worker.queues for worker in (await client.snapshot()).workers),
    }


async def main():
    tasks = [capped, sign, delegate, fail]
    async with (
        actors.open_client(URL) as client,
        actors.open_worker(client, tasks, queues=[NAME, "shared"]),
    ):
        print("ready", flush=True)
        print(json.dumps(await give_work(client)), flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)


trio.run(main)
