"""The trio server: HTTP and WebSocket on one port, in front of the ASGI app."""
