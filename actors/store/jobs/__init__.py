"""The operations on jobs, from `enqueue` to `prune`."""
