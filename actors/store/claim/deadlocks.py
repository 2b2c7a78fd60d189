"""Finding handlers that wait for each other's jobs for ever.

A handler that awaits a job lends it a slot, but not its place under a cap. With
`max_concurrent=1`, a job that awaits another of its own task would wait for ever. Each worker's
heartbeat says what its handlers await, so any worker can see such a cycle, wherever its parts run.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from actors.model.limit import read_costs
from actors.model.limiter import Limiter, Scope
from actors.model.states import State
from actors.store import workers
from actors.store.claim.awaited import find_needed
from actors.store.claim.by_id import Unfinished, read_unfinished
from actors.store.limits import reading
from actors.store.limits.limiters import Limiters
from actors.store.limits.policies import Policies
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.store.workers import LiveWorker, Waits, worker_of


class Deadlock(NamedTuple):
    waiter: int
    awaited: int
    cause: str


class _Obstacle(NamedTuple):
    """Why a job cannot end for as long as `enough` of these waiting jobs go on waiting."""

    waiters: Collection[int]
    enough: int
    cause: str
    is_cap: bool = True


def find_deadlocks(
    tx: Transaction, worker_id: int, own: Waits, known: Policies
) -> Operation[list[Deadlock]]:
    """Those of this worker's waits that can never end, unless one of the waiters gives up."""
    live = yield from workers.find_live(tx)
    live = [each._replace(waits=own) if each.id == worker_id else each for each in live]
    awaits = {waiter: jobs for each in live for waiter, jobs in each.waits.awaited.items()}
    found = yield from read_unfinished(awaits.keys())
    waiters = {job.id: job for job in found.values() if job.state == State.RUNNING}
    needed = yield from find_needed({job for waiter in waiters for job in awaits[waiter]}, {})
    keys = {job.key for jobs in needed.values() for job in jobs} - {""}
    limiters = yield from reading.read(tx, known, keys)

    obstacles = {
        awaited: [each for job in jobs for each in _obstacles(job, waiters, limiters, live)]
        for awaited, jobs in needed.items()
    }
    # Strike off waiters that can go on, and those that hold nobody up, until none is left to.
    stuck = set(waiters)
    while True:
        lasting = [
            (waiter, awaited, obstacle)
            for waiter in stuck
            for awaited in awaits[waiter]
            for obstacle in obstacles[awaited]
            if len(stuck.intersection(obstacle.waiters)) >= obstacle.enough
        ]
        in_the_way = {waiter for _, _, obstacle in lasting for waiter in obstacle.waiters}
        still_stuck = {waiter for waiter, _, _ in lasting} & in_the_way
        if still_stuck == stuck:
            break
        stuck = still_stuck
    # Once the waits at a cap have been broken, those that are lined up behind them can end.
    at_caps = [(waiter, awaited, each) for waiter, awaited, each in lasting if each.is_cap]
    return [
        Deadlock(waiter, awaited, obstacle.cause)
        for waiter, awaited, obstacle in at_caps or lasting
        if waiter in own.awaited
    ]


def _cost(job: Unfinished, limit: str) -> int:
    return read_costs(job.costs).get(limit, 1)


def _is_under(job: Unfinished, limiter: Limiter, limiters: Limiters) -> bool:
    queue, task, key = limiter.scope
    wide = limiters.policies.rules(job.queue, job.task).wide
    return Scope(queue, task) in wide and key in ("", job.key)


def _option_of(scope: Scope) -> str:
    """Where the user has set a scope's cap."""
    if scope.is_named:
        return f"limit {scope.limit!r} with max_concurrent"
    if scope.queue:
        return "its queue's max_concurrent"
    return "max_concurrent_per_key" if scope.key else "max_concurrent"


def _obstacles(
    job: Unfinished, waiters: Mapping[int, Unfinished], limiters: Limiters, live: list[LiveWorker]
) -> Iterator[_Obstacle]:
    if job.state == State.RUNNING:
        yield _Obstacle([job.id], 1, f"job {job.id} is itself waiting for this one", is_cap=False)
        return

    def cap(most: int, option: str, holders: list[Unfinished]) -> _Obstacle:
        cause = f"job {job.id} is held by {option}={most}, which only waiting jobs take up"
        return _Obstacle([each.id for each in holders], most, cause)

    lane = job.queue, job.task
    for limiter in limiters.of_lane(*lane) + limiters.of_key(*lane, job.key):
        holders = [each for each in waiters.values() if _is_under(each, limiter, limiters)]
        most = limiter.limits.cap
        if most and sum(_cost(each, limiter.name) for each in (job, *holders)) > most:
            obstacle = cap(most, _option_of(Scope(*limiter.scope)), holders)
            yield obstacle._replace(enough=max(len(holders), 1)) if limiter.name else obstacle

    policies = limiters.policies
    task = policies.own_name(job.task)
    of_task = [each for each in waiters.values() if policies.own_name(each.task) == task]
    if policies.of(task=job.task).ordered:
        earlier = [each.id for each in of_task if each.key == job.key]
        yield _Obstacle(earlier, 1, f"job {job.id} is ordered behind a job that is waiting")

    # A cap of each worker's own is in the way only if that of every worker is full.
    able = [each for each in live if each.serves(job.queue, job.task)]
    local_caps = [each.waits.max_in_flight.get(job.task, 0) for each in able]
    if able and all(local_caps):
        there = {each.id for each in able}
        holders = [each for each in of_task if worker_of(each.token or 0) in there]
        yield cap(min(local_caps), "max_in_flight", holders)._replace(enough=sum(local_caps))
