"""Bounded fault runs, each against a server that it starts on loopback."""
