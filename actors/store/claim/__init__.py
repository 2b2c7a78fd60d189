"""Choosing the jobs that start now, and taking them. Begin with `claim`."""
