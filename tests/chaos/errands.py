"""Clients that send the errand agent on one errand after another, through any node."""

import asyncio
import itertools
import json
from contextlib import suppress

import httpx2
import websockets

from tests.support.tab import user

KINDS = ("children", "stop", "steering", "webhook", "expiry", "timer")
FOLLOW_UP = "/then"
"""Ends a message that steers an errand, or that its timer sends."""
DONE = "Done."
DELIVERED = "delivered"
POLL = 0.4


def last_text(message):
    return message["parts"][-1].get("text", "") if message["parts"] else ""


def calls_in(message):
    return [part for part in message["parts"] if "toolCallId" in part]


class Errands:
    def __init__(self, nodes, audience, random):
        self.expected = []
        """Every message that a history must have."""
        self._nodes = nodes
        self._audience = audience
        self._random = random

    async def run(self, conversation, first):
        """Each conversation begins with another kind, so that a short run has them all."""
        async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=None) as http:
            for number in itertools.takewhile(lambda _: not self._audience.leaving, itertools.count(first)):
                await self._errand(http, conversation, KINDS[number % len(KINDS)], number)

    async def _errand(self, http, conversation, kind, number):
        text = f"{kind}/{conversation}-{number}"
        self.expected.append(text)
        await self._send(http, conversation, text)
        if kind in ("stop", "steering"):
            await asyncio.sleep(self._random.uniform(0.5, 3))
        if kind == "stop":
            await self._post(http, f"/{conversation}/stop")
            return
        if kind in ("steering", "timer"):
            text += FOLLOW_UP
            self.expected.append(text)
        if kind == "steering":
            await self._send(http, conversation, text)
        while not await self._is_done(http, conversation, text):
            await asyncio.sleep(POLL)

    async def _send(self, http, conversation, text):
        message = user(text)
        body = {"id": conversation, "messages": [message], "trigger": "submit-message"}
        await self._post(http, "", json=body, headers={"Idempotency-Key": message["id"]})

    async def _post(self, http, path, **request):
        while True:
            url = f"{self._random.choice(self._nodes).url}/api/errands/chat{path}"
            with suppress(httpx2.TransportError):
                async with http.stream("POST", url, **request) as response:
                    if response.is_success:
                        return
                    assert response.status_code == 503, (response.status_code, await response.aread())
            await asyncio.sleep(POLL)

    async def _is_done(self, http, conversation, text):
        """Also approves whatever waits for it."""
        node = self._random.choice(self._nodes)
        with suppress(httpx2.HTTPError, OSError, websockets.WebSocketException):
            response = await http.get(f"{node.url}/agents/errands/{conversation}/get-messages")
            messages = response.raise_for_status().json()
            if len(messages) < 2:
                return False
            for call in calls_in(messages[-1]):
                if call["state"] == "approval-requested":
                    await self._approve(node, conversation, call["toolCallId"])
            return last_text(messages[-2]) == text and last_text(messages[-1]).endswith(DONE)
        return False

    async def _approve(self, node, conversation, call):
        url = f"{node.ws_url}/agents/errands/{conversation}"
        async with websockets.connect(url, proxy=None, max_size=None, close_timeout=0) as socket:
            await socket.send(json.dumps({"type": "cf_agent_tool_approval", "toolCallId": call, "approved": True}))
            await asyncio.sleep(POLL)
