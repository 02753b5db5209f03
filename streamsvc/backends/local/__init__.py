"""The front end's side of our own engine, which runs in a child process.

Start with `supervisor.py`, which is the `Backend` and restarts the process. `process.py` starts one process
and talks to it, in the messages of `messages.py`. The other side is `streamsvc/engine/worker.py`.
`affinity.py` sees that the process gets all the cores that it may use.
"""
