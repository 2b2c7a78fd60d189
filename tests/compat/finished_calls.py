"""Run on 0.2.0, this leaves a workflow past its calls, and a schedule with every option.

usage: finished_calls.py URL
"""

import sys

import trio

import actors

LOOKS_MARKED = {"$actors": "date", "value": "2030-01-02"}
tokens = actors.Limit("tokens", max_concurrent=100)


@actors.task(name="echo", limits=[tokens])
async def echo(value):
    if value is None:
        raise actors.GiveUp("nothing")
    return value


@actors.task(name="flow")
async def flow():
    job = actors.current_job()
    seen = [
        await job.step("step", lambda: LOOKS_MARKED),
        await job.call("one", echo.bind(LOOKS_MARKED)),
        await job.call_many("many", [echo.bind(1), echo.bind(2)]),
    ]
    try:
        await job.call("failing", echo.bind(None))
    except actors.JobFailed:
        seen.append("failed")
    return [*seen, await job.receive("go"), await job.receive("early")]


async def main(url):
    call = echo.bind(LOOKS_MARKED).options(
        tags=["acme"], headers={"a": "b"}, key="k", priority=3, timeout=9, cost={tokens: 2}
    )
    async with actors.open_client(url) as client, actors.open_worker(client, [echo, flow]):
        await client.set_schedule(actors.Schedule("hourly", 3600, call))
        job = await client.enqueue(flow.bind())
        await job.signal("early", LOOKS_MARKED)
        while "receive" not in [step.kind for step in (await job.info()).steps]:
            await trio.sleep(0.01)


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
