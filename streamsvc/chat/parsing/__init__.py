"""The state machine that turns generated ids into frames."""
