"""What the release does in a store, up to a SIGKILL. `make.py` runs this with the release's own interpreter."""

import base64
import json
import os
import signal
import sys
from collections import defaultdict

import anyio

from perdure.adapters import Runtime
from perdure.core.inputs import Submit
from tests.releases.agents import BEFORE_THE_CUT, VOCABULARIES, Shop

LONG_TURNS = 40
PHOTO = "data:image/png;base64," + base64.b64encode(bytes(range(251)) * 1600).decode()


class Scene:
    """One conversation, which notes its requests."""

    def __init__(self, stage, agent, name):
        self.chat = stage.runtime.chat(agent, name)
        self._stage = stage
        self._key = [agent, name]
        self._requests = stage.requests[agent].setdefault(name, [])

    async def send(self, message, **options):
        self._requests.append(await self.chat.send(message, **options))

    async def say(self, message, **options):
        await self.send(message, **options)
        return await self.chat.result(self._requests[-1])

    async def approve(self, waiting, approved):
        self._requests.append(await self.chat.approve(waiting.calls[0].id, approved, reason="Why.", caller="boss"))
        await self.chat.result(self._requests[-1])

    async def regenerate(self):
        """The release's `Chat` has no method for this, so it is given the input that a client's request becomes."""
        asked = (await self.chat.messages())[-2]
        request = f"again-{len(self._requests)}"
        await self.chat._ask(Submit(request, request, regenerate_after=asked["id"]))
        self._requests.append(request)
        await self.chat.result(request)

    async def delete(self):
        await self.chat.delete()
        self._requests.clear()

    async def send_until_cut(self, message):
        await self.send(message)
        shown = ""
        chunks = self.chat.follow()
        while BEFORE_THE_CUT not in shown:
            shown += _delta(await anext(chunks))
        await chunks.aclose()

    async def send_until_in_tool(self, message):
        await self.send(message)
        while not any(effect[:2] == self._key for effect in self._stage.shop.effects):
            await anyio.sleep(0.01)


def _delta(chunk):
    return chunk.get("assistantMessageEvent", chunk).get("delta", "")


class Stage:
    def __init__(self):
        self.shop = Shop(stuck=True)
        self.requests = defaultdict(dict)
        self.runtime = None

    async def play(self, url):
        agents = [agent for vocabulary in VOCABULARIES for agent in self.shop.agents(vocabulary, vocabulary)]
        async with Runtime(agents, url, retention=0.2) as self.runtime:
            await self.expire_chunks()
            await self.leave_mail()
        # Without the agents that have mail, so that it stays in the inbox.
        agents = [agent for agent in agents if not agent.name.startswith("mail-")]
        async with Runtime(agents, url) as self.runtime:
            for vocabulary in VOCABULARIES:
                await self.settle(f"model-{vocabulary}")
                await Scene(self, f"producer-{vocabulary}", "finished").say("hello")
            for vocabulary in VOCABULARIES:
                await self.get_stuck(f"model-{vocabulary}", f"producer-{vocabulary}")
            print(json.dumps({"requests": self.requests, "effects": self.shop.effects}), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    async def expire_chunks(self):
        for vocabulary in VOCABULARIES:
            await Scene(self, f"model-{vocabulary}", "expired").say("call charge")
            await Scene(self, f"mail-{vocabulary}", "inbox").say("first")
        await anyio.sleep(1)

    async def leave_mail(self):
        """A node that has handed over posts each input, and waits for an owner that never comes."""
        await self.runtime.hand_over()
        for vocabulary in VOCABULARIES:
            with anyio.move_on_after(0.3):
                await self.runtime.chat(f"mail-{vocabulary}", "inbox").send("posted", request="posted")

    async def settle(self, agent):
        scene = Scene(self, agent, "finished")
        await scene.say("hello", caller={"user": "ada"}, fields={"page": "home"})
        await scene.say("call charge")
        await scene.approve(await scene.say("call refund"), approved=True)
        await scene.approve(await scene.say("call refund"), approved=False)
        await scene.say("fail")
        await scene.send_until_cut("cut")
        await scene.chat.stop()

        scene = Scene(self, agent, "regenerated")
        await scene.say("hello")
        await scene.say("call charge")
        await scene.regenerate()
        await scene.regenerate()

        scene = Scene(self, agent, "edited")
        await scene.say("hello")
        await scene.say(_message("typo", "helo"))
        await scene.say("call look_up")
        await scene.say(_message("typo", "hello again"))

        scene = Scene(self, agent, "imported")
        await scene.chat.import_messages([_message("rule", "Be brief.", "system"), _message("hi", "Hi!", "assistant")])
        await scene.say("hello")

        scene = Scene(self, agent, "cleared")
        await scene.say("call charge")
        await scene.delete()

        scene = Scene(self, agent, "cleared-and-used")
        await scene.say("a secret")
        await scene.delete()
        await scene.say("hello")

        scene = Scene(self, agent, "attachment")
        photo = _message("photo", "look")
        photo["parts"].append({"type": "file", "mediaType": "image/png", "url": PHOTO})
        await scene.say(photo)

        scene = Scene(self, agent, "long")
        for number in range(LONG_TURNS):
            await scene.say("call charge" if number % 10 == 3 else _message(f"m{number}", f"number {number}"))
            if number == 5:
                await scene.regenerate()

        await Scene(self, agent, "approval").say("call refund")
        await Scene(self, agent, "client-tool").say("call locate")

    async def get_stuck(self, model, producer):
        await Scene(self, model, "cut-before-a-chunk").send("hesitate")
        await Scene(self, model, "cut-in-text").send_until_cut("cut")
        scene = Scene(self, model, "queued")
        await scene.send_until_cut("cut")
        await scene.send("call charge")
        await scene.send("hello")
        for agent in (model, producer):
            await Scene(self, agent, "cut-after-a-charge").send_until_cut("call charge and cut")
            await Scene(self, agent, "cut-in-a-plain-tool").send_until_in_tool("call charge slowly")
            await Scene(self, agent, "cut-in-an-idempotent-tool").send_until_in_tool("call look_up slowly")


def _message(id, text, role="user"):
    return {"id": id, "role": role, "parts": [{"type": "text", "text": text}]}


if __name__ == "__main__":
    anyio.run(Stage().play, sys.argv[1], backend="trio")
