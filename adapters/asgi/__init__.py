"""The routes and who may use them, as one ASGI app. The trio server and asyncio hosts both run it."""
