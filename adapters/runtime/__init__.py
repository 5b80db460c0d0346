"""Drives the core: performs its commands and reports what happened. Written on anyio, for trio and asyncio."""
