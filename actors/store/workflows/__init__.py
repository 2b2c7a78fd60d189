"""Workflows in the store: their steps, their waits, and the signals that end those."""
