"""The store that any number of nodes share.

`store` is the contract. It turns each call into one of the `statements`, and a commit's writes into a `group`.

- `lease` keeps this node known to the others, and notices their deaths.
- `schema` migrates.
- `address` reads the URL, and `connections` opens and pools sessions.
- `loops` lets all of this, which is asyncio code, run under trio too.
"""
