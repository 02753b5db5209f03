"""Sockets: the WebSocket stream and the HTTP routes, on one port."""
