"""Libraries whose tasks, when they wait for an event or a queue, wait only for each other.

A workflow is suspended only if nothing but its history can wake it, and a library's events lie too
deep for the worker to tell. So an integration adds the names of its library's packages here.
"""

PACKAGES: set[str] = set()
