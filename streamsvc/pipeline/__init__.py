"""The one path from a request to its frames, which every API and the offline `LLM` share.

Start at `core.py`, which accepts a request, and go on to `generation.py`, which runs it. `startup.py` loads
a model into a pipeline.
"""
