"""What limits jobs, as it is stored, and the limiters that a transaction makes from it."""
