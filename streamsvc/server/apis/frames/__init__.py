"""Our own API, which sends frames as they are: over a WebSocket, over SSE, or as a resumable stream."""
