"""Every table has a primary key, without which PostgreSQL refuses to change a published one."""

from actors.store.schema.changes import Change, only_on

CHANGES: list[Change] = [
    "DROP TABLE actors_migrations",
    only_on("postgres", "ALTER TABLE actors_meta ADD PRIMARY KEY (version)"),
    only_on(
        "sqlite",
        "ALTER TABLE actors_meta RENAME TO actors_old_meta",
        "CREATE TABLE actors_meta (version integer PRIMARY KEY, last_id bigint NOT NULL)",
        "INSERT INTO actors_meta SELECT version, last_id FROM actors_old_meta",
        "DROP TABLE actors_old_meta",
    ),
]
