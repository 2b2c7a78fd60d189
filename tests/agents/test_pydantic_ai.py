"""pydantic-ai agents in jobs: what is repeated, what is waited for, and what is streamed."""

import asyncio
import os
import random
import re
import subprocess
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest
from pydantic import TypeAdapter
from pydantic_ai import Agent, AgentStreamEvent, ModelResponse, TextPart, ToolReturnPart
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

import actors
import actors.testing.aio
import actors.testing.blocking
from actors.integrations.pydantic_ai import Durability
from tests.support.long import seeds
from tests.support.stage import AT_ONCE
from tests.support.streams import standing

EVENT = TypeAdapter(AgentStreamEvent)


class Script:
    """A model that calls `tool` with each of `rounds` in turn, and then repeats the results."""

    def __init__(self, *rounds, capabilities=(), **options):
        self.rounds, self.done, self.breaks_at = rounds, Counter(), None
        model = FunctionModel(stream_function=self.stream)
        self.agent = Agent(model, name="a", capabilities=[*capabilities, Durability(**options)])

        @actors.task(name="chat", runs_in="asyncio", retry=AT_ONCE)
        async def chat() -> str:
            output = (await self.agent.run("go")).output
            await actors.aio.current_job().sleep("so that all is replayed", 1)
            return output

        self.task = chat

    async def stream(self, messages, info):
        turn = len(messages) // 2
        if turn < len(self.rounds):
            calls = enumerate(self.rounds[turn])
            yield {n: DeltaToolCall("tool", f'{{"x": {x}}}') for n, x in calls}
        else:
            for part in (part for message in messages for part in message.parts):
                if isinstance(part, ToolReturnPart):
                    yield f"{part.content};"
        if self.breaks_at == turn:
            self.breaks_at = None
            raise ConnectionError
        self.done[f"request {turn}"] += 1

    def run(self, steer=None):
        """The result and the stream. `steer` is called once the job has done what it can."""

        async def main():
            async with (
                actors.testing.aio.open_test_client() as client,
                actors.aio.open_worker(client, [self.task]),
            ):
                job = await client.enqueue(self.task.bind())
                if steer:
                    await client.advance(timedelta(hours=1))
                    assert (await job.info()).state == "waiting"
                    await steer(job)
                return await job.result(), [item async for item in job.stream()]

        output, items = asyncio.run(asyncio.wait_for(main(), 60))
        assert set(self.done.values()) == {1}, self.done
        assert text_of(items) == output or not items
        return output, items


def text_of(items):
    events = [EVENT.validate_python(x) for x in standing(items) if x != "?"]
    starts = [x.part for x in events if x.event_kind == "part_start"]
    deltas = [x.delta.content_delta for x in events if x.event_kind == "part_delta"]
    return "".join([x.content for x in starts if isinstance(x, TextPart)] + deltas)


@pytest.mark.parametrize("breaks", ["request 0", "request 2", "tool"])
def test_a_failure_repeats_only_what_failed_and_parallel_tools_keep_their_own_results(breaks):
    script, meeting = Script([1, 2, 3], [4]), asyncio.Barrier(3)
    script.breaks_at = int(breaks[-1]) if breaks != "tool" else None

    @script.agent.tool_plain
    async def tool(x: int) -> int:
        job = actors.current_job()
        if x < 4 and not script.done["tool 3"] and not script.done["tool 2"]:
            await meeting.wait()
            await asyncio.sleep(0.01 * (3 - x))
        if (breaks, x, job.attempt) == ("tool", 1, 1):
            raise ConnectionError
        script.done[f"tool {x}"] += 1
        return 10 * x

    output, items = script.run()
    assert (output, len(script.done)) == ("10;20;30;40;", 7)
    kinds = Counter(x["event_kind"] for x in standing(items))
    assert (kinds["function_tool_call"], kinds["function_tool_result"]) == (4, 4)
    assert sum(bool(item.resets_from) for item in items) == (breaks != "tool")


@pytest.mark.parametrize("seed", seeds(40, quick=3))
def test_parallel_tools_that_fail_at_any_moment_are_retried(seed):
    script, luck = Script([1, 2, 3, 4], [5, 6]), random.Random(seed)
    failing = set(luck.sample(range(1, 7), 3))

    @script.agent.tool_plain
    async def tool(x: int) -> int:
        await asyncio.sleep(luck.choice([0, 0, 0.001, 0.004]))
        if x in failing:
            failing.remove(x)
            raise ConnectionError
        script.done[f"tool {x}"] += 1
        return x

    output, items = script.run()
    kinds = Counter(x["event_kind"] for x in standing(items))
    assert (output, kinds["function_tool_result"]) == ("1;2;3;4;5;6;", 6)


@pytest.mark.parametrize("is_async", [True, False])
def test_tools_wait_for_signals_with_no_slot_and_act_once(is_async):
    script = Script([1, 2], [3])

    def note(what):
        script.done[what] += 1

    async def in_task(x: int) -> str:
        job = actors.aio.current_job()
        job.emit("?")
        await job.step(f"ask {x}", note, f"ask {x}")
        answer = await job.receive("approval", float)
        note(f"act {x}")
        return f"{answer!r}"

    def in_thread(x: int) -> str:
        job = actors.blocking.current_job()
        job.emit("?")
        job.step(f"ask {x}", note, f"ask {x}")
        answer = job.receive("approval", float)
        note(f"act {x}")
        return f"{answer!r}"

    async def approve(job):
        for value in (5.0, 5.0, 7.0):
            await job.signal("approval", value)

    script.agent.tool_plain(name="tool")(in_task if is_async else in_thread)
    output, items = script.run(approve)
    assert (output, standing(items).count("?"), len(script.done)) == ("5.0;5.0;7.0;", 3, 9)


def test_a_tools_wait_can_time_out_and_one_that_is_not_durable_can_sleep():
    script = Script([1])

    @script.agent.tool_plain
    async def tool(x: int) -> str:
        with pytest.raises(TimeoutError, match="no signal 'approval'"):
            await actors.aio.current_job().receive("approval", timeout=timedelta(days=3))
        return "lapsed"

    assert script.run()[0] == "lapsed;"
    script = Script([1])

    @script.agent.tool_plain(name="tool", durable=False)
    async def rest(x: int) -> str:
        await actors.aio.current_job().sleep("rest", timedelta(days=3))
        return "rested"

    assert script.run()[0] == "rested;"


@pytest.mark.parametrize("answers", [True, False])
def test_the_token_of_a_deferred_call_is_a_signals_name(answers):
    def hand_out(ctx, requests, token):
        asked.append((token, requests.approvals[0].tool_call_id))

    async def approve(job):
        [(token, call_id)] = asked
        if answers:
            await job.signal(token, {"approvals": {call_id: True}})

    asked, handling = [], HandleDeferredToolCalls(hand_out, timeout=timedelta(days=1))
    script = Script([1], capabilities=[handling])
    script.agent.tool_plain(name="tool", requires_approval=True)(lambda x: "done")
    output, _ = script.run(approve)
    assert output == "done;" if answers else "No answer came" in output
    assert len(asked) == 1


@pytest.mark.parametrize("stream", [True, False])
def test_an_own_handler_of_events_hears_each_once(stream):
    async def listen(ctx, events):
        heard.extend([event.event_kind async for event in events])

    heard = []
    script = Script([1], stream=stream, event_stream_handler=listen)
    script.agent.tool_plain(name="tool")(lambda x: x)
    _, items = script.run()
    assert heard.count("function_tool_result") == 1
    assert [item.value["event_kind"] for item in items] == (heard if stream else [])


def test_runs_in_parallel_inside_steps_in_threads_and_outside_any_job():
    def echo(messages, info):
        asked.append(prompt := messages[0].parts[0].content)
        return ModelResponse([TextPart(prompt)])

    async def say(prompt: str) -> str:
        return (await agent.run(prompt)).output

    @actors.task(runs_in="asyncio")
    async def parallel() -> list[str]:
        job = actors.aio.current_job()
        said = [await job.step("whole", say, "a"), *await asyncio.gather(say("b"), say("c"))]
        await job.sleep("replay", 1)
        return said

    @actors.task
    def in_thread() -> list[str]:
        said = agent.run_sync("e").output
        actors.blocking.current_job().sleep("replay", 1)
        return [said]

    asked, agent = [], Agent(FunctionModel(echo), name="é" * 200, capabilities=[Durability()])
    tasks = (parallel, in_thread)
    said = [each for task in tasks for each in actors.testing.blocking.run_job(task.bind())]
    assert [*said, asyncio.run(say("f"))] == sorted(asked) == list("abcef")


def test_every_cell_of_the_conformance_suite_is_supported(tmp_path):
    """In a process of its own, since it needs anyio's plugin in place of trio's."""
    command = [sys.executable, "-m", "pytest", "-q", "-ra", "--disable-plugin-autoload"]
    command += ["-c", os.devnull, "-p", "anyio.pytest_plugin", "-p", "no:cacheprovider"]
    checks = Path(__file__).with_name("conformance_checks.py")
    strict = os.environ | {"PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS": "1"}
    done = subprocess.run(
        [*command, checks], cwd=tmp_path, env=strict, capture_output=True, text=True
    )
    assert done.returncode == 0 and re.search(r"\b\d\d+ passed", done.stdout), done.stdout


@pytest.mark.parametrize("prompts_change", [False, True])
def test_parallel_runs_keep_their_own_answers(prompts_change):
    """Either they begin in another order on each run of the job, or their prompts differ."""

    def echo(messages, info):
        asked.append(letter := messages[0].parts[0].content[0])
        return ModelResponse([TextPart(letter)])

    @actors.task(runs_in="asyncio", retry=AT_ONCE)
    async def flow() -> list[str]:
        async def say(letter, turns_of_work):
            for _ in range(0 if prompts_change else turns_of_work):
                await asyncio.to_thread(int)
            said = await agent.run(letter + "!" * len(runs) * prompts_change)
            await job.sleep(letter, ord(letter))
            return said.output

        job = actors.aio.current_job()
        runs.append(None)
        return await asyncio.gather(*map(say, "abc", [0, 9, 18][:: 1 if len(runs) % 2 else -1]))

    runs, asked = [], []
    agent = Agent(FunctionModel(echo), name="a", capabilities=[Durability()])
    assert actors.testing.blocking.run_job(flow.bind()) == sorted(asked) == list("abc")
    assert len(runs) > 1
