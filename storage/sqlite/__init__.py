"""The default store: one file, one process.

`store` is the contract. It hands each call to a `thread` of its own, where everything else runs, one call at a time:

- `writer` owns conversations and commits. It sends each write either to the `journal` or, by `direct`, to the tables.
- `reader` puts a log together from the tables and the journal.
- `expiry` deletes old chunks.
- `database` is the connection that they share, to the file that `address` finds in the URL.
"""
