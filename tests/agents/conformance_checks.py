"""pydantic-ai's own suite for engines, on a real store and worker.

A run's job ends dead on purpose, so that `replay` can recover it from its stored steps.
"""

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import actors
import actors.testing.aio
from actors.integrations.pydantic_ai import Durability


class Engine:
    name = "actors"

    def __init__(self, client):
        self.client = client
        self.runs, self.output = {}, None
        self.task = actors.task(name="run", runs_in="asyncio")(self.handler())

    def handler(self):
        async def run() -> None:
            agent, prompt = self.runs[actors.current_job().id]
            try:
                self.output = (await agent.run(prompt)).output
            except Exception as error:
                self.output = error
            raise actors.GiveUp("to be recovered")

        return run

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        job = await self.client.enqueue(self.task.bind().options(delay=60))
        self.runs[job.id] = agent, prompt
        return await self.finish(job)

    async def recover(self, run, *, after=None):
        job = self.client.job(int(run.id))
        assert await (job.replay() if after is None else job.replay(from_step=run.units[after]))
        return await self.finish(job)

    async def finish(self, job):
        with pytest.raises(actors.JobFailed, match="to be recovered"):
            await job.result()
        steps = await job.steps()
        units = [step.name for step in steps if not step.error]
        failed = [step.name for step in steps if step.error]
        return EngineRun(str(job.id), self.output, units, failed=failed)


class TestActors(DurableEngineSuite):
    """No cell is listed in `support`, so each must pass as `supported`."""

    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    async def engine(self, anyio_backend):
        async with actors.testing.aio.open_test_client() as client:
            engine = Engine(client)
            async with actors.aio.open_worker(client, [engine.task]):
                yield engine
