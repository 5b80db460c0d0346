"""What `Server(kind="asgi")` runs under uvicorn: the agents' app, mounted in FastAPI."""

import importlib
import json
import os

from fastapi import FastAPI

from perdure.adapters import App


def create():
    module, _, name = os.environ["TEST_TARGET"].partition(":")
    agents = getattr(importlib.import_module(module), name)
    chat = App(agents, os.environ["TEST_STORE"], **json.loads(os.environ["TEST_SETTINGS"]))
    host = FastAPI(lifespan=chat.lifespan)
    for _ in range(int(os.environ.get("TEST_MIDDLEWARES", 0))):
        host.middleware("http")(lambda request, call_next: call_next(request))
    host.mount(os.environ.get("TEST_PREFIX", "/"), chat)
    return host
