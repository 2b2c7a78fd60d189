"""procrastinate on uvloop. It fetches one job at a time, so more slots gain it nothing."""

import procrastinate
import uvloop

from tests.bench.probe import LABEL, Stopwatch, batches, check


def drain(url, jobs):
    return uvloop.run(_drain(url, jobs))


async def _drain(url, jobs):
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))

    @app.task(name="work")
    async def work(number, label):
        pass

    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        for batch in batches(jobs):
            await work.batch_defer_async(*({"number": n, "label": LABEL} for n in batch))
        with Stopwatch() as watch:
            await app.run_worker_async(concurrency=100, wait=False, listen_notify=False)
        completed = await app.job_manager.list_jobs_async(status="succeeded")
        check("jobs completed", len(list(completed)), jobs)
    return watch.rate(jobs)
