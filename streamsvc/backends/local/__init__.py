"""The front end's side of our own engine: it starts the process, talks to it and restarts it."""
