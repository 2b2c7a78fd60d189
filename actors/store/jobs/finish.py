"""Settling: recording how attempts ended. Every write is fenced by the attempt's claim token."""

from collections.abc import Sequence

from actors.model.errors import ConfigError, DuplicateJob
from actors.model.history import Failure
from actors.model.limiter import Gate
from actors.model.records import EventKind
from actors.model.states import CRASH_LIMIT, Phase, State
from actors.model.work import Claim, Ending, NewJob, Outcome
from actors.store.jobs import progress
from actors.store.jobs.enqueue import Family, enqueue
from actors.store.jobs.transitions import Ended, Ledger, Node
from actors.store.limits import Gates
from actors.store.sql.dialects import Operation, Rows
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_COMPLETE = """
    UPDATE actors_jobs SET state = 'completed', token = NULL, finished_at = :now, result = r.result
    FROM {rows} WHERE actors_jobs.id = {one}r.id{end} AND actors_jobs.token = r.token
    RETURNING actors_jobs.id"""

_REPLACED = Failure("Replaced", "a newer call took over its unique key")
_BUDGET_SPENT = "the retry budget is spent, so this failure is not retried"


def settle(tx: Transaction, outcomes: Sequence[Outcome]) -> Operation[int]:
    """Record the outcomes, and return how many were still the job's to give."""
    completed = [each for each in outcomes if each.ending is Ending.COMPLETED]
    others = [each for each in outcomes if each.ending is not Ending.COMPLETED]
    judged = [each for each in outcomes if each.failure or each.claim.origin.probe]
    ledger, gates = Ledger(tx), Gates(tx)
    if judged:
        yield from _open_gates(gates, judged)
    yield from ledger.lock_roots({root for each in outcomes if (root := each.claim.root_id)})
    if reports := [(each.claim, each.progress) for each in outcomes if each.progress]:
        yield from progress.store(tx, reports)

    done = yield from _complete(tx, ledger, completed)
    ids = [each.claim.id for each in others]
    nodes = {node.id: node for node in (yield from ledger.load(ids, roots_locked=True))}
    current = [
        (node, each)
        for each in others
        if (node := nodes.get(each.claim.id)) and node.token == each.claim.origin.token
    ]
    for each in judged:
        if each.claim.id in done:
            _judge(gates, each, healthy=True)
    for node, outcome in current:
        tx.settled[outcome.claim.origin.token] += 1
        _apply(ledger, gates, node, outcome)
    yield from _spawn(ledger, [pair for pair in current if pair[0].state == State.WAITING])
    yield from ledger.conclude()
    yield from gates.save()
    if judged or any(each.claim.origin.limited for each in outcomes):
        tx.hints.add(Topic.READY)  # Another worker may be waiting for the cap or the breaker.
    return len(done) + len(current)


def _open_gates(gates: Gates, outcomes: list[Outcome]) -> Operation[None]:
    origins = [each.claim.origin for each in outcomes]
    pausing = [each.claim.origin.task for each in outcomes if each.pause]
    yield from gates.open({(each.queue, each.task) for each in origins}, also_lock=pausing)
    for task in {each.task for each in origins}:
        if task in pausing or gates.policy(task=task).per_key:
            yield from gates.open_keys(task, {each.key for each in origins if each.task == task})


def _complete(tx: Transaction, ledger: Ledger, outcomes: list[Outcome]) -> Operation[set[int]]:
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
    ledger.announce(done, state, children)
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


def _judge(gates: Gates, outcome: Outcome, *, healthy: bool | None) -> list[Gate]:
    origin = outcome.claim.origin
    found = gates.of_line(origin.queue, origin.task)
    if origin.key:
        found += gates.of_key(origin.queue, origin.task, origin.key)
    for gate in found:
        gate.judge(outcome.claim.id, healthy=healthy)
    return found


def _apply(ledger: Ledger, gates: Gates, node: Node, outcome: Outcome) -> None:
    tx, ending = ledger.tx, outcome.ending
    if ending is Ending.FAILED:
        _record_failure(ledger, gates, node, outcome)
        return
    if outcome.claim.origin.probe:
        _judge(gates, outcome, healthy=True if outcome.spawn else None)
    if ending is Ending.ABORTED:
        ledger.close(node)
    elif outcome.spawn:
        node.result = outcome.result
        node.phase, node.failures, node.crashes = Phase.FINALIZE.value, 0, 0
        node.has_finalize, node.has_abort = map(int, outcome.spawn[1:])
        if node.verdict or outcome.failure:
            ledger.fail(node, State.DEAD, outcome.failure)
        else:
            ledger.move(node, State.WAITING)
    elif put_back(ledger, node, outcome.delay) and ending is Ending.SNOOZED:
        tx.record(EventKind.SNOOZED, node.id, node)


def _may_run_again(ledger: Ledger, node: Node) -> bool:
    """False, and the job is ended, if it was cancelled or replaced while it ran."""
    if node.phase == Phase.ABORT:
        return True
    if node.verdict or (node.superseded and node.phase == Phase.RUN and not node.parent_id):
        ledger.fail(node, State.CANCELLED, _REPLACED)
        return False
    return True


def put_back(ledger: Ledger, node: Node, delay: float | None = None) -> bool:
    """Return a running job to its queue with no attempt spent."""
    if again := _may_run_again(ledger, node):
        ledger.requeue(node, delay or 0.0)
    return again


def record_crash(ledger: Ledger, node: Node) -> None:
    node.crashes += 1
    if node.crashes < CRASH_LIMIT:
        put_back(ledger, node)
    else:
        message = f"its worker died or stalled {node.crashes} times while running it"
        ledger.note(node, Failure("WorkerLost", message))
        ledger.fail(node, State.DEAD)


def _record_failure(ledger: Ledger, gates: Gates, node: Node, outcome: Outcome) -> None:
    assert outcome.failure
    node.failures += 1
    ledger.note(node, outcome.failure)
    found = _judge(gates, outcome, healthy=False if outcome.unhealthy else None)
    if outcome.pause:
        scope, seconds = outcome.pause
        gates.gate(scope).hold(ledger.tx.now + seconds)
    if not _may_run_again(ledger, node):
        return
    # Cleaning up after a job must not depend on how well its task is doing.
    budgets = [] if node.phase == Phase.ABORT else found
    if outcome.delay is None:
        ledger.fail(node, State.DEAD)
    elif budgets and not all(gate.can_retry() for gate in budgets):
        reason = Failure("RetryBudgetSpent", f"{_BUDGET_SPENT}: {outcome.failure}")
        ledger.fail(node, State.DEAD, reason)
    else:
        for gate in budgets:
            gate.spend_retry()
        ledger.requeue(node, outcome.delay)
        if EventKind.RETRYING in ledger.tx.wanted:
            ledger.tx.record(EventKind.RETRYING, node.id, node, error=str(outcome.failure))


def _spawn(ledger: Ledger, parents: list[tuple[Node, Outcome]]) -> Operation[None]:
    """Store the children of parents that have begun to wait."""
    plain: list[tuple[Node, list[NewJob]]] = []
    for node, outcome in parents:
        assert outcome.spawn
        children = outcome.spawn.children
        if any(needs or placement.unique_key for placement, _, needs in children):
            try:
                yield from _store_children(ledger, [(node, children)])
            except (ConfigError, DuplicateJob) as error:  # Raised before anything is written.
                ledger.fail(node, State.DEAD, Failure(type(error).__name__, str(error)))
        else:
            plain.append((node, children))
    yield from _store_children(ledger, plain)


def _store_children(ledger: Ledger, parents: list[tuple[Node, list[NewJob]]]) -> Operation[None]:
    jobs = [job for _, children in parents for job in children]
    family = Family(
        [node.id for node, children in parents for _ in children],
        [node.root_id or node.id for node, children in parents for _ in children],
    )
    ids = (yield from enqueue(ledger.tx, jobs, None, family)) if jobs else []
    start = 0
    for node, children in parents:
        stored = [each for each in ids[start : start + len(children)] if each > 0]
        start += len(children)
        node.first_child = min(stored, default=None)
        node.children = node.children_left = len(stored)
        node.children_failed = 0
        ledger.tx.record(EventKind.WAITING, node.id, node)
        if not stored:
            ledger.gather(node)
