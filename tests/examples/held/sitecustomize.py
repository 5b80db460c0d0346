"""Python runs this at start-up if its folder is on `PYTHONPATH`, so an example is held with no change to its code.

Each scripted model waits after the word that is in the file `HOLD`, until the file is gone.
"""

import os
from contextlib import suppress
from pathlib import Path

import anyio

from perdure.adapters.models import ScriptedModel

unheld_stream = ScriptedModel.stream


def is_held(word):
    with suppress(FileNotFoundError):
        return Path(os.environ["HOLD"]).read_text() == word
    return False


async def held_stream(model, request):
    async for event in unheld_stream(model, request):
        yield event
        while isinstance(event, str) and is_held(event.strip()):
            await anyio.sleep(0.05)


ScriptedModel.stream = held_stream
