"""Following a handler's tasks and threads, to know which can run, which work and which wait."""
