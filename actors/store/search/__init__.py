"""Finding the ids of the jobs that match a filter."""
