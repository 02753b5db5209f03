"""Tries a real model through the socket, and tells its mistakes from the server's."""
