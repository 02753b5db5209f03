"""Renders a chat template so that only the template's own text can become control tokens.

Start at `stand_ins.py`, which explains the method. `marking.py` rewrites a template to use the stand-ins,
and `rendering.py` runs it.
"""
