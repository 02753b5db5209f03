"""Turns a conversation into prompt ids: it is normalised, repaired for its template, rendered and encoded."""
