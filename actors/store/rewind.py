"""After the clock has stepped back: bringing forward what was to wait for a length of time.

It cannot be known how much of a wait had passed, so each starts over. Doing that again changes
nothing. What is set for an instant, such as a `run_at` or 03:30 each day, keeps to the clock.
"""

from actors.model.recurrence import read_ticks
from actors.store.sql.operation import Operation, repeatable
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_NEWEST = "SELECT created_at FROM actors_jobs ORDER BY id DESC LIMIT 1"
_BACKOFFS = """
    UPDATE actors_jobs SET run_at = :now + (run_at - started_at), started_at = :now
    WHERE state = 'scheduled' AND started_at > :now AND coalesce(scheduled_for, 0) < run_at"""
_DELAY_ENDS = ":now + (scheduled_for - created_at)"
_DELAYS = f"""
    UPDATE actors_jobs SET run_at = {_DELAY_ENDS}
    WHERE state = 'scheduled' AND is_delayed = 1 AND started_at IS NULL
        AND run_at > {_DELAY_ENDS}"""
_SCHEDULES = "SELECT name, ticks, next_at FROM actors_schedules"
_BRING_FORWARD = "UPDATE actors_schedules SET next_at = :at WHERE name = :name AND next_at > :at"


def has_job_from_the_future(tx: Transaction) -> Operation[bool]:
    return any(created_at > tx.now + 1 for (created_at,) in (yield _NEWEST, {}))


@repeatable
def rewind(tx: Transaction) -> Operation[None]:
    *_, schedules = yield [
        (_BACKOFFS, {"now": tx.now}),
        (_DELAYS, {"now": tx.now}),
        (_SCHEDULES, {}),
    ]
    for name, text, next_at in schedules:
        if (ticks := read_ticks(text)).repeats and (at := ticks.first_after(tx.now)) < next_at:
            tx.defer(_BRING_FORWARD, {"name": name, "at": at})
    tx.wakeups |= {Topic.TIMER, Topic.SCHEDULE}
