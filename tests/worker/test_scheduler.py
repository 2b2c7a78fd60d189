"""The scheduler on a real store, with the test in the place of the other actors."""

from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import actors
from actors.model.errors import StoreAway
from actors.model.limiter import Scope
from actors.model.work import Ending, Outcome
from actors.store import workers
from actors.store.claim.claim import conclude, finish_and_claim
from actors.store.claim.outlook import Outlook
from actors.store.claim.request import ClaimRequest
from actors.store.limits.stored import announce
from actors.store.workers import AttemptId
from actors.worker import messages
from actors.worker.lease import Lease
from actors.worker.messages import Allowance, Finished
from actors.worker.scheduler import Scheduler
from actors.worker.settings import Settings
from tests.support.stage import states

INPUTS, OUTPUTS = ["notices", "allowances", "batches", "finished"], ["answers", "commands", "holds"]


class Rig:
    def __init__(self, client, nursery):
        self.client, self._nursery = client, nursery
        self._channels = {name: trio.open_memory_channel(100) for name in INPUTS + OUTPUTS}

    async def start(self, jobs, concurrency, **policy):
        self.task = actors.task(lambda: None, name="task", **policy)
        self.jobs = await self.client.enqueue_many([self.task.bind()] * jobs)
        store, policies = self.client._store, {Scope(task="task"): self.task.policy.shared()}
        self.lease = Lease(store, 15, 1)
        self.lease.begin(await store.write(workers.register, 1e6, {}, policies))
        settings = Settings(concurrency=concurrency)
        self.scheduler = Scheduler(self.lease, {"task": self.task}, settings, Allowance())
        ends = {name: pair[name in INPUTS] for name, pair in self._channels.items()}
        self._nursery.start_soon(partial(self.scheduler.run, **ends))
        return await self.started()

    def post(self, name, message):
        self._channels[name][0].send_nowait(message)

    async def send(self, name, message):
        self.post(name, message)
        await wait_all_tasks_blocked()

    async def finish(self, claims):
        await self.send("batches", [Outcome(each, Ending.COMPLETED, "null") for each in claims])

    async def sent(self, name):
        await wait_all_tasks_blocked()
        channel = self._channels[name][1]
        return [channel.receive_nowait() for _ in range(channel.statistics().current_buffer_used)]

    async def started(self):
        return [claim for command in await self.sent("commands") for claim in command.claims]

    @property
    def has_closed(self):
        return not any(self._channels[x][1].statistics().open_send_channels for x in OUTPUTS)


@pytest.fixture
async def rig(autojump_clock, virtual, nursery):
    return Rig(virtual, nursery)


def ids(claims):
    return [claim.id for claim in claims]


async def test_one_commit_finishes_jobs_and_fills_their_slots(autojump_clock, rig):
    claims = await rig.start(10, concurrency=3)
    assert ids(claims) == [1, 2, 3]
    commits = rig.client.commits
    await rig.finish(claims[:2])
    assert (await rig.sent("answers"), ids(await rig.started())) == ([True], [4, 5])
    assert rig.client.commits == commits + 1
    assert sorted(ids(rig.scheduler.slots.claims)) == [3, 4, 5]


async def test_it_claims_no_more_than_max_in_flight(autojump_clock, rig):
    claims = await rig.start(10, concurrency=5, max_in_flight=2)
    await rig.finish(claims[:1])
    assert (ids(claims), ids(await rig.started())) == ([1, 2], [3])


async def test_news_of_a_job_wakes_it(autojump_clock, rig):
    assert await rig.start(0, concurrency=1) == []
    await rig.client.enqueue(rig.task.bind())
    assert (ids(await rig.started()), trio.current_time()) == ([1], 0)


@pytest.mark.parametrize(
    "narrow", [Allowance(held=frozenset([Scope(task="task")])), Allowance(min_priority=1)]
)
async def test_it_claims_only_what_the_allowance_covers(autojump_clock, rig, narrow):
    [claim] = await rig.start(2, concurrency=1, max_concurrent=5)
    await rig.send("allowances", narrow)
    await rig.finish([claim])
    assert await rig.started() == []
    await rig.send("allowances", Allowance(widened=True))
    assert ids(await rig.started()) == [2]


async def test_it_tells_the_rate_limiter_what_is_held(autojump_clock, rig):
    assert ids(await rig.start(2, concurrency=2, rate_limit="1/m")) == [1]
    assert (await rig.sent("holds"))[-1].seconds == {Scope(task="task"): pytest.approx(60, abs=1)}


@pytest.mark.parametrize("stored", [True, False])
async def test_a_batch_that_fails_keeps_its_slots_until_it_is_finished(
    autojump_clock, rig, monkeypatch, stored
):
    async def fail(*_, **__):
        raise error

    claims, error = await rig.start(2, concurrency=1), StoreAway()
    with monkeypatch.context() as patch:
        patch.setattr(rig.client._store.driver, "transact", fail)
        await rig.finish(claims)
    await trio.sleep(10)
    assert (await rig.sent("answers"), await rig.started()) == ([False], [])
    await rig.send("finished", Finished(claims, stored))
    assert ids(await rig.started()) == [2]
    assert rig.scheduler.unfinished == (set() if stored else {1})


async def test_a_cancel_stops_only_the_attempt_with_that_token(autojump_clock, rig):
    one, two = await rig.start(2, concurrency=2)
    attempts = [AttemptId(1, one.origin.token), AttemptId(2, two.origin.token - 1)]
    await rig.send("notices", messages.Cancelled(frozenset(attempts)))
    [command] = await rig.sent("commands")
    assert (type(command), command.claims) == (messages.Stop, [one])


async def test_jobs_to_run_are_sent_before_a_stop_can_overtake_them(autojump_clock, rig):
    await rig.start(0, concurrency=2)
    token = rig.lease.next_token()
    attempts = frozenset(AttemptId(1, token + n) for n in range(-5, 20))
    await rig.send("notices", messages.Cancelled(attempts))
    await rig.client.enqueue_many([rig.task.bind()] * 2)
    starts = [(ids(each.claims), each.stopped) for each in await rig.sent("commands")]
    assert starts == [([2], False), ([1], True)]


async def test_it_stops_jobs_that_are_superseded(autojump_clock, rig):
    first, _ = await rig.start(2, concurrency=2)
    await rig.send("notices", messages.Superseded([first]))
    assert await rig.sent("commands") == [messages.Stop([first])]


async def test_it_claims_nothing_while_its_lease_is_not_kept(autojump_clock, rig):
    claims = await rig.start(3, concurrency=1)
    rig.lease.is_kept = False
    await rig.finish(claims)
    assert await rig.started() == []
    rig.lease.is_kept = True
    await rig.client.enqueue(rig.task.bind())
    assert ids(await rig.started()) == [2]


async def test_a_job_that_is_left_behind_frees_its_slot_once(autojump_clock, rig):
    [first] = await rig.start(3, concurrency=1)
    await rig.send("notices", messages.LeftBehind(first))
    assert ids(await rig.started()) == [2]
    await rig.finish([first])
    assert await rig.started() == []


@pytest.mark.parametrize("notice", [messages.StopClaiming(), messages.Interrupt()], ids=str)
async def test_told_to_stop_it_sees_its_jobs_through_and_closes(autojump_clock, rig, notice):
    claims = await rig.start(2, concurrency=1)
    await rig.send("notices", notice)
    assert await rig.sent("commands") == [notice] * isinstance(notice, messages.Interrupt)
    assert not rig.has_closed
    await rig.finish(claims)
    assert rig.has_closed
    assert await states(*rig.jobs) == ["completed", "pending"]


async def test_the_jobs_of_a_claim_that_is_rolled_back_are_found_again(client, stage):
    def claim(tx, request, roll_back):
        claimed = yield from finish_and_claim(tx, [], request)
        if roll_back:
            yield []
            raise ZeroDivisionError
        return claimed

    work, store = stage.task(), client._store
    await client.enqueue_many(work.bind("x").options(key=f"{n:02}") for n in range(10))
    token = workers.first_token(await store.write(workers.register, 60, {}, {}))
    request = ClaimRequest(token + 1, 5, ["work"], Outlook())
    conclude(request, await store.write(claim, request, False), 0)
    request = request._replace(token=token + 2, has_news=False)
    with pytest.raises(ZeroDivisionError):
        await store.write(claim, request, True)
    assert ids((await store.write(claim, request, False)).claims) == [6, 7, 8, 9, 10]


async def test_news_of_changed_limits_may_come_between_offer_and_admission(postgres_url, stage):
    def announce_a_change(tx):
        announce(tx, Scope())
        yield []

    free, capped = stage.task("free"), stage.task("capped", max_concurrent=100)
    policies = {Scope(task="capped"): capped.policy.shared()}
    async with actors.open_client(postgres_url) as client:
        store = client._store
        await client.enqueue_many([free.bind("x"), capped.bind("x")] * 10)
        token = workers.first_token(await store.write(workers.register, 60, {}, policies))
        request, taken = ClaimRequest(token, 4, ["free", "capped"], Outlook()), []
        for n in range(1, 10):
            if n == 2:
                await store.write(announce_a_change)
            request = request._replace(token=token + n)
            conclude(request, claimed := await store.write(finish_and_claim, [], request), 0)
            taken += ids(claimed.claims)
    assert sorted(taken) == list(range(1, 21))
