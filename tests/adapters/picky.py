"""A model with a small window and dislikes, whose summaries can be checked: they list the facts that it was shown."""

import json
import re

from perdure.adapters.models import Finish, ModelError, ToolCall
from perdure.core.model import ProviderDetail
from perdure.core.prompt import text_of

FACT = re.compile(r"(?:\b|\\n)(F\d+)\b")  # in JSON, and not the end of a call's random id
DETAIL = ProviderDetail(400, "bad", "Only the operator may read this.", "messages", "req_1")


def facts(value):
    return sorted(set(FACT.findall(json.dumps(value))), key=lambda fact: int(fact[1:]))


def is_summary(request):
    return (request.instructions or "").startswith("You summarise")


class Picky:
    continuation = "restart"

    def __init__(self, window=10**9, dislikes=(), *, names_window=False, calls=0, name="picky"):
        self.name = name
        self.window = window
        """In characters, four to a token."""
        self.dislikes = list(dislikes)
        self.names_window = names_window
        self.calls = calls
        self.summary_error = None
        self.error = None
        self.seen = []
        self.taken = []

    @property
    def summaries(self):
        return [request for request in self.taken if is_summary(request)]

    @property
    def last(self):
        return json.dumps(self.taken[-1].messages)

    async def stream(self, request):
        self.seen.append(request)
        body = json.dumps(request.messages)
        if self.error or (self.summary_error and is_summary(request)):
            raise self.error or self.summary_error
        if len(body) > self.window:
            window = self.window // 4 if self.names_window else None
            raise ModelError("The request is too long.", refusal="too-long", window=window, detail=DETAIL)
        if any(dislike in body for dislike in self.dislikes):
            raise ModelError("The provider refused the request.", refusal="content", detail=DETAIL)
        self.taken.append(request)
        made = sum("toolCallId" in part for message in request.reply for part in message["parts"])
        if is_summary(request):
            yield " ".join(facts(text_of(request.messages[0])))
        elif made < self.calls:
            yield ToolCall(0, "", "fetch", json.dumps({"page": made}))
        else:
            yield "Noted. " * 20
        yield Finish(usage={"input_tokens": len(body) // 4, "output_tokens": 10})
