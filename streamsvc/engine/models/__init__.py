"""The architectures of the fast path."""
