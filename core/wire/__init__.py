"""The clients' protocols: from their frames and bodies to inputs, and from chunks to their frames."""
