"""What PostgreSQL's errors mean to the store, whichever library raised them."""

from actors.model.errors import Contended, Rejected, StoreAway, StoreError, StoreLost
from actors.store.copying import marks
from actors.store.schema import migrate

_READ_ONLY = "25006"  # As during a failover.
# The database takes no connections for now. If the session goes on, it means something else that
# no retry cures, such as a published table with no key.
_WRONG_STATE = "55000"
_RAISED = "P0001"  # By a trigger.

# By SQLSTATE, or by its class: the first two characters.
_KINDS: dict[str, type[StoreError]] = {
    "08": StoreAway,  # Connection exception.
    "22": Rejected,
    "23": Rejected,
    "23505": Contended,  # A unique key was taken meanwhile; the next try sees by whom.
    _READ_ONLY: StoreAway,
    "25P03": StoreAway,  # We stalled in a transaction, and the server ended it.
    "40": Contended,  # Deadlock.
    "53300": StoreAway,  # Too many connections.
    "54": Rejected,
    "55P03": Contended,  # Lock timeout.
    "57": StoreAway,  # Shutting down or starting.
    "P0": Rejected,  # Raised by a trigger.
}


def is_refusal(error: Exception) -> bool:
    """Whether a server that counts as away has itself said that it did not commit."""
    return getattr(error, "sqlstate", None) == _READ_ONLY


def explain(error: Exception, location: str) -> StoreError:
    code = getattr(error, "sqlstate", None)
    if code in ("42P01", "3F000"):
        return migrate.NoTables.at(location)
    kind = (_KINDS.get(code) or _KINDS.get(code[:2], StoreError)) if code else StoreAway
    if code == _RAISED and marks.is_refusal(error):
        kind = StoreLost
    if code == _WRONG_STATE and getattr(error, "is_fatal", False):
        kind = StoreAway
    cause = " ".join(str(error).partition("\n")[0].split()) or "the server did not answer in time"
    return kind(f"{location}: {cause}")
