"""The type of each column that `Rows` may carry, which its values are cast to."""

_INTEGERS = """
    aborts_left acted attempt begun_after blame blocked bytes_so_far cancelled checked children
    children_failed children_left company completed crashes dead depth fail_fast failed failed_tries
    failures filler first_child has_abort_function has_finalize has_key_overrides holds_up id
    is_delayed is_paused job_id jobs last_child line met most n needs newest number oldest optional
    ordered ordinal parent_id pending phase place rank resets_from root_id running scheduled serial
    size span stage start steps strict succeeded superseded token turn victim_id waiting
"""
_TIMES = """
    began_at children_ended_at created_at due_at ended_at expires_at finished_at idle_at logged_at
    run_at scheduled_for started_at timeout unique_for watch
"""
_TEXTS = """
    arguments bystanders cause charged child_ids code costs error errors head headers key kind level
    message name override policy progress queue resets result retention signal state step tags task
    timeouts times unique_key usage value verdict
"""

TYPES = {
    **dict.fromkeys(_INTEGERS.split(), "bigint"),
    **dict.fromkeys(_TIMES.split(), "double precision"),
    **dict.fromkeys(_TEXTS.split(), "text"),
}


def check_listed(*columns: str) -> None:
    """A guess would do harm in silence: as an integer, SQLite reads any text as 0."""
    if unlisted := [column for column in columns if column not in TYPES]:
        raise LookupError(f"list the types of the columns {unlisted} in {__name__}")


def cast(expression: str, column: str, suffix: str = "") -> str:
    return f"CAST({expression} AS {TYPES[column]}{suffix})"
