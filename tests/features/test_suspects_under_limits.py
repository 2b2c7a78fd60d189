"""A job that has been through two crashes is out of the ready index, but still in line."""

import trio

import actors
from tests.support.connections import sql
from tests.support.waiting import result


async def test_a_lane_of_suspects_gets_its_turn_at_a_busy_limit(client, url):
    disk, ended = actors.Limit("disk", max_concurrent=1), []

    async def work() -> None:
        await trio.sleep(0.005)
        ended.append(actors.current_job().task)

    busy, rare = (actors.task(work, name=name, limits=[disk]) for name in ("busy", "rare"))
    suspect = await client.enqueue(rare.bind().options(delay=3600))
    sql(url, "UPDATE actors_jobs SET crashes = 2")
    first, *_ = await client.enqueue_many(busy.bind() for _ in range(500))
    async with actors.open_worker(client, [busy, rare]):
        await result(first)
        await suspect.run_now()
        await result(suspect)
    assert ended.index("rare") < 400
