"""Running handlers in child processes, for tasks with `runs_in="process"`.

A child only runs the handler. The database, the converter and the judging of outcomes all stay in
the worker, and the child asks the worker for whatever it needs of them.

    in the worker   runner.py (one job), pool.py (the children), process.py (one child)
    between them    wire.py (messages), pickling.py (what is in them), environment.py (set-up)
    in the child    child.py (its main loop), parent.py (the worker), stand_ins.py (its client)
"""
