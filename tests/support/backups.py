"""Taking a database back in time under its clients, as a restore or a failover does."""

from tests.support.connections import connect, is_postgres, sql

_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
_SEQUENCES = "SELECT sequencename, last_value FROM pg_sequences WHERE schemaname = 'public'"


def back_up(url):
    """Returns a function that restores the backup."""
    return _back_up_postgres(url) if is_postgres(url) else _back_up_sqlite(url)


def _back_up_sqlite(path):
    def restore():
        with connect(f"{path}.backup") as copy, connect(path) as database:
            copy.backup(database)

    sql(path, f"VACUUM INTO '{path}.backup'")
    return restore


def _back_up_postgres(url):
    def restore():
        statements = [f"DELETE FROM {x}; INSERT INTO {x} TABLE backup.{x}" for x in tables]
        statements += [f"SELECT setval('{x}', {last or 1}, {bool(last)})" for x, last in sequences]
        sql(url, "; ".join([f"LOCK {', '.join(tables)}", *statements]))

    tables = [name for (name,) in sql(url, _TABLES)]
    copies = [f"CREATE TABLE backup.{name} AS TABLE {name}" for name in tables]
    one_snapshot = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
    sql(url, "; ".join([one_snapshot, "CREATE SCHEMA backup", *copies]))
    sequences = sql(url, _SEQUENCES)
    return restore
