"""Today's runtime on a released store. It runs in a thread, so that many tests can share it."""

from contextlib import contextmanager
from functools import partial

import anyio
from anyio.from_thread import start_blocking_portal

from perdure.adapters import Runtime
from perdure.core.prompt import text_of
from tests.releases import stores
from tests.releases.agents import VOCABULARIES, Shop

PATIENCE = 30
LEASE = 1.0
"""A restored dump looks like a restart of Postgres, after which the killed node is given this long to come back."""


@contextmanager
def upgrade(kind, url, *, shift=0):
    """With a `shift`, each agent now speaks the vocabulary that many places further on."""
    shop = Shop()
    speaking = dict(zip(VOCABULARIES, VOCABULARIES[shift:] + VOCABULARIES[:shift], strict=True))
    agents = [agent for old, new in speaking.items() for agent in shop.agents(old, new)]
    with (
        start_blocking_portal("trio") as portal,
        portal.wrap_async_context_manager(Runtime(agents, url, lease=LEASE)) as runtime,
    ):
        yield Upgraded(stores.recorded(kind), shop, runtime, portal)


class Upgraded:
    def __init__(self, recorded, shop, runtime, portal):
        self.recorded = recorded
        self.shop = shop
        self.runtime = runtime
        self._portal = portal

    def call(self, function, *args, **kwargs):
        async def patiently():
            with anyio.fail_after(PATIENCE):
                return await function(*args, **kwargs)

        return self._portal.call(patiently)

    def scene(self, agent, name):
        return Scene(self, agent, name)

    def scenes(self, name, source="model"):
        """The conversation of this name, once for each vocabulary that the release wrote it in."""
        return [self.scene(f"{source}-{vocabulary}", name) for vocabulary in VOCABULARIES]


class Scene:
    """One conversation of the store. It has the methods of `Chat`, as blocking calls."""

    def __init__(self, upgraded, agent, name):
        self._upgraded = upgraded
        self._key = [agent, name]
        self._chat = upgraded.runtime.chat(agent, name)
        self.requests = upgraded.recorded["requests"][agent][name]
        self.as_released = upgraded.recorded["read"][agent][name]

    def __getattr__(self, method):
        return partial(self._upgraded.call, getattr(self._chat, method))

    def read(self):
        return self._upgraded.call(stores.read, self._chat, self.requests)

    def say(self, message):
        return self.result(self.send(message))

    def last_result(self):
        """That of the last request that the release took."""
        return self.result(self.requests[-1])

    def assert_it_ends_as_under_the_release(self):
        """Apart from times and new ids, which differ from one recovery to the next."""
        if self.requests:
            self.last_result()
        assert _outline(self.read()) == _outline(self.as_released)

    @property
    def effects_before(self):
        return self._own(self._upgraded.recorded["effects"])

    @property
    def effects_since(self):
        return self._own(self._upgraded.shop.effects)

    def _own(self, effects):
        return [(tool, key) for *conversation, tool, key in effects if conversation == self._key]


def _shape(message):
    """Only some vocabularies mark steps, and a released turn with no chunk yet takes the agent's new vocabulary."""
    return [(part["type"], part.get("state")) for part in message["parts"] if part["type"] != "step-start"]


def _outline(read):
    return {
        "messages": [(message["id"], message["role"], text_of(message)) for message in read["messages"]],
        "parts": [_shape(message) for message in read["messages"]],
        "archived": read["archived"],
        "calls": [(call["turn"], call["name"], call["arguments"], call["state"]) for call in read["calls"]],
        "results": {request: (result["outcome"], result["usage"]) for request, result in read["results"].items()},
    }
