"""A worker's memory is mostly its code, so it loads only that of the features in use."""

import subprocess
import sys

PROGRAM = """
import sys, trio, actors

@actors.task
async def add(x: int, y: int) -> int:
    return x + y

async def main():
    async with actors.open_client(sys.argv[1]) as client, actors.open_worker(client, [add]):
        assert await (await client.enqueue(add.bind(1, 2))).result() == 3

trio.run(main)
print(*sys.modules)
"""


def test_a_worker_of_plain_jobs_loads_no_code_for_other_features(sqlite_url):
    command = [sys.executable, "-c", PROGRAM, str(sqlite_url)]
    loaded = set(subprocess.check_output(command, text=True, timeout=60).split())
    assert "actors.worker.scheduler" in loaded
    ours = {"actors.store.explain", "actors.worker.processes", "actors.worker.workflows.run"}
    assert not loaded & {*ours, "cattrs", "cronsim", "difflib", "email"}
