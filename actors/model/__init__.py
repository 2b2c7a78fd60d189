"""Records and decisions, with no I/O."""
