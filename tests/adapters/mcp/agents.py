"""An agent whose user writes the call: `NAME {arguments}`. The model asks a second time after any failure."""

import json
import os
import sys
from pathlib import Path

from perdure.adapters import Agent, Mcp
from perdure.adapters.models import Call, ScriptedModel
from tests.adapters.scenes import calls_in

SHOP = Path(__file__).with_name("shop.py")


def obeys(request):
    name, _, arguments = request.user_text.partition(" ")
    states = [call["state"] for call in calls_in(*request.reply)]
    return Call(name, json.loads(arguments or "{}")) if states in ([], ["output-error"]) else "Done."


def agent_with(*tools, **settings):
    return Agent("test", model=ScriptedModel(obeys), tools=tools, **settings)


if "TEST_FOLDER" in os.environ:
    served = agent_with(Mcp([sys.executable, SHOP, os.environ["TEST_FOLDER"]], trust_hints=True))
