"""pi's vocabulary."""
