"""Turns messages into prompt ids, and generated ids into frames. It does no I/O and has no tensors.

Start at `codec.py`, which puts one model's encoder (`prompt/`), grammar compiler (`grammar/`) and parser
(`parsing/`) together.
"""
