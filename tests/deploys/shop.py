"""One turn, written for each source of replies: say a word, charge, and then write a sentence that can be held up."""

from perdure.adapters import Agent, tool
from perdure.adapters.models import Call, Finish, Pause, ScriptedModel
from tests.adapters.frameworks import scripted
from tests.adapters.scenes import QUICK, eventually

FRAMEWORKS = ("pydantic_ai", "langgraph")
SOURCES = ("model", "producer", *FRAMEWORKS)
OPENING = "One moment. "
FIRST_HALF = "This sentence is cut"
SECOND_HALF = " in the middle."
REPLY = OPENING + FIRST_HALF + SECOND_HALF


class Shop:
    """It outlives a runtime, as a payment service and a framework's checkpointer do. `held` names a step to hold up."""

    continuation = "prefill"

    def __init__(self, source, *, held=None, gated=False):
        self.held = held
        self.charges = 0
        self.steps = []
        """The name of each step that a model or a producer has begun: "call" or "sentence"."""
        self._source = source
        self._gated = gated

        async def charge() -> str:
            self.charges += 1
            return "charged"

        self._charge = tool(charge, needs_approval=gated and source == "model")
        if source in FRAMEWORKS:
            make = getattr(scripted, source)
            self._framework = make(self._script, [charge], gated=["charge"] if gated else [])

    def agent(self, vocabulary="ai-sdk", *, source=None, name="shop"):
        match source or self._source:
            case "model":
                settings = {"model": self, "tools": [self._charge]}
            case "producer":
                settings = {"producer": self._produce, "continuation": "prefill"}
            case _:
                settings = {"producer": self._framework}
        return Agent(name, vocabulary=vocabulary, budget=QUICK, **settings)

    async def stream(self, request):
        has_called = any("toolCallId" in part for message in request.reply for part in message["parts"])
        if has_called:
            async for text in self._sentence(request.prefix):
                yield text
            yield Finish()
            return
        self.steps.append("call")
        yield OPENING.removeprefix(request.prefix)
        await eventually(lambda: self.held != "call")
        async for event in ScriptedModel(Call("charge")).stream(request):
            yield event

    async def _sentence(self, prefix):
        self.steps.append("sentence")
        yield FIRST_HALF.removeprefix(prefix)
        await eventually(lambda: self.held != "sentence")
        yield SECOND_HALF

    async def _produce(self, turn):
        """Shows its call in chunks of its own, which are those of the agent's vocabulary."""
        codec = turn.codec
        id = f"call-{turn.id}"
        shown = next((part for part in turn.partial.parts if "toolCallId" in part), None)
        if shown is None:
            self.steps.append("call")
            yield OPENING.removeprefix(turn.prefix)
            await eventually(lambda: self.held != "call")
            for chunk in _whole_call(codec, id):
                yield chunk
            if self._gated:
                for chunk in codec.approval_request(id, f"approval-{turn.id}"):
                    yield chunk
                return
        if not turn.partial.has_settled_tool_results:
            output = await turn.run_tool(self._charge, call_id=id)
            for chunk in codec.output(id, "charge", output):
                yield chunk
        async for text in self._sentence(turn.prefix):
            yield text

    def _script(self, seen):
        """For a framework's model, which drops the space that a text begins with."""
        step = "sentence" if seen.results else "call"
        self.steps.append(step)
        yield FIRST_HALF + " " if seen.results else OPENING
        while self.held == step:
            yield Pause(0.005)
        yield SECOND_HALF if seen.results else Call("charge", id=f"call-{len(self.steps)}")


def _whole_call(codec, id):
    return [*codec.call_start(id, "charge", id), codec.delta(("tool", id), "{}"), *codec.call_end(id, "charge", {})]


async def until_shown(chat, text):
    """Wait until a viewer has been sent `text`, in any vocabulary."""
    chunks = chat.follow()
    seen = ""
    while text not in seen:
        chunk = await anext(chunks)
        seen += chunk.get("assistantMessageEvent", chunk).get("delta", "")
    await chunks.aclose()
