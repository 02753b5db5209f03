"""Runs a planned step on a device: the forward pass, then sampling."""
