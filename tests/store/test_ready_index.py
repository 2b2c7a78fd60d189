"""A walk through the ready index, against the same walk through a sorted list."""

import random

import pytest

import actors
from actors.model.validation import MAX_COUNT
from actors.store.claim import ready_index
from actors.store.claim.groups import Lane
from actors.store.claim.ready_index import FIRST, Position


@actors.task(name="work")
async def work() -> None: ...


@pytest.mark.parametrize("sizes", [[1], [1, 2, 3], [1, 1, 1, 50]], ids=str)
async def test_a_walk_gives_the_head_of_each_group_in_order(client, sizes):
    seeded = random.Random(len(sizes))
    keys = ["", "é", '{"a,b"}', "NULL", *map(str, range(70))]
    groups = [(rank, key) for rank in (-5, 0, 3) for key in keys if seeded.random() < 0.8]
    places = [group for group in groups for _ in range(seeded.choice(sizes))]
    seeded.shuffle(places)
    jobs = await client.enqueue_many(
        work.bind().options(priority=-rank, key=key or None) for rank, key in places
    )
    heads = {place: job.id for place, job in reversed(list(zip(places, jobs, strict=True)))}
    positions = [FIRST, Position(0, None), *(Position(*each) for each in groups)]

    for _ in range(60):
        after, steps = seeded.choice(positions), seeded.choice([1, 3, 41, 100, 1000])
        end = seeded.choice([Position(MAX_COUNT, None), seeded.choice(positions)])
        walked = await client._store.read(
            ready_index.walk, Lane("default", "work"), after, end, steps
        )
        between = [x for x in sorted(heads) if after.is_before(*x) and not end.is_before(*x)]
        expected = [(*group, heads[group]) for group in between[:steps]]
        assert [(group.rank, group.key, group.head) for group in walked] == expected
