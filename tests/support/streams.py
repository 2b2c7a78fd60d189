"""Reading a stream as a careful reader would."""

import trio

from tests.support.waiting import PATIENCE


async def read_all(job, after=0, patience=PATIENCE):
    with trio.fail_after(patience):
        items = [item async for item in job.stream(after)]
    assert [item.number for item in items] == list(range(after + 1, after + 1 + len(items)))
    return items


def summary(items):
    """Each value, or for a mark its step and where it resets from."""
    return [(x.step, x.resets_from) if x.resets_from else x.value for x in items]


def standing(items):
    """The values that no mark has taken back."""
    kept = []
    for item in items:
        if item.resets_from is None:
            kept.append(item)
        else:
            kept = [x for x in kept if x.step != item.step or x.number < item.resets_from]
    return [item.value for item in kept]
