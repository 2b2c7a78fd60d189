"""The Django app and its backend, in copies of the example project."""
