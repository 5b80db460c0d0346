"""What the log says. Only the fold writes it."""
