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
    host.mount("/", chat)
    return host
