"""The one path from a request to its frames, which every API and the offline `LLM` share."""
