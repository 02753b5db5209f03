"""Sockets: the WebSocket stream, the HTTP routes and the playground, on one port."""
