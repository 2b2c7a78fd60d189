"""Storage. Each operation is written once, as a generator that yields SQL and is sent the rows."""
