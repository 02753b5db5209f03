"""The types that travel between clients and the service. Every other package may import this one.

Start at `request.py` and `frames.py`: a request goes in, and frames come out. `reply.py` folds the frames
into one reply.
"""
