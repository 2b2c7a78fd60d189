"""Dropping some or all of a job's history: for `Restart`, and for a replay."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from actors.model.errors import ConfigError
from actors.model.resets import Resets
from actors.model.states import Phase
from actors.model.steps import CALLED, Blame, StepKey, StepKind, StepRow, StepState
from actors.model.work import Claim
from actors.spelling import suggest
from actors.store.followups import Followup
from actors.store.journal import changes, steps
from actors.store.sql.operation import Operation
from actors.store.streams import write as streams
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_OUTLINE = f"{steps.SELECT_OUTLINE} WHERE job_id IN :ids %s ORDER BY job_id, ordinal"
_RESETS = "SELECT id, resets FROM actors_jobs WHERE id IN :ids"
_DROP_PHASES = "DELETE FROM actors_steps WHERE job_id IN :ids AND phase >= :phase"
_DROP_FROM = "DELETE FROM actors_steps WHERE job_id = :id AND ordinal >= :ordinal"
_CANCEL_CALLED = f"""
    INSERT INTO actors_followups (job_id, kind)
    SELECT id, '{Followup.TO_CANCEL}' FROM actors_jobs INDEXED BY actors_children
    WHERE parent_id = :id AND finished_at IS NULL AND optional = {CALLED}"""
_SET_ARGUMENTS = "UPDATE actors_jobs SET arguments = :arguments WHERE id = :id"
_DROP_SPENT_STEPS = """
    DELETE FROM actors_steps WHERE job_id IN :ids AND kind = 'step' AND failed_tries > 0
        AND (blame = 1 OR state = 'failed' AND acted = 0 OR state = 'open' OR state = 'awaited')"""
_REOPEN_WAITS = """
    UPDATE actors_steps SET state = 'open', ended_at = NULL, value = NULL, place = NULL,
        due_at = due_at - began_at + :now, began_at = :now, blame = 0, acted = 0
    WHERE job_id IN :ids AND blame = 1"""
_CLEAR_BLAME = "UPDATE actors_steps SET blame = 0 WHERE job_id = :id AND blame = 2"


class Cut(NamedTuple):
    """What a replay from a step does to a history."""

    first: StepRow
    names: set[str]
    """Of the entries that it drops."""
    cancels: list[StepKey]
    """Of earlier entries, which the dropped outcomes may have caused."""


def restart(tx: Transaction, claim: Claim, arguments: str) -> None:
    restarts = Resets.read(claim.resets).restarts + 1
    tx.defer(_CANCEL_CALLED, {"id": claim.id})
    tx.wakeups.add(Topic.TIMER)
    tx.defer(_DROP_PHASES, {"ids": [claim.id], "phase": Phase.RUN.value})
    tx.defer(changes.COUNT_ABORTS, {"ids": [claim.id]})
    tx.defer(_SET_ARGUMENTS, {"id": claim.id, "arguments": arguments})
    anew = Resets(restarts, forgiven=claim.failures)
    tx.defer(changes.SET_RESETS, {"id": claim.id, "resets": anew.write()})


def find_refusals(job_ids: Collection[int]) -> Operation[dict[int, ConfigError]]:
    """For those of these jobs that cannot go on from where they ended."""
    by_job: dict[int, list[StepRow]] = defaultdict(list)
    for entry in map(StepRow._make, (yield _OUTLINE % "AND blame = 2", {"ids": job_ids})):
        by_job[entry.job_id].append(entry)
    return {job_id: _refusal(entries) for job_id, entries in by_job.items()}


def _refusal(blamed: list[StepRow]) -> ConfigError:
    first = next((each for each in blamed if each.kind == StepKind.ON_ABORT), blamed[0])
    if first.kind == StepKind.ON_ABORT:
        cause = f"its {first.label} has run"
    elif first.state == StepState.DONE:
        cause = f"it took the {first.label} because it was cancelled"
    else:
        cause = f"it has acted on the failure of {first.label}"
    return ConfigError(
        f"job {first.job_id} cannot go on from where it ended, since {cause}; "
        f"replay it with from_step={first.shown!r} or an earlier one, or with from_start"
    )


def find_cut(job_id: int, name: str) -> Operation[Cut]:
    entries = list(map(StepRow._make, (yield _OUTLINE % "", {"ids": [job_id]})))
    named = [each for each in entries if each.shown == name]
    if not named:
        advice = suggest(name, [each.shown for each in entries])
        raise ConfigError(
            f"job {job_id} has no stored step {name!r}"
            f"{advice or '; a plain replay runs a step that failed and was not stored'}"
        )
    kept = [each for each in entries if each.ordinal < named[0].ordinal]
    dropped = entries[len(kept) :]
    if ran := [x for x in kept if x.kind == StepKind.ON_ABORT and x.blame == Blame.ACTED_ON]:
        raise _refusal(ran)
    places = [x.place for x in dropped if x.place and x.phase == named[0].phase]
    cancels = [
        each.key
        for each in kept
        if each.state == StepState.CANCELLED and places and (each.place or 0) > min(places)
    ]
    return Cut(named[0], {each.name for each in dropped}, cancels)


def cut(tx: Transaction, where: Cut) -> None:
    job_id = where.first.job_id
    tx.defer(_DROP_FROM, {"id": job_id, "ordinal": where.first.ordinal})
    tx.defer(_CLEAR_BLAME, {"id": job_id})
    steps.forget(tx, job_id, where.cancels)


def prepare_replay(
    tx: Transaction, phases: Mapping[int, int], *, from_start: bool, where: Cut | None
) -> Operation[None]:
    """For the jobs that run again, each with the phase that it starts in."""
    ids = list(phases)
    # The steps of the later phases dealt with children that are now to be spawned anew.
    dropped_from = Phase.RUN if from_start else Phase.FINALIZE
    restarting = [job for job, phase in phases.items() if phase == Phase.RUN]
    tx.defer(_DROP_PHASES, {"ids": restarting, "phase": dropped_from.value})
    tx.defer(_DROP_SPENT_STEPS, {"ids": ids})
    tx.defer(_REOPEN_WAITS, {"ids": ids, "now": tx.now})
    if from_start or where:
        tx.defer(changes.COUNT_ABORTS, {"ids": ids})
    cut_jobs = [where.first.job_id] if where else []
    heads = yield from streams.read_heads(ids if from_start else cut_jobs)
    for job_id, text in (yield _RESETS, {"ids": ids}):
        old = Resets.read(text)
        if head := heads.get(job_id):
            yield from streams.rewind(tx, job_id, head, old.restarts, where and where.names)
        renewals = Counter(old.renewals)
        if where and where.first.job_id == job_id:
            renewals.update(where.names)
        new = Resets(old.restarts + 1) if from_start else Resets(old.restarts, dict(renewals))
        if new != old:
            tx.defer(changes.SET_RESETS, {"id": job_id, "resets": new.write()})
