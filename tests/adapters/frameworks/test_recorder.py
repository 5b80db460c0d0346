from perdure.adapters import Agent, Runtime
from perdure.adapters.frameworks.recorder import Recorder
from perdure.core.model import Reasoning
from tests.adapters.frameworks.scripted import on_asyncio


@on_asyncio
async def test_text_does_not_overtake_an_event_of_the_same_moment():
    def producer(turn):
        recorder = Recorder(turn, None)

        async def work():
            recorder.add(Reasoning("think"))
            recorder.add("say")

        return recorder.chunks(work)

    async with Runtime(Agent("a", producer=producer), "sqlite://") as runtime:
        chat = runtime.chat("a", "c")
        result = await chat.result(await chat.send("Hi"))
    assert [part["text"] for part in result.message["parts"] if "text" in part] == ["think", "say"]
