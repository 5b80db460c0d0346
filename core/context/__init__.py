"""What a model is shown of the history: summarised, shortened or left out as it must be. The history never changes."""
