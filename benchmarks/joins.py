"""Cut real replies, recover them through the runtime under each strategy, and count joined, replaced and spliced.

    python -m benchmarks.joins [--adapter openai|anthropic] [--strategy prefill|anchor|restart] [--shift N]

It needs the model that `python -m tests.support.llama` builds, prints every seam, and exits with 1 on a splice.
"""

import argparse
import logging
import re
import sys
from collections import Counter
from contextlib import aclosing
from difflib import SequenceMatcher

import trio

from perdure.adapters import Agent, Budget
from perdure.adapters.models import Anthropic, ModelRequest, OpenAIChat
from perdure.core.wire.checks import text_message
from tests.support.llama import Llama

STRATEGIES = ("prefill", "anchor", "restart")
MAX_TOKENS = 48
PROMPTS = [
    "Explain photosynthesis.",
    "Tell a story about a lighthouse keeper.",
    "Write a Python function that reverses a string.",
    "List five tips for better sleep.",
    "Why is the sky blue?",
    "Describe the city of Paris.",
    "How do I boil an egg?",
    "Write a poem about the sea.",
    "What is a database index?",
    "Write an email that asks for a day off.",
    "Explain how a bicycle works.",
    "Write a SQL query that counts orders by customer.",
    "Summarise the history of Rome.",
    "Compare cats and dogs as pets.",
    "What causes earthquakes?",
    "Give me a recipe for pancakes.",
    "Explain recursion to a child.",
    "Make a Markdown table of three planets and their sizes.",
    "How does a vaccine work?",
    "Describe a walk through a forest in autumn.",
]
_ASIDE = re.compile(r"</?cut>|cut off|I apologi[sz]e|I'm sorry|as an AI|character for character", re.IGNORECASE)


class CutOnce:
    """Streams the start of a reply that the model gave, breaks off, and leaves the recovery to the model."""

    def __init__(self, model, deltas):
        self.continuation = model.continuation
        self._model = model
        self._deltas = deltas
        self.requests = []
        self.said = []

    async def stream(self, request):
        self.requests.append(request)
        self.said.append("")
        if len(self.requests) == 1:
            for delta in self._deltas:
                yield delta
            return
        async with aclosing(self._model.stream(request)) as events:
            async for event in events:
                if isinstance(event, str):
                    self.said[-1] += event
                yield event


def flaw(prefix, final, uncut):
    """Why a continued reply reads as two answers, if it does. This shares nothing with the seam that it checks."""
    if not final.startswith(prefix):
        return "the text that was shown has changed"
    added = final[len(prefix) :]
    expected = uncut[len(prefix) :]
    if added[:20] == expected[:20] or (added and expected and added.startswith(expected)):
        return None  # it goes on as the uncut reply did
    old = re.findall(r"\w+", prefix.lower())
    new = re.findall(r"\w+", added.lower())
    if not new:
        return "it stops at the cut"
    if _ASIDE.search(added):
        return "it talks about the cut"
    if any(old[-count:] == new[:count] for count in range(1, len(old) + 1)):
        return "it repeats the words before the cut"
    if len(old) > 3 and SequenceMatcher(None, old[:8], new[:8]).ratio() > 0.5:
        return "it starts over"
    if len(old) > 3 and " ".join(old[-4:]) in " ".join(new[:12]):
        return "it goes round again"
    if prefix[-1].isalpha() and expected[0].isalpha() and not added[0].isalpha():
        return "a word is left broken"
    if expected[0].isspace() and added[0].isalnum():
        return "two words run together"
    if re.search(r"[\w,]\s*$", prefix) and expected.lstrip()[:1].islower() and added.lstrip()[0].isupper():
        return "a new sentence begins inside the cut one"
    return None


async def recover(model, prompt, deltas, cut):
    cutting = CutOnce(model, deltas[:cut])
    prefix = "".join(deltas[:cut])
    final = (await Agent("joins", model=cutting, budget=Budget(backoff=0.001)).generate(prompt)).text
    if cutting.requests[-1].continuation is None:
        verdict = "replaced"
        why = None if final == cutting.said[-1] else "it is not the new answer alone"
        refused = f", after refusing {cutting.said[1][:60]!r}" if len(cutting.said) > 2 else ""
        seam = f"{prefix[-40:]!r} gave way to {final[:30]!r}{refused}"
    else:
        verdict = "joined"
        why = flaw(prefix, final, "".join(deltas))
        seam = f"{prefix[-50:]!r} + {final[len(prefix) :][:70]!r}"
    print(f"  {f'SPLICED, as {why}:' if why else verdict} {seam}", flush=True)
    return "spliced" if why else verdict


def connect(llama, adapter, strategy):
    if adapter == "anthropic":
        return Anthropic(
            "m", base_url=llama.origin, continuation=strategy, max_tokens=MAX_TOKENS, settings={"temperature": 0}
        )
    settings = {"temperature": 0, "max_tokens": MAX_TOKENS}
    return OpenAIChat("m", base_url=llama.url, continuation=strategy, settings=settings)


async def measure(llama, adapters, strategies, shift):
    replies = []
    async with aclosing(connect(llama, adapters[0], "restart")) as model:
        for prompt in PROMPTS:
            events = model.stream(ModelRequest([text_message("question", prompt)]))
            replies.append([event async for event in events if isinstance(event, str)])
    counts = {}
    for adapter in adapters:
        for strategy in strategies:
            print(f"{adapter}, {strategy}")
            count = counts[adapter, strategy] = Counter()
            async with aclosing(connect(llama, adapter, strategy)) as model:
                for index, (prompt, deltas) in enumerate(zip(PROMPTS, replies, strict=True)):
                    place = 1 + (index + shift) % len(PROMPTS)
                    cut = 1 + len(deltas) * place // (len(PROMPTS) + 4)  # from the third token to near the end
                    count[await recover(model, prompt, deltas, cut)] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--adapter", action="append", choices=("openai", "anthropic"))
    parser.add_argument("--strategy", action="append", choices=STRATEGIES)
    parser.add_argument("--shift", type=int, default=0, help="cut each reply at another place")
    options = parser.parse_args()
    logging.getLogger("perdure").setLevel(logging.ERROR)  # every cut would log a warning
    with Llama() as llama:
        adapters = options.adapter or ["openai", "anthropic"]
        counts = trio.run(measure, llama, adapters, options.strategy or STRATEGIES, options.shift)
    print("\n| Adapter | Strategy | Joined | Replaced | Spliced |\n|---|---|---|---|---|")
    for (adapter, strategy), count in counts.items():
        print(f"| {adapter} | {strategy} | {count['joined']} | {count['replaced']} | {count['spliced']} |")
    sys.exit(any(count["spliced"] for count in counts.values()))


if __name__ == "__main__":
    main()
