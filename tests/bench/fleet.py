"""Several worker processes on one database: their total rate, and what it costs the server."""

import contextlib

import psutil
import trio

import actors
from tests.bench import tasks
from tests.bench.ours import count, fill, with_client
from tests.bench.probe import Stopwatch, check, processes, start_helper


@with_client
async def drain(client, url, jobs, workers, slots):
    await fill(client, jobs)
    return await work_off(client, url, jobs, workers, slots)


async def work_off(client, url, jobs, workers, slots, define=None):
    """`define` gives the tasks to serve, if not the plain one."""
    pipes = [processes.Pipe() for _ in range(workers)]
    for _, far_end in pipes:
        start_helper(_serve, url, far_end, slots, define)
        far_end.close()  # so that a worker's death is an error here, not a hang

    async def ask(message):
        for pipe, _ in pipes:
            pipe.send(message)
        return [await trio.to_thread.run_sync(pipe.recv) for pipe, _ in pipes]

    await ask("ready?")  # imports and connecting are not timed
    server = _find_server(url) if url.startswith("postgres") else None
    cpu = _cpu_seconds(server) if server else None
    with Stopwatch() as watch:
        await ask("start")
        while sum(await ask("runs?")) < jobs:
            await trio.sleep(0.02)
        commits = await ask("stop")
    result = watch.rate(jobs) | {"commits": sum(commits) / jobs}
    if server:
        result["database CPU µs per job"] = 1e6 * (_cpu_seconds(server) - cpu) / jobs
    check("jobs completed", await count(client, "completed"), jobs)
    return result


@with_client
async def _serve(client, url, pipe, slots, define):
    async def receive():
        await trio.lowlevel.wait_readable(pipe)
        return pipe.recv()

    served = define() if define else [tasks.work]
    await receive()
    pipe.send(None)
    await receive()
    commits = client.commits
    async with actors.open_worker(client, served, concurrency=slots):
        pipe.send(None)
        while await receive() != "stop":
            pipe.send(tasks.tally.count)
    pipe.send(client.commits - commits)
    await trio.sleep_forever()  # exiting now would take CPU from workers still being timed


def _find_server(url):
    import psycopg  # here, so that the SQLite rows run without it

    with psycopg.connect(url) as connection:
        return psutil.Process(connection.info.backend_pid).parent()


def _cpu_seconds(server):
    """The server's user and system time, with that of its children, living or ended."""
    total = sum(server.cpu_times()[:4])
    for child in server.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2])
    return total
