"""`actors worker`: the command, its supervisor, its log, and how it stops."""
