"""Finishing: recording how attempts ended. Every write is fenced by the attempt's claim token.

An attempt that returned is one `UPDATE ... WHERE token = ...`, with no look at its row. Any other
ending loads the row into `Transitions`, which decides between a retry, a wait for children and an
end. Either way `Transitions.conclude` then tells parents and dependents.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter

from actors.model.errors import ConfigError, DuplicateJob
from actors.model.history import Failure
from actors.model.limiter import Limiter, Scope
from actors.model.records import EventKind
from actors.model.states import CRASH_LIMIT, Phase, State
from actors.model.work import (
    BATCH_BYTES,
    NOTHING_UNUSUAL,
    UNUSUAL,
    Claim,
    DuplicateId,
    Ending,
    NewJob,
    Outcome,
    Spawn,
    one_for_each_job,
)
from actors.store.jobs import newer_code, reports
from actors.store.jobs.children import can_be_refused, enqueue_children
from actors.store.jobs.transitions import EndedChild, JobRow, Transitions
from actors.store.journal import changes, rewinding, steps
from actors.store.limits import reading
from actors.store.limits.limiters import Limiters
from actors.store.sql.operation import Operation, chunks_by_size, reads_clock_itself
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic
from actors.store.workflows import completion, waits

_COMPLETE = """
    UPDATE actors_jobs SET state = 'completed', token = NULL, finished_at = {now}, result = r.result
    FROM {rows} WHERE actors_jobs.id = {one}r.id{end} AND actors_jobs.token = r.token
        AND coalesce(children_left, 0) = 0"""
_UNFINISHED_CHILDREN = """
    SELECT id FROM actors_jobs INDEXED BY actors_children
    WHERE parent_id IN :ids AND finished_at IS NULL"""
_RESTORE_EXPIRIES = """
    UPDATE actors_jobs SET expires_at = start_by, started_at = NULL
    WHERE id IN :ids AND state IN ('pending', 'scheduled') AND start_by IS NOT NULL"""

_GOOD_ENDINGS = Ending.COMPLETED, Ending.SPAWNED, Ending.SUSPENDED, Ending.RESTARTED
_REPLACED = Failure("Replaced", "a newer call took over its unique key")
_UNRUN = Ending.UNSTARTED, Ending.TOO_NEW
_BUDGET_SPENT = "the retry budget is spent, so this failure is not retried"
_lane = attrgetter("queue", "task")


@reads_clock_itself
def finish(tx: Transaction, outcomes: Sequence[Outcome]) -> Operation[int]:
    """Record the outcomes, and return how many were still the job's to give."""
    transitions, limiters = Transitions(tx), Limiters()
    outcomes = one_for_each_job(outcomes)
    # Most outcomes have nothing but a result, so one pass sets the rest apart.
    unusual = [
        x for x in outcomes if x.report or x[UNUSUAL] != NOTHING_UNUSUAL or x.claim.origin.probe
    ]
    if for_limiters := [x for x in unusual if x.failure or x.claim.origin.probe or x.costs]:
        pausing = {scope for each in for_limiters if each.pause for scope in each.pause.scopes}
        limiters = yield from reading.lock_for_claims(tx, [x.claim for x in for_limiters], pausing)
    transitions.lock_roots({root for each in outcomes if (root := each.claim.root_id)})
    if used_complete_on := [each for each in unusual if each.may_be_locked]:
        yield from completion.refuse_to_wait_for(tx, [each.claim.id for each in used_complete_on])
    if reported := [each.report for each in unusual if each.report]:
        yield from reports.store(tx, reported, limiters)
    if unstored := {
        (each.claim.id, each.claim.origin.token): each.run_end.changes
        for each in unusual
        if each.run_end and each.run_end.changes
    }:
        held = yield from changes.still_held(tx, unstored.keys())
        changes.store(tx, [(attempt[0], unstored[attempt]) for attempt in held])

    # `_complete` expects its jobs to be running still, and after `complete_on` few are.
    returned = [x for x in outcomes if x.ending is Ending.COMPLETED and not x.may_be_locked]
    completed: list[Outcome] = []
    # The results of one call of a batch task may be more than a statement should carry.
    for some in chunks_by_size(returned, [len(x.result or "") for x in returned], BATCH_BYTES):
        completed += yield from _complete(transitions, some)
    if for_limiters:
        for each in (*completed, *used_complete_on):
            if each.claim.origin.probe and each.ending is Ending.COMPLETED:
                _tell_breakers(limiters, each, healthy=True)
    others: list[Outcome] = []
    if len(completed) < len(outcomes):
        done = {each.claim for each in completed}
        others = [each for each in outcomes if each.claim not in done]
        others = yield from _finish_others(transitions, limiters, others)

    yield from transitions.conclude()
    restore_expiries(tx, [each.claim for each in others if each.ending in _UNRUN])
    reading.save(tx, limiters)
    freed = {x.key for each in outcomes if (x := each.claim.origin).capped or x.probe}
    if for_limiters or freed:
        tx.freed_keys |= freed - {""}
        tx.wakeups.add(Topic.READY)  # Another worker may be waiting for the cap or the breaker.
    return len(completed) + len(others)


def _complete(
    transitions: Transitions, outcomes: Sequence[Outcome]
) -> Operation[Sequence[Outcome]]:
    """Returns those whose attempts still held their jobs, and had no child left running."""
    tx, claims = transitions.tx, [each.claim for each in outcomes]
    ids, origins = [each.id for each in claims], [each.origin for each in claims]
    tokens, results = [each.token for each in origins], [each.result for each in outcomes]
    rows = Rows(len(ids), id=ids, token=tokens, result=results)
    parameters = {"rows": rows, "now": tx.now_if_known}
    if (fewer := (yield from tx.expect_to_change(_COMPLETE, parameters, len(claims)))) is not None:
        # One worker can hold two attempts at a job. Only the later can have been current.
        done = {job for (job,) in fewer}
        by_age = sorted(outcomes, key=lambda each: each.claim.origin.token)
        outcomes = list({each.claim.id: each for each in by_age if each.claim.id in done}.values())
        claims = [each.claim for each in outcomes]
        ids, origins = [each.id for each in claims], [each.origin for each in claims]

    if origins and origins.count(origins[0]) == len(origins):  # They were claimed together.
        tx.move(origins[0], "running", "completed", len(origins))
    else:
        for (queue, task), jobs in Counter(map(_lane, origins)).items():
            tx.move(Scope(queue, task), "running", "completed", jobs)
    children = [
        EndedChild(c.id, "completed", c.parent_id, c.optional) for c in claims if c.parent_id
    ]
    transitions.pass_on_end(ids, State.COMPLETED, children)
    tx.completed += outcomes
    if EventKind.COMPLETED in tx.wanted_events:
        for each in claims:
            tx.record(EventKind.COMPLETED, each.id, each.origin)
    return outcomes


def _finish_others(
    transitions: Transitions, limiters: Limiters, outcomes: list[Outcome]
) -> Operation[list[Outcome]]:
    """Returns those whose attempts still held their jobs."""
    loaded = yield from transitions.load([each.claim.id for each in outcomes], roots_locked=True)
    jobs = {job.id: job for job in loaded}
    current = [
        (job, each)
        for each in outcomes
        if (job := jobs.get(each.claim.id)) and job.token == each.claim.origin.token
    ]
    paid_for: set[int] = set()
    for job, outcome in current:
        if outcome.ending is Ending.FAILED:
            _record_failure(transitions, limiters, job, outcome, paid_for)
        else:
            _record_other_ending(transitions, limiters, job, outcome)
    if refused := [
        (job, outcome)
        for job, outcome in current
        if outcome.ending is Ending.TOO_NEW and job.state == State.RUNNING
    ]:
        yield from newer_code.wait_or_give_up(transitions, refused)
    parents = [
        (job, outcome.spawn.children if outcome.spawn else [])
        for job, outcome in current
        if job.state == State.WAITING and not job.final_state
    ]
    if suspending := [
        (job, outcome.run_end.waits)
        for job, outcome in current
        if outcome.ending is Ending.SUSPENDED and outcome.run_end and job.state == State.RUNNING
    ]:
        yield from waits.suspend(transitions, suspending)
    # Last, since it may cancel other jobs of this batch, whose own outcomes must be in place.
    yield from _spawn(transitions, parents)
    return [outcome for _, outcome in current]


def _tell_breakers(limiters: Limiters, outcome: Outcome, *, healthy: bool | None) -> list[Limiter]:
    """Returns all the limiters of the outcome's job."""
    origin = outcome.claim.origin
    own = limiters.of_lane(origin.queue, origin.task)
    if origin.key:
        own += limiters.of_key(origin.queue, origin.task, origin.key)
    for limiter in own:
        limiter.judge(origin.leader or outcome.claim.id, healthy=healthy)
    return own


def _record_failure(
    transitions: Transitions, limiters: Limiters, job: JobRow, outcome: Outcome, paid_for: set[int]
) -> None:
    """The jobs of a batch spend one retry of a budget together. `paid_for` has their leaders."""
    assert outcome.failure
    tx = transitions.tx
    job.failures += 1
    transitions.add_error(job, outcome.failure)
    own = _tell_breakers(limiters, outcome, healthy=False if outcome.unhealthy else None)
    if outcome.pause:
        for scope in outcome.pause.scopes:
            limiters.limiter(scope).hold(tx.now + outcome.pause.seconds)
    if not _may_run_again(transitions, job):
        return
    # Cleaning up after a job must not depend on how well its task is doing.
    leader = outcome.claim.origin.leader
    budgets = [] if job.phase == Phase.ABORT or leader in paid_for else own
    if outcome.delay is None:
        steps.blame(tx, job.id, outcome.run_end.blamed if outcome.run_end else {})
        transitions.fail(job, State.DEAD)
    elif budgets and not all(limiter.can_retry() for limiter in budgets):
        reason = Failure("RetryBudgetSpent", f"{_BUDGET_SPENT}: {outcome.failure}")
        transitions.fail(job, State.DEAD, reason)
    else:
        for limiter in budgets:
            limiter.spend_retry()
        if leader and budgets:
            paid_for.add(leader)
        transitions.requeue(job, outcome.delay)
        if EventKind.RETRYING in tx.wanted_events:
            tx.record(EventKind.RETRYING, job.id, job, error=str(outcome.failure))


def _record_other_ending(
    transitions: Transitions, limiters: Limiters, job: JobRow, outcome: Outcome
) -> None:
    if outcome.claim.origin.probe:
        went_well = outcome.ending in _GOOD_ENDINGS
        _tell_breakers(limiters, outcome, healthy=went_well or None)
    if outcome.ending is Ending.ABORTED:
        transitions.carry_out_end(job)
    elif outcome.ending is Ending.CRASHED:
        record_crash(transitions, job, "its process died", is_guilty=job.crashes + 1 >= CRASH_LIMIT)
    elif outcome.ending is Ending.SUSPENDED:  # The batch's workflows are suspended together, later.
        if job.final_state:
            transitions.fail(job, State.CANCELLED)
    elif outcome.ending is Ending.COMPLETED and not job.children_left:
        job.result = outcome.result
        transitions.complete(job)
    elif outcome.ending in (Ending.COMPLETED, Ending.SPAWNED):
        spawn = outcome.spawn or Spawn([], has_finalize=False, has_abort=False)
        job.result = outcome.result
        job.phase, job.failures, job.crashes = Phase.FINALIZE.value, 0, 0
        job.has_finalize, job.has_abort_function = int(spawn.has_finalize), int(spawn.has_abort)
        if job.final_state or outcome.failure:
            transitions.fail(job, State.DEAD, outcome.failure)
        else:
            transitions.move(job, State.WAITING)
    elif outcome.ending is Ending.RESTARTED:
        if put_back(transitions, job, outcome.delay):
            job.crashes = 0
            rewinding.restart(transitions.tx, outcome.claim, outcome.result or "")
    elif outcome.ending is Ending.TOO_NEW:  # Those that go on waiting are seen to together, later.
        _may_run_again(transitions, job)
    elif outcome.ending in (Ending.RELEASED, Ending.UNSTARTED):
        hand_back(transitions, job)
    elif put_back(transitions, job, outcome.delay):  # It has snoozed.
        transitions.tx.record(EventKind.SNOOZED, job.id, job)


def _may_run_again(transitions: Transitions, job: JobRow) -> bool:
    """False, and the job is ended, if it was cancelled or replaced while it ran."""
    if job.phase == Phase.ABORT:
        return True
    if job.final_state or (job.is_replaced and job.phase == Phase.RUN and not job.parent_id):
        transitions.fail(job, State.CANCELLED, _REPLACED)
        return False
    return True


def hand_back(transitions: Transitions, job: JobRow) -> None:
    """Return a running job to its queue with no attempt spent, and with what ageing gave it."""
    if _may_run_again(transitions, job):
        job.run_at = min(job.run_at, transitions.tx.now)  # The clock may have stepped back.
        transitions.release(job)


def restore_expiries(tx: Transaction, jobs: Iterable[JobRow | Claim]) -> None:
    """For jobs that were handed back unrun. Call this after `Transitions.conclude`."""
    if ids := [job.id for job in jobs]:
        tx.defer(_RESTORE_EXPIRIES, {"ids": ids})
        tx.wakeups.add(Topic.TIMER)


def put_back(transitions: Transitions, job: JobRow, delay: float | None = None) -> bool:
    """Return a running job to its queue with no attempt spent. False if it ended instead."""
    if again := _may_run_again(transitions, job):
        transitions.requeue(job, delay or 0.0)
    return again


def record_crash(transitions: Transitions, job: JobRow, cause: str, *, is_guilty: bool) -> None:
    job.crashes += 1
    if not is_guilty:
        put_back(transitions, job)
    else:
        message = f"{cause} {job.crashes} times while running it"
        transitions.add_error(job, Failure("WorkerLost", message))
        transitions.fail(job, State.DEAD)


def _spawn(transitions: Transitions, parents: list[tuple[JobRow, list[NewJob]]]) -> Operation[None]:
    """Store the children of parents that have begun to wait."""
    # Any that they have already were called, and have lost a race or been dropped from the code.
    unwanted = []
    if callers := [parent.id for parent, _ in parents if parent.children_left]:
        unwanted = [each for (each,) in (yield _UNFINISHED_CHILDREN, {"ids": callers})]
    never_refused = []
    for parent, children in parents:
        if not can_be_refused(children):
            never_refused.append((parent, children))
            continue
        try:
            yield from _store_children(transitions, [(parent, children)])
        except (ConfigError, DuplicateJob) as error:  # Raised before anything is written.
            transitions.fail(parent, State.DEAD, Failure(type(error).__name__, str(error)))
    yield from _store_children(transitions, never_refused)
    if unwanted:  # Only now, since some may be among these parents.
        yield from transitions.cancel_children(unwanted)


def _store_children(
    transitions: Transitions, parents: list[tuple[JobRow, list[NewJob]]]
) -> Operation[None]:
    by_parent = yield from enqueue_children(transitions, parents)
    for (parent, _), ids in zip(parents, by_parent, strict=True):
        stored = [each for each in ids if not isinstance(each, DuplicateId)]
        parent.first_child = min(stored, default=None)
        parent.children, parent.children_failed = len(stored), 0
        transitions.tx.record(EventKind.WAITING, parent.id, parent)
        if not parent.children_left:
            transitions.stop_waiting(parent)
