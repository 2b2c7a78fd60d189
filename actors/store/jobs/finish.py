"""Settling: recording how attempts ended. Every write is fenced by the attempt's claim token."""

from collections.abc import Sequence

from actors.model.errors import ConfigError, DuplicateJob
from actors.model.history import Failure
from actors.model.limiter import Limiter
from actors.model.records import EventKind
from actors.model.states import CRASH_LIMIT, Phase, State
from actors.model.work import Claim, Ending, NewJob, Outcome
from actors.store.jobs import progress
from actors.store.jobs.enqueue import Family, enqueue
from actors.store.jobs.transitions import Ended, JobRow, Transitions
from actors.store.limits import Limiters
from actors.store.sql.dialects import Operation, Rows
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_COMPLETE = """
    UPDATE actors_jobs SET state = 'completed', token = NULL, finished_at = :now, result = r.result
    FROM {rows} WHERE actors_jobs.id = {one}r.id{end} AND actors_jobs.token = r.token
    RETURNING actors_jobs.id"""

_REPLACED = Failure("Replaced", "a newer call took over its unique key")
_BUDGET_SPENT = "the retry budget is spent, so this failure is not retried"


def finish(tx: Transaction, outcomes: Sequence[Outcome]) -> Operation[int]:
    """Record the outcomes, and return how many were still the job's to give."""
    completed = [each for each in outcomes if each.ending is Ending.COMPLETED]
    others = [each for each in outcomes if each.ending is not Ending.COMPLETED]
    judged = [each for each in outcomes if each.failure or each.claim.origin.probe]
    transitions, limiters = Transitions(tx), Limiters(tx)
    if judged:
        yield from _open_limiters(limiters, judged)
    yield from transitions.lock_roots({root for each in outcomes if (root := each.claim.root_id)})
    if reports := [(each.claim, each.progress) for each in outcomes if each.progress]:
        yield from progress.store(tx, reports)

    done = yield from _complete(tx, transitions, completed)
    ids = [each.claim.id for each in others]
    job_rows = {
        job_row.id: job_row for job_row in (yield from transitions.load(ids, roots_locked=True))
    }
    current = [
        (job_row, each)
        for each in others
        if (job_row := job_rows.get(each.claim.id)) and job_row.token == each.claim.origin.token
    ]
    for each in judged:
        if each.claim.id in done:
            _judge(limiters, each, healthy=True)
    for job_row, outcome in current:
        tx.settled[outcome.claim.origin.token] += 1
        _apply(transitions, limiters, job_row, outcome)
    yield from _spawn(transitions, [pair for pair in current if pair[0].state == State.WAITING])
    yield from transitions.conclude()
    yield from limiters.save()
    if judged or any(each.claim.origin.limited for each in outcomes):
        tx.wakeups.add(Topic.READY)  # Another worker may be waiting for the cap or the breaker.
    return len(done) + len(current)


def _open_limiters(limiters: Limiters, outcomes: list[Outcome]) -> Operation[None]:
    origins = [each.claim.origin for each in outcomes]
    pausing = [each.claim.origin.task for each in outcomes if each.pause]
    yield from limiters.open({(each.queue, each.task) for each in origins}, also_lock=pausing)
    for task in {each.task for each in origins}:
        if task in pausing or limiters.policy(task=task).per_key:
            yield from limiters.open_keys(task, {each.key for each in origins if each.task == task})


def _complete(
    tx: Transaction, transitions: Transitions, outcomes: list[Outcome]
) -> Operation[set[int]]:
    """Most attempts just return, and need no look at their row first."""
    if not outcomes:
        return set()
    claims = [each.claim for each in outcomes]
    rows = Rows(
        len(claims),
        id=[each.id for each in claims],
        token=[each.origin.token for each in claims],
        result=[each.result for each in outcomes],
    )
    done = {job for (job,) in (yield _COMPLETE, {"rows": rows, "now": tx.now})}
    if len(done) < len(claims):
        claims = list({each.id: each for each in claims if each.id in done}.values())
    _count_completed(tx, claims)
    state = State.COMPLETED
    children: list[Ended] = [(c.id, state, c.parent_id, c.optional) for c in claims if c.parent_id]
    transitions.announce(done, state, children)
    if EventKind.COMPLETED in tx.wanted:
        for each in claims:
            tx.record(EventKind.COMPLETED, each.id, each.origin)
    return done


def _count_completed(tx: Transaction, claims: list[Claim]) -> None:
    start = 0
    for end, each in enumerate(claims, 1):
        if end == len(claims) or claims[end].origin is not each.origin:
            tx.count(each.origin, "running", "completed", end - start)
            tx.settled[each.origin.token] += end - start
            start = end


def _judge(limiters: Limiters, outcome: Outcome, *, healthy: bool | None) -> list[Limiter]:
    origin = outcome.claim.origin
    found = limiters.of_lane(origin.queue, origin.task)
    if origin.key:
        found += limiters.of_key(origin.queue, origin.task, origin.key)
    for limiter in found:
        limiter.judge(outcome.claim.id, healthy=healthy)
    return found


def _apply(transitions: Transitions, limiters: Limiters, job_row: JobRow, outcome: Outcome) -> None:
    tx, ending = transitions.tx, outcome.ending
    if ending is Ending.FAILED:
        _record_failure(transitions, limiters, job_row, outcome)
        return
    if outcome.claim.origin.probe:
        _judge(limiters, outcome, healthy=True if outcome.spawn else None)
    if ending is Ending.ABORTED:
        transitions.close(job_row)
    elif outcome.spawn:
        job_row.result = outcome.result
        job_row.phase, job_row.failures, job_row.crashes = Phase.FINALIZE.value, 0, 0
        job_row.has_finalize, job_row.has_abort = map(int, outcome.spawn[1:])
        if job_row.verdict or outcome.failure:
            transitions.fail(job_row, State.DEAD, outcome.failure)
        else:
            transitions.move(job_row, State.WAITING)
    elif put_back(transitions, job_row, outcome.delay) and ending is Ending.SNOOZED:
        tx.record(EventKind.SNOOZED, job_row.id, job_row)


def _may_run_again(transitions: Transitions, job_row: JobRow) -> bool:
    """False, and the job is ended, if it was cancelled or replaced while it ran."""
    if job_row.phase == Phase.ABORT:
        return True
    if job_row.verdict or (
        job_row.superseded and job_row.phase == Phase.RUN and not job_row.parent_id
    ):
        transitions.fail(job_row, State.CANCELLED, _REPLACED)
        return False
    return True


def put_back(transitions: Transitions, job_row: JobRow, delay: float | None = None) -> bool:
    """Return a running job to its queue with no attempt spent."""
    if again := _may_run_again(transitions, job_row):
        transitions.requeue(job_row, delay or 0.0)
    return again


def record_crash(transitions: Transitions, job_row: JobRow) -> None:
    job_row.crashes += 1
    if job_row.crashes < CRASH_LIMIT:
        put_back(transitions, job_row)
    else:
        message = f"its worker died or stalled {job_row.crashes} times while running it"
        transitions.note(job_row, Failure("WorkerLost", message))
        transitions.fail(job_row, State.DEAD)


def _record_failure(
    transitions: Transitions, limiters: Limiters, job_row: JobRow, outcome: Outcome
) -> None:
    assert outcome.failure
    job_row.failures += 1
    transitions.note(job_row, outcome.failure)
    found = _judge(limiters, outcome, healthy=False if outcome.unhealthy else None)
    if outcome.pause:
        scope, seconds = outcome.pause
        limiters.limiter(scope).hold(transitions.tx.now + seconds)
    if not _may_run_again(transitions, job_row):
        return
    # Cleaning up after a job must not depend on how well its task is doing.
    budgets = [] if job_row.phase == Phase.ABORT else found
    if outcome.delay is None:
        transitions.fail(job_row, State.DEAD)
    elif budgets and not all(limiter.can_retry() for limiter in budgets):
        reason = Failure("RetryBudgetSpent", f"{_BUDGET_SPENT}: {outcome.failure}")
        transitions.fail(job_row, State.DEAD, reason)
    else:
        for limiter in budgets:
            limiter.spend_retry()
        transitions.requeue(job_row, outcome.delay)
        if EventKind.RETRYING in transitions.tx.wanted:
            transitions.tx.record(
                EventKind.RETRYING, job_row.id, job_row, error=str(outcome.failure)
            )


def _spawn(transitions: Transitions, parents: list[tuple[JobRow, Outcome]]) -> Operation[None]:
    """Store the children of parents that have begun to wait."""
    plain: list[tuple[JobRow, list[NewJob]]] = []
    for job_row, outcome in parents:
        assert outcome.spawn
        children = outcome.spawn.children
        if any(needs or placement.unique_key for placement, _, needs in children):
            try:
                yield from _store_children(transitions, [(job_row, children)])
            except (ConfigError, DuplicateJob) as error:  # Raised before anything is written.
                transitions.fail(job_row, State.DEAD, Failure(type(error).__name__, str(error)))
        else:
            plain.append((job_row, children))
    yield from _store_children(transitions, plain)


def _store_children(
    transitions: Transitions, parents: list[tuple[JobRow, list[NewJob]]]
) -> Operation[None]:
    jobs = [job for _, children in parents for job in children]
    family = Family(
        [job_row.id for job_row, children in parents for _ in children],
        [job_row.root_id or job_row.id for job_row, children in parents for _ in children],
    )
    ids = (yield from enqueue(transitions.tx, jobs, None, family)) if jobs else []
    start = 0
    for job_row, children in parents:
        stored = [each for each in ids[start : start + len(children)] if each > 0]
        start += len(children)
        job_row.first_child = min(stored, default=None)
        job_row.children = job_row.children_left = len(stored)
        job_row.children_failed = 0
        transitions.tx.record(EventKind.WAITING, job_row.id, job_row)
        if not stored:
            transitions.gather(job_row)
