"""Finding the job that kills its worker, at little cost to those that die with it.

Two crashes may be bad luck, and all their jobs start again at once. From the third on they are on
trial. Each is *watched* for a little longer than it had lasted, and its *company* is how many jobs
on trial a worker may watch together. That is halved at each crash:

    crash          3     4     5    6   7   8   9
    jobs in it     100   50    25   12  6   3   1     and then the job is dead

A job that outlasts its watch is cleared. One with a company of 1 runs alone: its worker lets its
other jobs end first, and starts none during the watch. But a worker waits only a lease for that.
So beside long jobs a culprit may never be alone, and it is dead once it has crashed three times
running as the only job that had just started.
"""

from collections.abc import Sequence

from actors.model.states import CRASH_LIMIT
from actors.store.jobs.transitions import JobRow
from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

TRIAL_CRASHES = 3
# A company below 1 counts the crashes of a job that was to run alone.
_GUILTY_COMPANY = -2
_WATCH_FACTOR = 1.25

_TRIALS = "SELECT id, started_at, company, watch FROM actors_jobs WHERE id IN :ids"
_SET_TRIALS = """
    UPDATE actors_jobs SET company = r.company, watch = r.watch
    FROM {rows} WHERE actors_jobs.id = {one}r.id{end}"""


def next_company(company: int | None, crowd: int) -> int:
    """For a job that has crashed within its watch, or had none, among so many jobs."""
    if company is not None and company <= 1:
        return company - 1
    return max(1, min(company or crowd, crowd) // 2)


def put_on_trial(
    tx: Transaction, jobs: Sequence[JobRow], crowd: int, died_by: float, margin: float
) -> Operation[set[int]]:
    """For jobs whose crash is yet to be counted. Returns the ids of those that it makes dead.

    Their worker had `crowd` jobs, and died no more than `margin` seconds before `died_by`.
    """
    crashes = {job.id: job.crashes + 1 for job in jobs if job.crashes + 1 >= TRIAL_CRASHES}
    trials, guilty = [], set()
    for job, started_at, company, watch in (yield _TRIALS, {"ids": crashes}) if crashes else ():
        lasted, was_on_trial = max(0.0, died_by - started_at), crashes[job] > TRIAL_CRASHES
        if was_on_trial and watch is not None and lasted > watch:
            company = None
        else:
            company = next_company(company if was_on_trial else None, crowd)
        trials.append((job, company, _WATCH_FACTOR * lasted + margin))
        if crashes[job] >= CRASH_LIMIT and (crowd == 1 or (company or 0) <= _GUILTY_COMPANY):
            guilty.add(job)
    if trials:
        tx.defer(_SET_TRIALS, {"rows": Rows.of("id company watch", trials)})
    return guilty
