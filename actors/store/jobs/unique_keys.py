"""Unique keys: at most one unfinished job of a task and key holds each.

An entry whose key is free becomes its holder. If a job holds it already, the entry
- resolves to that job, by default;
- replaces its arguments and options, with `on_duplicate="replace"`; or
- succeeds it, if that job has started or is on its way to failing: the new job takes the key at
  once, and starts when the old one has ended.

An entry with `unique_for` whose key is free still resolves to a job that completed that recently.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from actors.model.errors import Contended, DuplicateJob
from actors.model.states import Phase, State
from actors.model.steps import CALLED
from actors.model.work import Placement
from actors.store.jobs.entries import Entries, Holder
from actors.store.jobs.transitions import HAS_STEPS, Transitions
from actors.store.schema.indexes import HOLDS_KEY
from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

UniqueKey = tuple[str, str, str | None]  # The task, the key and the unique key.
full_key: Callable[[Any], UniqueKey] = attrgetter("task", "key", "unique_key")

_HELD = f"""
    SELECT id FROM (
        SELECT (
            SELECT id FROM actors_jobs
            WHERE unique_key = r.unique_key AND task = r.task AND key = r.key AND {HOLDS_KEY}
        ) AS id FROM {{rows}}
    ) AS held WHERE id IS NOT NULL"""
_HOLDERS = f"""
    SELECT {HOLDS_KEY}, task, key, unique_key, id, queue, state, phase, parent_id, verdict,
        created_at, expires_at, coalesce({HAS_STEPS}, false)
    FROM actors_jobs WHERE id IN :ids ORDER BY id"""
_LAST_COMPLETED = """
    SELECT task, key, unique_key, id, finished_at FROM actors_jobs WHERE id {in_begin}
        SELECT (
            SELECT id FROM actors_jobs INDEXED BY actors_unique_for
            WHERE unique_key = r.unique_key AND task = r.task AND key = r.key
                AND unique_for IS NOT NULL AND state || '' = 'completed'
            ORDER BY {place} DESC LIMIT 1
        ) FROM {rows}
    {in_end}"""
_SUPERSEDE = "UPDATE actors_jobs SET superseded = 1 WHERE id IN :ids"
_REPLACE = """
    UPDATE actors_jobs SET state = r.state, arguments = r.arguments, headers = r.headers,
        queue = r.queue, rank = r.rank, timeout = r.timeout, fail_fast = r.fail_fast,
        costs = r.costs, tags = r.tags, unique_for = r.unique_for, is_delayed = r.is_delayed,
        run_at = r.run_at, scheduled_for = r.run_at, expires_at = r.expires_at, failures = 0
    FROM {rows} WHERE actors_jobs.id = {one}r.id{end}"""
_REPLACED_COLUMNS = (
    "id arguments headers queue rank timeout fail_fast costs tags unique_for state run_at "
    "expires_at is_delayed"
)
_replaced_options = attrgetter(
    "headers", "queue", "rank", "timeout", "fail_fast", "costs", "tags", "unique_for"
)


@dataclass(slots=True)
class _Claimants:
    """The entries of one batch that share a unique key."""

    first: int
    repeats: list[int] = field(default_factory=list)
    last_replacing: int | None = None
    any_required: bool = False  # Whether any is not an optional child.


def resolve(tx: Transaction, entries: Entries) -> Operation[None]:
    """Decide which entries become rows, and what becomes of the others."""
    keys = dict.fromkeys(map(full_key, entries.placements))
    holders = yield from find_holders(keys)
    # Only now, or a holder that completed in between would be in neither.
    completed = yield from _find_completed(tx, entries.placements)
    if not (holders or completed) and len(keys) == len(entries.placements):
        return
    ids = entries.ids = list(entries.ids)
    placements = entries.placements = list(entries.placements)
    by_key = _group(placements)
    if not entries.family:
        replacing = [key for key, each in by_key.items() if each.last_replacing is not None]
        holders = yield from _lock_those_that_yield(tx, holders, replacing)

    new = [position for position, each in enumerate(placements) if each.unique_key is None]
    for key, claimants in by_key.items():
        winner = claimants.first if claimants.last_replacing is None else claimants.last_replacing
        holder = holders.get(key)
        if holder is None and (done := completed.get(key)):
            _refuse_required_child(entries, claimants, key, done)
            ids[claimants.first] = done
            entries.duplicates.append(claimants.first)
        elif holder and _stays_holder(entries, holder, claimants):
            ids[claimants.first] = holder.id
            entries.duplicates.append(claimants.first)
        else:
            new.append(winner)
            if claimants.any_required and placements[winner].optional != CALLED:
                placements[winner] = placements[winner]._replace(optional=0)
        for position in claimants.repeats:
            ids[position] = ids[claimants.first]
        entries.duplicates += claimants.repeats
    entries.new = new


def _group(placements: list[Placement]) -> dict[UniqueKey, _Claimants]:
    by_key: dict[UniqueKey, _Claimants] = {}
    for position, each in enumerate(placements):
        if each.unique_key is None:
            continue
        if claimants := by_key.get(key := full_key(each)):
            claimants.repeats.append(position)
        else:
            claimants = by_key[key] = _Claimants(position)
        if each.replace:
            claimants.last_replacing = position
        claimants.any_required |= each.optional in (0, CALLED)
    return by_key


def _find_completed(
    tx: Transaction, placements: Iterable[Placement]
) -> Operation[dict[UniqueKey, int]]:
    """For each key, the job that completed within its entry's `unique_for`."""
    seconds = {full_key(each): each.unique_for for each in placements if each.unique_for}
    if not seconds:
        return {}
    rows = yield _LAST_COMPLETED, {"rows": Rows.of("task key unique_key", list(seconds))}
    return {
        (task, key, unique_key): job
        for task, key, unique_key, job, finished_at in rows
        if tx.now < finished_at + seconds[task, key, unique_key]
    }


def check_none_completed(tx: Transaction, entries: Entries) -> Operation[None]:
    """After the insert: another transaction's job may have come and gone since `resolve` looked."""
    new = (entries.placements[n] for n in entries.new if entries.ids[n] not in entries.successions)
    if tx.dialect.concurrent and (yield from _find_completed(tx, new)):
        raise Contended("another transaction took a unique key first")


def _refuse_required_child(
    entries: Entries, claimants: _Claimants, key: UniqueKey, holder_id: int
) -> None:
    if entries.family and claimants.any_required:
        raise DuplicateJob(f"a child's unique key {key[2]!r} is held by job {holder_id}")


def _stays_holder(entries: Entries, holder: Holder, claimants: _Claimants) -> bool:
    """Notes a replacement or a succession, if there is to be one. False for a succession."""
    if entries.family:
        _refuse_required_child(entries, claimants, full_key(holder), holder.id)
        return True
    if claimants.last_replacing is None and not holder.final_state:
        return True
    has_started = holder.state == State.RUNNING or holder.phase != Phase.RUN or holder.has_steps
    # A child is never replaced: its parent is to get the result of the call that it spawned.
    if has_started or holder.parent_id or claimants.last_replacing is None:
        entries.successions[entries.ids[claimants.first]] = holder.id
        return False
    entries.replaced[holder] = claimants.last_replacing
    return True


def _lock_those_that_yield(
    tx: Transaction, holders: dict[UniqueKey, Holder], replacing: Collection[UniqueKey]
) -> Operation[dict[UniqueKey, Holder]]:
    """A holder gives up its key when it is replaced, or if its work will never be done."""
    late = {key for key, each in holders.items() if each.expires_at and each.expires_at <= tx.now}
    if late:
        transitions = Transitions(tx)
        transitions.expire((yield from transitions.load([holders[key].id for key in late])))
        yield from transitions.conclude()
    failing = {key for key, each in holders.items() if each.final_state}
    if yielding := {*replacing, *late, *failing}:
        holders = {key: holder for key, holder in holders.items() if key not in yielding}
        holders |= yield from find_holders(yielding, lock=True)
    return holders


def find_holders(
    keys: Collection[UniqueKey], *, lock: bool = False
) -> Operation[dict[UniqueKey, Holder]]:
    held = (yield _HELD, {"rows": Rows.of("task key unique_key", list(keys))}) if keys else ()
    if not held:
        return {}
    rows = yield _HOLDERS + (" {lock}" if lock else ""), {"ids": [each for (each,) in held]}
    holders = [Holder(*row) for still_holds, *row in rows if still_holds]
    return {full_key(each): each for each in holders}


def write_replacements(tx: Transaction, entries: Entries) -> None:
    if entries.successions:
        tx.defer(_SUPERSEDE, {"ids": entries.successions.values()})
    rows = []
    for holder, position in entries.replaced.items():
        blocked = holder.state == State.BLOCKED or holder.id in entries.blocked
        start = entries.start_of(tx, position, blocked=blocked, replacing=holder)
        placement = entries.placements[position]
        if start.state == State.PENDING:
            group = placement.queue, placement.task, placement.rank, placement.key
            tx.note_ready(group, holder.id)
        # It may change queue as well as state.
        tx.count(holder, holder.state, -1)
        tx.count(placement, holder.state)
        if start.state != holder.state:
            tx.move(placement, holder.state, start.state)
        rows.append((holder.id, entries.arguments[position], *_replaced_options(placement), *start))
    if rows:
        tx.defer(_REPLACE, {"rows": Rows.of(_REPLACED_COLUMNS, rows)})
