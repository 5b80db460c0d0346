"""Tools from MCP servers.

- `server` is what the user declares: where a server is, and the terms on which its tools run.
- `listed` makes a `Tool` of each tool that it lists, so that its calls go through the scheduler and the ledger.
- `connections` keeps each server connected.
- `session` is one connection, on the official SDK, which nothing else imports.
"""
