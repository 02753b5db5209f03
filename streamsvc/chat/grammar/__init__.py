"""Turns a request's constraints into a grammar for llguidance. Start with `compiler.py`.

    compiler         the grammar of a whole turn, from `requirements`, `reasoning` and a format's `syntax`
    lark             builds the grammar's text
    schema_checks    refuses JSON schemas that would fail in the middle of a reply
    schema_edits     rewrites JSON schemas for llguidance

Formats whose arguments are not JSON can't hand a schema to llguidance. They read it with `schema_types`
and `schema_variants`, and describe its strings and objects with `raw_strings` and `members`.
"""
