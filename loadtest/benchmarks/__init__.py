"""Benchmarks, one script each. `docs/performance.md` has their commands and figures."""
