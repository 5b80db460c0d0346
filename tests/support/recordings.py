"""Replays recorded provider streams through an agent, and compares the turn with what the official SDKs read.

    uv run python -m tests.support.recordings streams.jsonl.xz

Each line of the file has `source`, `api` (`chat`, `responses` or `anthropic`) and an SSE `body`. It also has what the
SDK read: `text`, `calls` as pairs of a name and arguments, the counts of `citations` and `files`, `usage` as input and
output tokens, and `finish`. Lines whose `source` differs only after a `#` are the responses of one conversation.

A strict fake of the API serves each conversation, once for each vocabulary, and so judges every request that follows a
stream. The agent has no tools, so a call's result is an error. The history then goes to all the strict fakes.
"""

import json
import logging
import lzma
import sys
from contextlib import ExitStack
from pathlib import Path

import trio

from perdure.adapters import Agent, Budget, Runtime
from perdure.adapters.models import Finish, ModelRequest
from perdure.core.prompt import is_our_call, repair, text_of
from tests.support.providers import Raw
from tests.support.strict import STRICT, Claude, OpenAIChatApi, OpenAIResponsesApi


class AnyChat(OpenAIChatApi):
    assistant_fields = ("reasoning", "reasoning_content", "reasoning_details")
    call_fields = ("extra_content",)
    call_id = r".+"


class AnyClaude(Claude):
    binds = False  # recorded signatures belong to other prompts


FAKES = {"chat": AnyChat, "responses": OpenAIResponsesApi, "anthropic": AnyClaude}


class Listening:
    """A model that keeps the `Finish` of each response."""

    continuation = "restart"

    def __init__(self, model):
        self.model = model
        self.finishes = []

    async def stream(self, request):
        async for event in self.model.stream(request):
            if isinstance(event, Finish):
                self.finishes.append(event)
            yield event


def events_of(recording):
    lines = recording["body"].splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data:") and "[DONE]" not in line]


async def replay(conversation, vocabulary, others):
    """The differences from the SDKs, and the refusals, for the responses of one conversation."""
    Fake = FAKES[conversation[0]["api"]]
    faults = []
    with Fake(*(Raw([one["body"].encode()]) for one in conversation), "Done.") as fake:
        for recording in conversation if Fake is OpenAIResponsesApi else ():
            fake.learn(events_of(recording))
        model = Listening(fake.model())
        agent = Agent("test", model=model, vocabulary=vocabulary, budget=Budget(errors=1), max_steps=100)
        async with Runtime(agent, "sqlite://") as runtime:
            chat = runtime.chat(agent, "chat")
            for _ in range(len(conversation) + 1):
                if len(model.finishes) <= len(conversation):
                    await chat.send("Go")
                    result = await chat.result()
                    faults += [f"failed: {result.error}"] if result.error else []
            await chat.send("And now?")
            assert (await chat.result()).text == "Done." or fake.refused
            history = await chat.messages()
    faults += differences(conversation, history, model.finishes)
    faults += [f"refused: {message}" for message in fake.refused]
    for other, model in others:
        request = ModelRequest(repair(history[:-1]))
        try:
            _ = [event async for event in model.stream(request)]
        except Exception as error:
            faults.append(f"refused by {type(other).__name__}: {error!r} {other.refused[-1:]}")
    return faults


def differences(conversation, history, finishes):
    replies = [message for message in history if message["role"] == "assistant"]
    parts = [part for reply in replies for part in reply["parts"]]
    calls = [part for part in parts if is_our_call(part)]
    finishes = finishes[: len(conversation)]
    ours = {
        "text": "".join(map(text_of, replies)).replace("Done.", ""),
        "calls": [[part["type"].removeprefix("tool-"), part["input"]] for part in calls],
        "citations": sum(part["type"].startswith("source-") for part in parts),
        "files": sum(part["type"] == "file" for part in parts),
        "usage": [[finish.usage.get("input_tokens"), finish.usage.get("output_tokens")] for finish in finishes],
        "finish": [finish.raw_reason for finish in finishes],
    }
    theirs = {
        "text": "".join(one["text"] for one in conversation).replace("Done.", ""),
        "calls": [call for one in conversation for call in one["calls"]],
        "citations": sum(one["citations"] for one in conversation),
        "files": sum(one["files"] for one in conversation),
        "usage": [one["usage"] for one in conversation],
        "finish": [one["finish"] for one in conversation],
    }
    return [f"{name}: {ours[name]!r:.200} is not {theirs[name]!r:.200}" for name in ours if ours[name] != theirs[name]]


async def main(path):
    conversations = {}
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as lines:
        for recording in map(json.loads, lines):
            conversations.setdefault(recording["source"].partition("#")[0], []).append(recording)
    clean = 0
    with ExitStack() as stack:
        fakes = [stack.enter_context(Fake()) for Fake in STRICT]
        others = [(fake, fake.model(f"{fake.name}-other")) for fake in fakes]
        for source, conversation in conversations.items():
            faults = await replay(conversation, "ai-sdk", others)
            for vocabulary in ("ag-ui", "pi"):
                faults += await replay(conversation, vocabulary, [])
            clean += 0 if faults else len(conversation)
            for fault in dict.fromkeys(faults):
                print(f"{source}: {fault}")
    print(f"{clean} of {sum(map(len, conversations.values()))} streams had no difference, failure or refusal")


if __name__ == "__main__":
    logging.disable()
    trio.run(main, Path(sys.argv[1]))
