"""Servers and faults that the tests and the benchmark share."""
