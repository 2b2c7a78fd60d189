"""What the tests of workflows share."""

import contextlib

import actors
from tests.support.waiting import until

DAY = 86_400
ONCE = actors.Retry(attempts=1)


@contextlib.asynccontextmanager
async def started(client, flow, *others, **options):
    """A job of `flow`, with a worker."""
    async with actors.open_worker(client, [flow, *others], grace=0, **options):
        yield await client.enqueue(flow.bind())


async def suspended_at(job, name):
    async def is_there():
        info = await job.info()
        assert info.finished_at is None, info
        return info.state == "waiting" and name in [x.name for x in info.steps if not x.ended_at]

    await until(is_there)


async def children_of(client, job):
    return sorted((x for x in await client.find() if x.parent_id == job.id), key=lambda x: x.id)
