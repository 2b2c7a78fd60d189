"""Version 2 only adds tables, so 0.1.0 goes on working beside it."""

STATEMENTS = [
    # Versions that older releases can live with are recorded here, and not in actors_meta.
    "CREATE TABLE actors_migrations (version integer PRIMARY KEY)",
    # The latest commit of each connection to PostgreSQL: see drivers/postgres/receipts.py.
    """CREATE TABLE actors_receipts (
        writer bigint PRIMARY KEY,
        serial bigint NOT NULL,
        at double precision NOT NULL,
        ids text
    )""",
]
TABLES = ["actors_migrations", "actors_receipts"]
