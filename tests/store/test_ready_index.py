"""A walk through the ready index, against the same walk through a sorted list."""

import random

import pytest

import actors
from actors.store.claim import ready_index
from actors.store.claim.groups import Lane, Window
from actors.store.claim.ready_index import Reading
from actors.store.limits.policies import Policies


@actors.task(name="work")
async def work() -> None: ...


@pytest.mark.parametrize("sizes", [[1], [1, 2, 3], [1, 1, 1, 50]], ids=str)
async def test_a_walk_gives_the_next_jobs_of_each_group_in_order(client, sizes):
    seeded = random.Random(len(sizes))
    keys = ["", "é", '{"a,b"}', "NULL", *map(str, range(70))]
    groups = [(rank, key) for rank in (-5, 0, 3) for key in keys if seeded.random() < 0.8]
    places = [group for group in groups for _ in range(seeded.choice(sizes))]
    seeded.shuffle(places)
    jobs = await client.enqueue_many(
        work.bind().options(priority=-rank, key=key or None) for rank, key in places
    )
    ids = {
        group: [x.id for x, own in zip(jobs, places, strict=True) if own == group]
        for group in groups
    }
    lane = Lane("default", "work", Policies().rules("default", "work"))

    for _ in range(40):
        windows = [
            Window(lane, rank) for rank in seeded.sample([-5, 0, 1, 3], seeded.randint(1, 3))
        ]
        for window in windows:
            window.next_key = seeded.choice(keys)
            window.oldest, window.newest = sorted(seeded.sample([0, 40, 90, 150, 10**6], 2))
        how = Reading(seeded.choice([1, 2, 8]), has_details=seeded.random() < 0.5)
        steps = seeded.choice([1, 3, 41, 100])
        walked = await client._store.read(ready_index.walk, how, windows, steps)
        for window in windows:
            expected = [
                (key, [job for job in ids[rank, key] if job >= window.oldest][: how.depth])
                for rank, key in sorted(groups)
                if rank == window.rank and key >= window.next_key
                if any(window.oldest <= job <= window.newest for job in ids[rank, key])
            ]
            assert [(key, x.jobs) for own, key, x in walked if own is window] == expected[:steps]
