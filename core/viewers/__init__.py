"""What each WebSocket and event stream is sent. Any node runs this, from the state alone."""
