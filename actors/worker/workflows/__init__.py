"""Workflows in a worker. `members.py` runs where the handler does, and the rest on trio."""
