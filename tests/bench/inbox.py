"""Draining rows that another program has put in `actors_inbox`."""

import json

from tests.bench import tasks
from tests.bench.ours import measured, with_client, work_off
from tests.bench.probe import LABEL
from tests.support.connections import sql

_FILL = """
    WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {jobs})
    INSERT INTO actors_inbox (task, arguments)
    SELECT 'work', '{{"number": ' || n || ', "label": {label}}}' FROM numbers"""


@with_client
async def drain(client, url, jobs, slots):
    sql(url, _FILL.format(jobs=jobs, label=json.dumps(LABEL)))
    async with measured(client, jobs, "completed") as result:
        await work_off(client, [tasks.work], jobs, concurrency=slots)
    return result
