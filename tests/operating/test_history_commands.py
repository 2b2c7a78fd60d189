"""`actors history` and `actors errors`, and the commands that take an error group."""

import json

import actors
from tests.features.test_error_groups import drain, work
from tests.operating.test_names_and_counts import run as run
from tests.support.long import long_on


@long_on("postgres")
async def test_what_is_counted_is_what_is_replayed(client, run):
    calls = [work.bind("here", f"user{n}@example.com \x1b[2J") for n in range(5)]
    await drain(client, [*calls, work.bind("there"), work.bind("fine")])

    periods = json.loads((await run("history", "--since", "5m", "--json")).stdout)
    assert [sum(x[name] for x in periods) for name in ("succeeded", "failed", "dead")] == [1, 6, 6]
    table = (await run("history", "--since", "3d", "--step", "1d", "--task", work.name)).stdout
    assert len(table.splitlines()) == 5
    assert "did you mean" in (await run("history", "--queue", "defualt")).stderr
    assert "whole minutes" in (await run("history", "--step", "5s", code=2)).stderr

    _, largest, _ = (await run("errors")).stdout.splitlines()
    group, jobs, *_ = largest.split()
    assert jobs == "5" and largest.endswith(r"@example.com \x1b[2J is lost")
    counted = json.loads((await run("jobs", "--count-by", "error", "--json")).stdout)
    assert [(x["jobs"], x["error_group"]) for x in counted if x["jobs"] > 1] == [(5, group)]
    assert (await run("replay", "--error-group", group)).stdout == "Replayed 5 jobs.\n"
    assert (await client.snapshot()).counts[actors.State.DEAD] == 1
