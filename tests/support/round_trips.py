"""Counts the round trips to PostgreSQL that a path takes, one after another.

    assert round_trips.enqueue(postgres_url) == 1

The client talks through a relay that runs in lockstep. It holds back every reply until the client
can do no more and the server has answered all that it can. Then it releases them all together,
which is one round trip. So the count is the length of the longest chain of waits:

- Heartbeats, polls, LISTEN and NOTIFY travel beside the path, in the same round trips.
- A statement whose reply nobody waits for costs nothing, and a pipeline costs one.
- Waiting for a lock that another connection holds costs that connection's round trips.

Time is virtual, so a slow machine gives the same count. Each function takes the URL of an empty
database, calls `trio.run` itself, and returns the median of several passes over a warm path.
Logging in is not counted.
"""

import contextlib
import functools
import itertools
import statistics
from collections import deque
from unittest import mock
from urllib.parse import urlsplit

import psycopg
import trio
from trio.testing import MockClock, wait_all_tasks_blocked

import actors
from actors.store.claim.claim import finish_and_claim
from actors.worker.lease import Lease
from tests.support.postgres import HOST, with_port

WARM_UP = 6  # Passes that open connections and prepare statements.
PASSES = 7
STEP = 0.01  # Virtual seconds per round trip, in which the client's short pauses run out.
REST = 0.11  # Virtual seconds between passes, in which a worker falls idle.

# For each request of the protocol, the kinds of reply that complete it.
_READY = b"Z"
_LAST_REPLIES = {
    b"P": b"1",  # Parse
    b"B": b"2",  # Bind
    b"C": b"3",  # Close
    b"D": b"Tn",  # Describe
    b"E": b"CIs",  # Execute
    b"S": _READY,  # Sync
    b"Q": _READY,  # Query
}


def in_lockstep(path):
    """Make `count(url, ...)` of `async def path(url, relay, ...)`, which reads `relay.trips`."""

    @functools.wraps(path)
    def count(url, **options):
        async def main():
            async with actors.unwrapped_nursery() as nursery:
                relay = Lockstep(url, monitor, clock)
                result = await path(await nursery.start(relay.serve), relay, **options)
                nursery.cancel_scope.cancel()
            return result

        clock = MockClock()
        with psycopg.connect(url, autocommit=True) as monitor:
            return trio.run(main, clock=clock)

    return count


@actors.task(name="nothing")
async def _nothing() -> None: ...


@in_lockstep
async def enqueue(url, relay):
    """`enqueue` of a plain call."""
    async with actors.open_client(url) as client:
        return await relay.count(lambda: client.enqueue(_nothing.bind()))


@in_lockstep
async def job_to_job(url, relay, limited=False):
    """From one job's start to the next, at one slot. `limited` adds a rate and a cap."""
    starts, done, jobs = [], trio.Event(), WARM_UP + PASSES + 1
    limits = {"rate_limit": "100000/s", "max_concurrent": 10} if limited else {}

    @actors.task(name="note_start", **limits)
    async def note_start() -> None:
        starts.append(relay.trips)
        if len(starts) == jobs:
            done.set()

    async with actors.open_client(url) as client:
        await client.enqueue_many([note_start.bind() for _ in range(jobs)])
        async with actors.open_worker(client, [note_start], concurrency=1):
            await done.wait()
    return _typical([later - earlier for earlier, later in itertools.pairwise(starts)])


@in_lockstep
async def claim_of_a_mix(url, relay, limited=True, slots=10):
    """The most that any claim takes, once under way, over 50 tasks that use every feature."""
    tokens = actors.Limit("tokens", rate="1000000/s", max_concurrent=10**6)
    limits = [
        {"rate_limit": "100000/s"},
        {"max_concurrent": 100},
        {"max_concurrent_per_key": 2, "rate_limit_per_key": "100000/s"},
        {"limits": [tokens]},
        {"ordered": "strict"},
    ]
    policies = {"q0": actors.QueuePolicy(weight=3), "q1": actors.QueuePolicy(ageing=0.1)}
    policies["q2"] = actors.QueuePolicy(order="lifo")
    claims, ran, done = [], set(), trio.Event()

    async def one(n: int) -> None:
        ran.add(actors.current_job().task)

    async def many(rows: list[int]) -> None:
        ran.add(actors.current_job().task)

    def define(n):
        options = {"name": f"task {n}", "queue": f"q{n % 3}"}
        if limited and n % 7 == 6:
            return actors.batch_task(size=2, max_wait=0, **options)(many)
        return actors.task(**options, **(limits[n % 5] if limited else {}))(one)

    async def count(lease, operation, *arguments, **options):
        before = relay.trips
        result = await call(lease, operation, *arguments, **options)
        if operation is finish_and_claim:
            claims.append(relay.trips - before)
            if len(claims) == WARM_UP + 30:
                done.set()
        return result

    tasks, call = list(map(define, range(50))), Lease.call
    calls = [
        task.bind(n).options(
            key=f"k{n // 2}", priority=-(n // 8), cost=dict.fromkeys(task.policy.limits, 7)
        )
        for n in range(24)
        for task in tasks
    ]
    async with actors.open_client(url) as client:
        await client.enqueue_many(calls)
        with mock.patch.object(Lease, "call", count):
            async with actors.open_worker(
                client, tasks, concurrency=slots, queue_policies=policies
            ):
                await done.wait()
                trips = claims[WARM_UP:]
    assert len(ran) > 40
    return max(trips)


@in_lockstep
async def enqueue_to_result(url, relay):
    """From `enqueue` to `result`, on an idle worker of the same client."""

    async def call():
        job = await client.enqueue(_nothing.bind())
        await job.result()

    async with actors.open_client(url) as client, actors.open_worker(client, [_nothing]):
        return await relay.count(call)


def _typical(counts):
    # Now and then a poll is in the path's way, as when a job arrives during an empty claim.
    return statistics.median_high(counts[WARM_UP:])


class Lockstep:
    """The relay. `trips` is the number of times that it has released replies."""

    def __init__(self, url, monitor, clock):
        self.trips = 0
        self._url = url
        self._monitor = monitor
        self._clock = clock
        self._links = []

    async def count(self, call):
        """The round trips that `await call()` takes."""
        counts = []
        for _ in range(WARM_UP + PASSES):
            await trio.sleep(REST)
            before = self.trips
            await call()
            counts.append(self.trips - before)
        return _typical(counts)

    async def serve(self, task_status):
        """Hands back the URL to use, which has no TLS, since the relay reads the stream."""
        [listener] = await trio.open_tcp_listeners(0, host=HOST)
        url = with_port(self._url, listener.socket.getsockname()[1])
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.serve_listeners, self._forward, [listener])
            task_status.started(f"{url}{'&' if '?' in url else '?'}sslmode=disable")
            while True:
                await self._step()

    async def _step(self):
        await self._settle()
        self._clock.jump(STEP)
        await self._settle()
        if replies := [link for link in self._links if link.held]:
            self.trips += 1
            for link in replies:
                link.release()
        else:
            # The client may be waiting for a thread, so its timeouts must not outrun real time.
            await wait_all_tasks_blocked(STEP)

    async def _settle(self):
        """Wait until neither side can go on without the replies that are held."""
        while True:
            await wait_all_tasks_blocked(0.001)
            if all(self._waits_for_lock(link) for link in self._links if link.owed):
                return

    def _waits_for_lock(self, link):
        query = "SELECT cardinality(pg_blocking_pids(%s)) > 0"
        return link.backend and self._monitor.execute(query, [link.backend]).fetchone()[0]

    async def _forward(self, client):
        async def until_closed(pump):
            with contextlib.suppress(trio.BrokenResourceError):
                await pump()
            nursery.cancel_scope.cancel()

        async with await trio.open_tcp_stream(HOST, urlsplit(self._url).port) as server:
            link = _Link(client, server)
            self._links.append(link)
            async with trio.open_nursery() as nursery:
                for pump in (link.forward_requests, link.hold_replies, link.forward_released):
                    nursery.start_soon(until_closed, pump)
            self._links.remove(link)


class _Link:
    """One connection. `owed` has an entry for each request that the server has yet to answer."""

    def __init__(self, client, server):
        self._client = client
        self._server = server
        self._to_release, self._released = trio.open_memory_channel(float("inf"))
        self._logged_in = False
        self.backend = None
        self.owed = deque([_READY])  # Logging in ends as a query does.
        self.held = bytearray()

    def release(self):
        self._to_release.send_nowait(bytes(self.held))
        self.held.clear()

    async def forward_released(self):
        async for data in self._released:
            await self._client.send_all(data)

    async def forward_requests(self):
        async for messages in _messages(self._client):
            self.owed += [_LAST_REPLIES[m[:1]] for m in messages if m[:1] in _LAST_REPLIES]
            await self._server.send_all(b"".join(messages))

    async def hold_replies(self):
        async for messages in _messages(self._server):
            for message in messages:
                self.held += message
                if not self._logged_in:
                    self.release()
                self._note(message[:1], message[5:])

    def _note(self, kind, body):
        if kind == b"K":  # BackendKeyData
            self.backend = int.from_bytes(body[:4])
        if kind in (b"E", _READY):  # After an error, the server skips to the next Sync.
            while self.owed and self.owed[0] != _READY:
                self.owed.popleft()
        if self.owed and kind in self.owed[0]:
            self.owed.popleft()
            self._logged_in = True


async def _messages(stream):
    """The whole messages that each read completes."""
    buffer = bytearray()
    async for data in stream:
        buffer += data
        messages = []
        while len(buffer) >= 5:
            # Start-up messages have no type byte: they begin with their length's high byte, 0.
            start = 1 if buffer[0] else 0
            size = start + int.from_bytes(buffer[start : start + 4])
            if len(buffer) < size:
                break
            messages.append(bytes(buffer[:size]))
            del buffer[:size]
        yield messages
