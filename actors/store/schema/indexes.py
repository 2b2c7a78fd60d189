"""The conditions of the partial indexes. A query can use one only if it repeats its condition."""

READY = "state = 'pending' AND crashes < 2"
SUSPECT = "state = 'pending' AND crashes >= 2"
STOPPING = "state = 'running' AND verdict IS NOT NULL"
PARKED = "(state = 'dead' OR state = 'cancelled' OR state = 'waiting' OR state = 'blocked')"
# These two are so worded that no planner can derive them, and use their indexes for other queries.
AT_REST = "(state = 'pending' OR state = 'running') IS FALSE"
KEYED = "(key = '') IS FALSE"
# From `state = 'running'` PostgreSQL would derive `actors_running`, and may read all of that.
RUNNING_UNUSUAL = """(state <> 'running') IS FALSE
    AND (key <> '' OR costs IS NOT NULL OR charged IS NOT NULL)"""
HOLDS_KEY = "unique_key IS NOT NULL AND finished_at IS NULL AND superseded = 0"
