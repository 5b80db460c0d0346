"""What either store says when it is misused."""

CLOSED = "The store is closed. Use it inside `async with open_store(...)`."
READ_ONLY = "This store was opened as an observer, which can only read."
