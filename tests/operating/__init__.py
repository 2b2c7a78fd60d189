"""Draining, probing and moving a running system."""
