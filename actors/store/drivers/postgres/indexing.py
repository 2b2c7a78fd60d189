"""Building the indexes that an upgrade has left for later, while others go on writing.

That cannot be done in a transaction. A build that is cut short leaves an invalid index, which
the next one drops.
"""

import logging
from collections.abc import Sequence
from typing import Any

from actors.model.errors import StoreError
from actors.store.drivers.postgres.errors import explain
from actors.store.drivers.postgres.pipeline import ERRORS, Pipeline
from actors.store.drivers.postgres.pool import Pool
from actors.store.retry import CALLERS_PATIENCE
from actors.store.schema import job_indexes
from actors.store.sql.dialects import TABLES_SCHEMA, Dialect

logger = logging.getLogger("actors")

_LONGEST_BUILD = 3600.0
# A build waits for older transactions to end, and one of those may be our own caller's.
_BEGIN = f"""
    SELECT pg_try_advisory_lock(hashtext('actors indexes ' || {TABLES_SCHEMA})),
        set_config('search_path', quote_ident({TABLES_SCHEMA}), false),
        set_config('statement_timeout', '0', false), set_config('lock_timeout', '10s', false)"""


async def build_missing(pool: Pool, dialect: Dialect, location: str) -> None:
    """All works without them, only slower. So a failure is logged, and left to the next client."""
    try:
        pipeline = await pool.connect(CALLERS_PATIENCE)
        try:
            await _build(pipeline, dialect, location)
        except ERRORS as error:
            raise explain(error, location) from None
        finally:
            pipeline.close()  # Its lock and its settings go with it.
    except StoreError as error:
        logger.warning(
            "some indexes are not built yet, so finding jobs is slow: %s. Run `actors migrate` "
            "on a direct connection, while no long transaction is open",
            error,
        )


async def _build(pipeline: Pipeline, dialect: Dialect, location: str) -> None:
    async def run(statement: str) -> Sequence[Any]:
        pipeline.send([dialect.translate((statement, {"schema": dialect.schema}))])
        return (await pipeline.receive(_LONGEST_BUILD))[0]

    if pipeline.pooled:
        raise StoreError(f"{location}: they cannot be built through a pooler")
    [(is_our_turn, *_)] = await run(_BEGIN)
    if not is_our_turn:
        return
    built = {name for (name,) in await run(job_indexes.BUILT)}
    for name, statement in job_indexes.STATEMENTS.items():
        if name not in built:
            logger.info("building the index %s", name)
            await run(f"DROP INDEX CONCURRENTLY IF EXISTS {name}")
            await run(statement.replace("CREATE INDEX", "CREATE INDEX CONCURRENTLY"))
