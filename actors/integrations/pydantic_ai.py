"""Durable pydantic-ai agents: `Agent(model, name="chat", capabilities=[Durability()])`.

Inside a job, each model request and tool call of such an agent is a step, and its events go to the
job's stream. Anywhere else it runs as it would without this.
"""

import asyncio
import contextlib
import hashlib
import weakref
from collections import Counter, defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from pydantic import JsonValue, TypeAdapter
from pydantic_ai import AgentRunResult, AgentStreamEvent, RunContext
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import WrapRunHandler
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    DurableOperationId,
    ExternalEventError,
    ExternalEventWaiter,
    JournalCallableOperationBackend,
    RoleBasedOperationConfig,
    record_durable_unit,
    replay_scope,
)
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT
from pydantic_core import to_json

import actors
from actors.aio import current_job
from actors.model import put_off, self_contained

__all__ = ["Durability"]

self_contained.PACKAGES.update(["pydantic_ai", "pydantic_graph"])

_MOST_NAME_BYTES = 200
_EVENT = TypeAdapter[AgentStreamEvent](AgentStreamEvent)

_agent_run: ContextVar[str] = ContextVar("actors.agent_run")


class _Attempt:
    def __init__(self) -> None:
        self.uses_of_names = Counter[str]()
        self.receiving = defaultdict[str, asyncio.Lock](asyncio.Lock)


_attempts = weakref.WeakKeyDictionary[actors.JobContext, _Attempt]()


class Durability(BaseDurabilityCapability[AgentDepsT]):
    """Makes an agent's runs in a job survive crashes and waits. Put it last in `capabilities`."""

    engine_spec = DurabilityEngineSpec(
        engine_name="actors",
        durable_unit_noun="step",
        durable_container_noun="job",
        codec=JSON_CODEC,
        serialization_failure=lambda error: actors.GiveUp(f"a result has no JSON form: {error}"),
        control_flow_error_types=(actors.Suspended,),
    )

    def __init__(
        self,
        *,
        stream: bool = True,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        models: Mapping[str, Model] | None = None,
        name: str | None = None,
    ) -> None:
        """With `stream=False`, no event goes to the job's stream."""
        self._emits, self._has_own_handler = stream, event_stream_handler is not None
        handler = _emitting(event_stream_handler) if stream else event_stream_handler
        super().__init__(models=models, event_stream_handler=handler, name=name)

    @property
    def in_durable_context(self) -> bool:
        """Inside a step, the whole run is part of that step."""
        job = _job_if_any()
        return job is not None and job.step_name is None

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """Whether requests must be streamed."""
        model = self.agent.model if self.agent else None
        return self._has_own_handler or bool(self._emits and _job_if_any() and _can_stream(model))

    def get_durable_operation_backend(self) -> "_Steps":
        return _Steps(self.name, self.default_model_id)

    def external_event_waiter(self) -> ExternalEventWaiter:
        return _Signals()

    async def durable_sleep(self, seconds: float) -> None:
        await current_job().sleep(_next_name(f"{_agent_run.get()}/sleep"), max(seconds, 0))

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await handler()
        await _wait_for_turn(self.name, ctx.prompt)
        token = _agent_run.set(_next_name(self.name))
        try:
            with replay_scope():
                return await super().wrap_run(ctx, handler=handler)
        finally:
            _agent_run.reset(token)


class _Steps(JournalCallableOperationBackend[dict[str, Any]]):
    def __init__(self, agent: str, default_model_id: str | None) -> None:
        config = RoleBasedOperationConfig[dict[str, Any]](
            model={}, event={}, capability={}, tool={}
        )
        super().__init__(agent_name=agent, default_model_id=default_model_id, config=config)
        self._agent = agent

    def execution_attempt(self) -> int:
        job = _job_if_any()
        return job.attempt if job else 1

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: dict[str, Any],
    ) -> object:
        # Parallel calls of one tool may begin in any order, so each is named by its id.
        call_ids = filter(None, (getattr(each, "tool_call_id", None) for each in cache_key))
        parts = [_agent_run.get(self._agent), name.removeprefix(f"{self._agent}__"), *call_ids]
        stem, answers, results = "/".join(parts), list[put_off.Answer](), dict[str, Any]()
        while True:
            call = put_off.Call(_next_name(stem), answers, results)
            match await _take_step(call, body):
                case {"actors_receive": [names, timeout]}:
                    answers.append(put_off.Answer(names, await _receive(names, timeout)))
                case result:
                    return result


async def _wait_for_turn(agent: str, prompt: object) -> None:
    """Runs are numbered as they come out of this step, which is in the same order on every run.

    To name them by their prompts would repeat all their requests whenever a prompt changed.
    """

    async def begin() -> None:
        pass

    text = to_json(prompt, bytes_mode="base64", fallback=lambda each: type(each).__name__)
    name = f"{agent}/prompt/{hashlib.sha256(text).hexdigest()[:8]}"
    await current_job().step(_next_name(name), begin)


async def _take_step(call: put_off.Call, body: Callable[[], Awaitable[object]]) -> object:
    """What the body returns, or else the receive that it has come to."""
    has_run = False

    async def run() -> Any:
        nonlocal has_run
        has_run, token = True, put_off.current_call.set(call)
        try:
            result = await body()
        except* put_off.PutOff:
            pass
        finally:
            put_off.current_call.reset(token)
        return {"actors_receive": list(call.wanted)} if call.wanted else result

    stored = await current_job().step(call.step, run)
    record_durable_unit(executed=has_run)
    return stored


async def _receive(names: list[str], timeout: float | None) -> tuple[str, Any] | None:
    """Parallel tools that wait for the same name take its signals in turn."""
    locks = [_attempt().receiving[name] for name in sorted(set(names))]
    async with contextlib.AsyncExitStack() as turns:
        for lock in locks:
            await turns.enter_async_context(lock)
        with contextlib.suppress(TimeoutError):
            return await current_job().receive_any(names, timeout)
    return None


class _Signals(ExternalEventWaiter):
    """A wait's token is the name of the signal that ends it."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        async def hand_out() -> tuple[str, Any]:
            token = job.idempotency_key(step)
            return token, await ask(token)

        job, step = current_job(), _next_name(f"{_agent_run.get()}/{name}")
        token, answer = await job.step(step, hand_out)
        try:
            payload: JsonValue = answer
            return await job.receive(token, timeout=timeout) if payload is None else payload
        except TimeoutError:
            raise ExternalEventError(f"No answer came within {timeout}.") from None


def _emitting(then: EventStreamHandler[AgentDepsT] | None) -> EventStreamHandler[AgentDepsT]:
    async def emit_each(events: AsyncIterable[AgentStreamEvent]) -> AsyncIterator[AgentStreamEvent]:
        job = _job_if_any()
        async for event in events:
            if job:
                job.emit(_EVENT.dump_python(event, mode="json"))
            yield event

    async def handle(ctx: RunContext[AgentDepsT], events: AsyncIterable[AgentStreamEvent]) -> None:
        emitted = emit_each(events)
        if then:
            await then(ctx, emitted)
        async for _ in emitted:  # Whatever that handler left unread.
            pass

    return handle


def _can_stream(model: object) -> bool:
    if not isinstance(model, Model):  # A provider's name, or one that each run chooses.
        return True
    has_method = type(model).request_stream is not Model.request_stream
    return has_method and getattr(model, "stream_function", True) is not None


def _next_name(stem: str) -> str:
    """The stem and how often this attempt has used it, which is the same on every run."""
    if len(encoded := stem.encode(errors="replace")) > _MOST_NAME_BYTES:
        start = encoded[: _MOST_NAME_BYTES - 16].decode(errors="ignore")
        stem = start + hashlib.sha256(encoded).hexdigest()[:16]
    uses = _attempt().uses_of_names
    uses[stem] += 1
    return f"{stem}#{uses[stem]}"


def _attempt() -> _Attempt:
    return _attempts.setdefault(actors.current_job(), _Attempt())


def _job_if_any() -> actors.JobContext | None:
    with contextlib.suppress(actors.ActorsError):
        return actors.current_job()
    return None
