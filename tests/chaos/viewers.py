"""Each conversation's two clients. Both come back on any node when their link breaks."""

import asyncio
import itertools
import json
import time
from contextlib import suppress

import httpx2
import websockets

from tests.chaos.audit import Viewing, tokens_in
from tests.support.tab import user

RETRY = 0.1


class Audience:
    def __init__(self, nodes, random):
        self.viewings = []
        self.orders = []
        self.last_orders = {}
        self.held = {}
        """For each conversation: the latest reply that its watcher has, from a stream or from the list of messages."""
        self.leaving = False
        self.busiest = None
        """The process that made the latest token."""
        self._nodes = nodes
        self._random = random

    def behind(self, replies):
        """The conversations whose watcher does not hold the last reply."""
        return [name for name, order in self.last_orders.items() if self.held.get(name, []) != replies.get(order)]

    async def talk(self, conversation):
        """Send one message after another over HTTP, and read each reply as an event stream."""
        await asyncio.sleep(self._random.uniform(0, 3))
        async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=None) as http:
            for number in itertools.takewhile(lambda _: not self.leaving, itertools.count()):
                order = f"{conversation}-{number}"
                self.orders.append(order)
                self.last_orders[conversation] = order
                await self._turn(http, conversation, order)

    async def _turn(self, http, conversation, order):
        method = "POST"
        path = ""
        body = {"id": conversation, "messages": [user(order)], "trigger": "submit-message"}
        while True:
            url = f"{self._random.choice(self._nodes).url}/api/chaos/chat{path}"
            with suppress(httpx2.TransportError):
                async with http.stream(method, url, json=body) as response:
                    assert response.status_code in (200, 503), (response.status_code, await response.aread())
                    if response.status_code == 200:
                        # The message is stored, so from now on a broken link is mended by resuming.
                        method = "GET"
                        path = f"/{conversation}/stream"
                        body = None
                        viewing = self._viewing("SSE")
                        async for line in response.aiter_lines():
                            if line == "data: [DONE]":
                                viewing.ended = True
                                return
                            if line.startswith("data: "):
                                self._take(viewing, line[6:])
            await asyncio.sleep(RETRY)

    async def watch(self, conversation):
        """A tab that only watches, over a WebSocket."""
        while True:
            url = f"{self._random.choice(self._nodes).ws_url}/agents/chaos/{conversation}"
            with suppress(OSError, websockets.WebSocketException):
                async with websockets.connect(url, proxy=None, max_size=None, close_timeout=0) as socket:
                    await self._listen(socket, conversation)
            await asyncio.sleep(RETRY)

    async def _listen(self, socket, conversation):
        viewings = {}
        listed = {}  # the replies in the last list of messages, by the id of the user's message
        async for message in socket:
            frame = json.loads(message)
            if frame["type"] == "cf_agent_stream_resuming":
                viewings.pop(frame["id"], None)
                await socket.send(json.dumps({"type": "cf_agent_stream_resume_ack", "id": frame["id"]}))
            elif frame["type"] == "cf_agent_chat_messages":
                listed = {asked["id"]: reply for asked, reply in itertools.pairwise(frame["messages"])}
                for reply in [message for message in frame["messages"] if message["role"] == "assistant"][-1:]:
                    self.held[conversation] = tokens_in(reply)
            elif frame["type"] == "cf_agent_use_chat_response":
                if frame["id"] not in viewings:
                    viewings[frame["id"]] = self._viewing("WebSocket")
                if frame["done"]:
                    viewing = viewings.pop(frame["id"])
                    viewing.ended = frame["outcome"] != "recovering"
                    # An ack that comes after a newer turn has begun is answered with the list, and no chunks.
                    from_the_list = [listed[id] for id in frame.get("messageIds", []) if id in listed]
                    if frame.get("replay") and from_the_list and not viewing.tokens:
                        viewing.tokens = tokens_in(from_the_list[0])
                        viewing.times = [time.monotonic()] * len(viewing.tokens)
                    elif viewing.ended:
                        self.held[conversation] = viewing.tokens
                elif frame["body"]:
                    self._take(viewings[frame["id"]], frame["body"])

    def _viewing(self, link):
        self.viewings.append(Viewing(link=link))
        return self.viewings[-1]

    def _take(self, viewing, line):
        chunk = json.loads(line)
        if chunk["type"] == "text-delta":
            viewing.add(chunk["delta"], time.monotonic())
            self.busiest = viewing.tokens[-1].pid if viewing.tokens else self.busiest
        elif chunk["type"] == "start-step":
            viewing.start_step()
        elif chunk["type"] == "reset-step":
            viewing.reset_step()
