"""What releases share, so that old and new processes can run side by side on one database.

The expected values are literals, taken from release 0.1.0. When one of these tests fails, change
the code and not the literal. They use only the public interface and plain SQL.
"""
