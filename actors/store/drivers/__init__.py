"""What runs an operation: each database, a caller's own connection, and memory for tests."""
