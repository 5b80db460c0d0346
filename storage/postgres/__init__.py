"""The store for many nodes, with Postgres as their only coordinator."""
