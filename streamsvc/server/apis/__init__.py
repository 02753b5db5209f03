"""The APIs. Each translates its requests to ours, and our frames to its events."""
