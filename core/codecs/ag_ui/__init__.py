"""AG-UI's vocabulary."""
