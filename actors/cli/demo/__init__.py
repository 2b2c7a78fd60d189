"""`actors demo`: the command, and the workload that it runs."""
