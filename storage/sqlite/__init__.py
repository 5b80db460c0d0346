"""The default store: one file, one process."""
