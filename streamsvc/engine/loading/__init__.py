"""Reads a checkpoint's weights, and fits them and the cache to the machine."""
