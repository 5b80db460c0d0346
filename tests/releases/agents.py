"""The agents that wrote the released stores, and that serve them after the upgrade.

The release runs this file too, so it may use only what the release had. The user's message says what a turn does.
"""

import math

import anyio

from perdure.adapters import Agent, ToolContext, tool
from perdure.adapters.models import Call, Finish, ModelError, Pause, Reasoning, ScriptedModel
from perdure.core.prompt import text_of

VOCABULARIES = ("ai-sdk", "ag-ui", "pi")
BEFORE_THE_CUT = "This sentence is cut"
AFTER_THE_CUT = " in the middle."


class Shop:
    """While it is `stuck`, each turn that is to be cut stays at the point where the kill must find it."""

    def __init__(self, *, stuck=False):
        self.stuck = stuck
        self.effects = []
        """Each run of a tool, as [agent, conversation, tool, idempotency key]."""
        self.tools = {each.name: each for each in self._tools()}

    def agents(self, vocabulary, speaking):
        """The agents that the release served in `vocabulary`. They now speak the vocabulary `speaking`."""
        model = ScriptedModel(self._script, continuation="prefill")
        tools = list(self.tools.values())
        return [
            Agent(f"model-{vocabulary}", model=model, tools=tools, vocabulary=speaking),
            Agent(f"mail-{vocabulary}", model=model, tools=tools, vocabulary=speaking),
            Agent(f"producer-{vocabulary}", producer=self._produce, continuation="prefill", vocabulary=speaking),
        ]

    def _tools(self):
        async def act(name, context, slow):
            self.effects.append([context.agent, context.conversation, name, context.idempotency_key])
            if slow and self.stuck:
                await anyio.sleep_forever()
            return {"done": name}

        @tool
        async def charge(context: ToolContext, slow: bool = False) -> dict:
            return await act("charge", context, slow)

        @tool(idempotent=True)
        async def look_up(context: ToolContext, slow: bool = False) -> dict:
            return await act("look_up", context, slow)

        @tool(needs_approval=True)
        async def refund(context: ToolContext) -> dict:
            return await act("refund", context, slow=False)

        @tool(client=True)
        def locate() -> str: ...

        return [charge, look_up, refund, locate]

    def _script(self, request):
        order = request.user_text
        has_called = any("toolCallId" in part for message in request.reply for part in message["parts"])
        match order.split():
            case ["call", name, *manner] if not has_called:
                arguments = {"slow": True} if manner == ["slowly"] else {}
                usage = Finish("tool-calls", {"input_tokens": 7, "output_tokens": 3})
                return [Reasoning("A tool will do."), "One moment. ", Call(name, arguments), usage]
            case ["cut"] | ["call", _, "and", "cut"]:
                return self._cut_sentence(request.prefix)
            case ["call", *_]:
                return "Done."
            case ["hesitate"] if self.stuck:
                return Pause(math.inf)
            case ["fail"]:
                return ["Sorry, ", ModelError("the model refused.")]
            case ["recite"]:
                return " | ".join(text_of(message) for message in request.messages)
            case _:
                return f"You said: {order} \N{GRINNING FACE}"

    def _cut_sentence(self, prefix):
        if self.stuck:
            return [BEFORE_THE_CUT, Pause(math.inf)]
        return prefix + AFTER_THE_CUT if prefix else "The model started over."

    async def _produce(self, turn):
        match turn.text.split():
            case ["call", name, "slowly"]:
                await turn.run_tool(self.tools[name], {"slow": True})
                yield "Done."
            case ["call", name, "and", "cut"]:
                await turn.run_tool(self.tools[name])
                if self.stuck:
                    yield BEFORE_THE_CUT
                    await anyio.sleep_forever()
                yield AFTER_THE_CUT if turn.prefix else "The producer started over."
            case _:
                yield f"You said: {turn.text}"
