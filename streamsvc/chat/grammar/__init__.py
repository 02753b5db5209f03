"""Turns a request's constraints into a grammar for llguidance."""
