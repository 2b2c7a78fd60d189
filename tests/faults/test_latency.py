"""Rates, with PostgreSQL some milliseconds away."""

import pytest

import actors
from actors.load.relay import open_relay
from actors.load.scenario import Network
from tests.support.connections import sql
from tests.support.waiting import idle

RATE, JOBS = 100, 130


@actors.task(rate_limit=f"{RATE}/s")
async def limited() -> None: ...


@pytest.mark.parametrize("round_trip", [0.005, 0.02])
async def test_a_claim_takes_what_fell_due_while_it_travelled(postgres_url, round_trip):
    async with actors.open_client(postgres_url) as client:
        await client.enqueue_many([limited.bind()] * JOBS)
        with open_relay(postgres_url, Network(round_trip)) as relay:
            async with actors.open_client(relay.url) as far, actors.open_worker(far, [limited]):
                await idle(client)
    starts = [at for (at,) in sql(postgres_url, "SELECT started_at FROM actors_jobs ORDER BY 1")]
    assert min(later - earlier for earlier, later in zip(starts, starts[RATE:], strict=False)) >= 1
    # A claim takes two round trips at least. Unlike a rate, this ratio holds on a busy machine.
    jobs_per_claim = JOBS / len(set(starts))
    assert jobs_per_claim / (2 * round_trip) >= 0.8 * RATE
