"""Finding a session that keeps PostgreSQL from vacuuming, as `pg_dump` does."""

from actors.model.records import moment
from actors.model.snapshot import OldTransaction
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

LONG_SECONDS, MANY_TRANSACTIONS = 60.0, 100_000

# The times of another role's session are hidden, so its age in transactions counts too. A session
# with no database is a standby's, which may hold vacuum back in all of them.
_OLDEST = """
    SELECT pid, application_name, date_part('epoch', xact_start), behind FROM (
        SELECT *, greatest(age(backend_xmin), age(backend_xid)) AS behind FROM pg_stat_activity
        WHERE coalesce(datname = current_database(), true) AND pid <> pg_backend_pid()
            AND coalesce(backend_type <> 'autovacuum worker', true)
    ) AS sessions
    WHERE behind > :many OR (behind >= 0 AND date_part('epoch', xact_start) < :before)
    ORDER BY behind DESC LIMIT 1"""


def find(tx: Transaction) -> Operation[OldTransaction | None]:
    parameters = {"many": MANY_TRANSACTIONS, "before": tx.now - LONG_SECONDS}
    for pid, application, since, behind in (
        (yield _OLDEST, parameters) if tx.dialect.concurrent else ()
    ):
        return OldTransaction(pid, application or None, moment(since), behind)
    return None
