"""Ids in, ids out. The engine knows nothing of chat."""
