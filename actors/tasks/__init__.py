"""Typed tasks, their calls, and the conversion of arguments and results."""
