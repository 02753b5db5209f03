"""The port and its protocols: HTTP, server-sent events and WebSockets. Nothing here knows an API."""
