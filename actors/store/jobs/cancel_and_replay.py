"""What users do to stored jobs: cancel and replay them."""

from collections.abc import Sequence

from actors.model.errors import ActorsError, ConfigError, DuplicateJob
from actors.model.history import Failure
from actors.model.states import FAILED, FINISHED, Phase, State
from actors.store.jobs import dependencies
from actors.store.jobs.enqueue import find_holders
from actors.store.jobs.transitions import Ledger, Node
from actors.store.sql.dialects import Operation
from actors.store.transaction import Transaction

_OPEN_EDGES = "SELECT job_id, needs, strict FROM actors_edges WHERE job_id IN :ids AND met = 0"
_KEYS = "SELECT id, task, key, unique_key FROM actors_jobs WHERE id IN :ids AND unique_key <> ''"
_CANCELLED = "SELECT count(*) FROM actors_jobs WHERE id IN :ids AND verdict = 'cancelled'"
_START_AFRESH = """
    UPDATE actors_jobs SET progress = NULL, started_at = NULL
    WHERE id IN :ids AND started_at IS NOT NULL"""
_BY_REQUEST = Failure("Cancelled", "it was cancelled on request")

# For each job that exists: whether it was changed, or why it cannot be.
Report = dict[int, bool | ActorsError]


def cancel(tx: Transaction, ids: Sequence[int], state: str | None = None) -> Operation[Report]:
    """Cancel these jobs, or those of them that are still in `state`."""
    ledger = Ledger(tx)
    nodes = [node for node in (yield from ledger.load(ids)) if state in (None, node.state)]
    report: Report = {node.id: ledger.condemn(node, State.CANCELLED, _BY_REQUEST) for node in nodes}
    yield from ledger.conclude()
    return report


def cancel_listed(tx: Transaction, ids: Sequence[int], state: str | None) -> Operation[int]:
    """`cancel`, counting too the jobs that an earlier batch's cancel has reached."""
    yield from cancel(tx, ids, state)
    cancelled: int = (yield _CANCELLED, {"ids": ids})[0][0]
    return cancelled


def find_ties(
    tx: Transaction, ids: Sequence[int]
) -> Operation[tuple[dict[int, tuple[str, ...]], list[tuple[int, int]]]]:
    """The unique keys of these jobs, and what each still has to wait for."""
    keys = {job: tuple(key) for job, *key in (yield _KEYS, {"ids": ids})}
    return keys, [(job, need) for job, need, _ in (yield _OPEN_EDGES, {"ids": ids})]


def replay(tx: Transaction, ids: Sequence[int]) -> Operation[Report]:
    ledger = Ledger(tx)
    nodes = yield from ledger.load(sorted(ids))
    report: Report = {node.id: node.state in FAILED for node in nodes}
    nodes = [node for node in nodes if node.state in FAILED]
    parent_ids = {each for node in nodes for each in (node.parent_id, node.root_id) if each}
    parents = {node.id: node for node in (yield from ledger.load(parent_ids, roots_locked=True))}
    keys = [(node.task, node.key, node.unique_key) for node in nodes if node.unique_key]
    holders = {key: holder.id for key, holder in (yield from find_holders(keys)).items()}

    for node in nodes:
        if node.parent_id and not _takes_back(parents, node):
            report[node.id] = ConfigError(
                f"job {node.id} cannot run again by itself, since its parent has moved on; "
                f"replay job {node.parent_id}"
            )
        elif node.unique_key:
            holder = holders.setdefault((node.task, node.key, node.unique_key), node.id)
            if holder != node.id:
                report[node.id] = DuplicateJob(
                    f"job {node.id} cannot be replayed: "
                    f"job {holder} now holds its unique key {node.unique_key!r}"
                )

    blocked = yield from _check_dependencies(ledger, report)
    for node in nodes:
        if report[node.id] is True:
            _revive(ledger, node, parents.get(node.parent_id or 0), blocked=node.id in blocked)
    yield _START_AFRESH, {"ids": [job for job, replays in report.items() if replays is True]}
    yield from ledger.conclude()
    return report


def _takes_back(above: dict[int, Node], child: Node) -> bool:
    parent, root = above.get(child.parent_id or 0), above.get(child.root_id or 0)
    if parent is None or parent.first_child is None or child.id < parent.first_child:
        return False
    if parent.state == State.COMPLETED:
        # Under a parent that has ended, it would be out of reach of an ancestor's cancel.
        return root is not None and root.state == State.COMPLETED
    return parent.state == State.WAITING and not parent.verdict


def _check_dependencies(ledger: Ledger, report: Report) -> Operation[set[int]]:
    """Refuse jobs that would wait for a failed one. Returns those that have to wait."""
    edges = yield _OPEN_EDGES, {"ids": [job for job, replays in report.items() if replays is True]}
    states = yield from dependencies.states_of({need for _, need, _ in edges}, lock=True)
    dependents: dict[int, list[int]] = {}
    for job, need, strict in edges:
        if strict:
            dependents.setdefault(need, []).append(job)
    failed = [
        need
        for need in dependents
        if states.get(need, State.DEAD) in FAILED and report.get(need) is not True
    ]
    while failed:
        need = failed.pop()
        for job in dependents.get(need, ()):
            if report[job] is True:
                report[job] = ConfigError(
                    f"job {job} cannot be replayed: it depends on job {need}, "
                    f"which is {states.get(need, 'gone')}"
                )
                failed.append(job)
    for _, need, _ in edges:
        if states.get(need, State.DEAD) in FINISHED and report.get(need) is not True:
            ledger.resolve(need, states.get(need, "gone"))
    return {job for job, _, _ in edges}


def _revive(ledger: Ledger, node: Node, parent: Node | None, *, blocked: bool) -> None:
    # Only a finalize step that failed by itself, and has all its children, picks up where it was.
    gathered = node.phase == Phase.FINALIZE and node.children_failed == 0
    if not (gathered and node.state == State.DEAD):
        node.phase = Phase.RUN.value
        node.first_child = node.children = node.children_left = node.children_failed = None
    node.verdict = node.finished_at = None
    node.failures = node.crashes = node.superseded = 0
    node.run_at = ledger.tx.now
    if blocked:
        ledger.move(node, State.BLOCKED)
    else:
        ledger.release(node)
    if parent and parent.children_left:
        parent.children_left += 1
        if not node.optional:
            parent.children_failed = (parent.children_failed or 1) - 1
        ledger.touch(parent)
