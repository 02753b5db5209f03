"""OpenAI's Responses API, over HTTP and over a WebSocket. Start at `translation.py`."""
