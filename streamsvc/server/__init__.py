"""The HTTP and WebSocket server, which puts a pipeline on a port.

A request comes in through `transport/`. `app.py` checks its access, and `routes.py` names its handler in
`apis/`, which hands it to the pipeline.
"""
