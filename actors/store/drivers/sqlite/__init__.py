"""The driver for a SQLite file, and what keeps that file safe."""
