"""Creating or upgrading the tables, whatever else has been done to the database."""

from actors.store.copying import marks
from actors.store.schema import migrate
from actors.store.sql.operation import Operation, repeatable
from actors.store.transaction import Transaction


@repeatable
def upgrade(tx: Transaction) -> Operation[None]:
    """All in one transaction, so it is safe to kill, and to run from many processes."""
    tx.lock(["migration"])
    if 2 <= (yield from migrate.read_version(tx)) < migrate.VERSION:  # Version 1 has no copies.
        yield from marks.despite_marks(tx, migrate.migrate(tx))
    else:
        yield from migrate.migrate(tx)
