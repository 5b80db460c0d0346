"""Cut a real model's replies, recover them through the runtime, and count what was joined, replaced and spliced.

    python -m benchmarks.joins [--url URL] [--strategy anchor|prefill|restart] [--seed N] [--replies FILE] [--out FILE]

`--url` is a running llama-server. Without it, the small model of `python -m tests.support.llama` is started. Every
seam is printed, and the exit status is 1 if one is a splice.
"""

import argparse
import json
import logging
import random
import re
import sys
from collections import Counter
from contextlib import ExitStack, aclosing
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

import trio

from perdure.adapters import Agent, Budget, Runtime
from perdure.adapters.models import Anthropic, Finish, ModelRequest, OpenAIChat
from perdure.core.turn.sentences import least_echo_of
from perdure.core.wire.checks import text_message
from tests.support.llama import Llama

REPLY_TOKENS = 96
TOKENS_PAST_THE_CUT = 24
CUTS_PER_REPLY = 3
PASSAGE_WORDS = 8
VERDICTS = ("joined", "word or sentence replaced", "step replaced", "spliced")

# Tune the seam on other prompts than these, or the counts will mean nothing.
PROMPTS = {
    "prose": [
        "Why does ice float?",
        "Tell a story about a robot that learns to paint.",
        "Write a message that congratulates a colleague on a promotion.",
        "Summarise the history of chocolate.",
        "Explain to a beginner how a lock and key work.",
    ],
    "list": [
        "List six ways to keep a garden free of weeds, with a reason for each.",
        "Give numbered steps for wrapping a present.",
        "List the advantages and drawbacks of renting a flat, in bullet points.",
        "Give me a recipe for apple crumble.",
        "Make a checklist for buying a used car.",
    ],
    "code": [
        "Write a Python function that finds the median of a list.",
        "Write a Bash script that asks for a name and greets it.",
        "Write a C function that returns the length of a string.",
        "Write SQL that counts the orders of each month.",
        "Write a JavaScript function that shuffles an array.",
    ],
    "table": [
        "Make a Markdown table of six islands, their areas and their oceans.",
        "Make a Markdown table that compares buses, trams and taxis.",
        "Make a Markdown table of five SQL keywords and what they do.",
        "Show a week's reading plan as a Markdown table.",
        "Make a Markdown table of five films, their directors and their years.",
    ],
}
_ASIDE = re.compile(r"your message|exactly this|cut off|I apologi[sz]e|I'm sorry|as an AI", re.IGNORECASE)
_RULE = re.compile(r"^\|[-:| ]*--[-:| ]*$", re.MULTILINE)


class CutOnce:
    """Streams the start of a reply that the model gave, breaks off, and leaves the recovery to the model."""

    def __init__(self, model_for, strategy, prefix):
        self.continuation = strategy
        self._model_for = model_for
        self._prefix = prefix
        self.requests = []
        self.said = []
        self.finish = None

    async def stream(self, request):
        self.requests.append(request)
        self.said.append("")
        self.finish = None
        if len(self.requests) == 1:
            yield self._prefix
            return
        left = TOKENS_PAST_THE_CUT
        async with aclosing(self._model_for(2 * REPLY_TOKENS)) as model, aclosing(model.stream(request)) as events:
            async for event in events:
                if isinstance(event, str):
                    left -= self._is_past_the_cut(request)
                    self.said[-1] += event
                elif isinstance(event, Finish):
                    self.finish = event.reason
                yield event
                if not left:
                    yield Finish("length")
                    return

    def _is_past_the_cut(self, request):
        """Whether the model has repeated the anchor, and is not merely writing what was shown after it."""
        echo = min(request.anchor, least_echo_of(request.prefix), key=len) if request.anchor else ""
        _, found, rest = self.said[-1].partition(echo) if echo else ("", True, self.said[-1])
        in_doubt = self._prefix.rstrip()[len(request.prefix) :] if request.anchor else ""
        return bool(found) and (rest == in_doubt or not in_doubt.startswith(rest))


def passages(text):
    words = re.findall(r"\w+", text.lower())
    return {tuple(words[at : at + PASSAGE_WORDS]) for at in range(len(words) - PASSAGE_WORDS + 1)}


def flaw(kept, final, uncut):
    """Why a continued reply reads as two answers, if it does. This shares nothing with the seam that it checks."""
    if not final.startswith(kept):
        return "the text that was shown has changed"
    added = final[len(kept) :]
    expected = uncut[len(kept) :]
    if _ASIDE.search(added):
        return "it talks about the cut"
    if len(kept) >= 40 and kept[:40] in added and kept[:40] not in expected:
        return "it starts over"
    paragraphs = [] if "```" in kept else [part for part in kept.split("\n\n")[:-1] if len(part) >= 12]
    if any(part in added and part not in expected for part in paragraphs):
        return "it repeats a paragraph"
    if (passages(added) & passages(kept)) - passages(expected):
        return "it repeats a passage"
    if kept.count("```") % 2 and re.match(r"[^`]*```\w", added):
        return "it opens a code block inside one"
    if len(_RULE.findall(final)) > max(1, len(_RULE.findall(uncut))) and _RULE.search(added):
        return "it gives the table a second header"
    above, _, cut_line = kept.rpartition("\n")
    above = above.rpartition("\n")[2]
    rest_of_line, ended, _ = added.partition("\n")
    is_a_whole_row = ended and cut_line.startswith("|") and above.startswith("|")
    if is_a_whole_row and (cut_line + rest_of_line).count("|") != above.count("|"):
        return "a table's row has the wrong number of cells"
    cut_sentence = (re.split(r"[.!?]\s+|\n", kept)[-1] + added)[:30]
    if cut_sentence[:1].isupper() and final.count(cut_sentence) > max(1, uncut.count(cut_sentence)):
        return "it begins the cut sentence again"
    if added[:20] == expected[:20] or (added and added.startswith(expected)):
        return None  # it goes on as the uncut reply did
    old = re.findall(r"\w+", kept.lower())
    new = re.findall(r"\w+", added.lower())
    if not new:
        return "it stops at the cut"
    only_spaces_between = kept.rstrip(" ")[-1].isalnum() and added.lstrip(" ")[0].isalnum()
    fewest = 1 if only_spaces_between else 2  # "2." may go on with "2 cups"
    if any(old[-count:] == new[:count] for count in range(fewest, len(old) + 1)):
        return "it repeats the words before the cut"
    if len(old) > 3 and SequenceMatcher(None, old[:8], new[:8]).ratio() > 0.5:
        return "it starts over"
    sentence_is_whole = kept.rstrip().endswith((".", "!", "?"))  # and the next may take up its last words
    if len(old) > 3 and not sentence_is_whole and " ".join(old[-4:]) in " ".join(new[:12]):
        return "it goes round again"
    if kept[-1].isalpha() and expected[0].isalpha() and not added[0].isalpha():
        return "a word is left broken"
    if expected[0].isspace() and added[0].isalnum() and kept[-1].isalnum():
        return "two words run together"
    begins_a_sentence = re.match(r"\.?\s*[A-Z](?![A-Z])", added)  # which "HTTP" need not
    if re.search(r"[\w,]\s*$", kept) and expected.lstrip()[:1].islower() and begins_a_sentence:
        return "a new sentence begins inside the cut one"
    return None


async def recover(model_for, strategy, kind, prompt, uncut, prefix):
    model = CutOnce(model_for, strategy, prefix)
    agent = Agent("joins", model=model, budget=Budget(backoff=0.001), stall_timeout=3600)
    async with Runtime(agent, "sqlite://") as runtime:
        chat = runtime.chat(agent, "chat")
        request = await chat.send(prompt)
        chunks = [chunk async for chunk in chat.follow(request)]
        final = (await chat.result(request)).text
    only_grew = "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta") == final
    last = model.requests[-1]
    if last.continuation is None:
        verdict = "step replaced"
        kept = ""
        why = None if final == model.said[-1] else "it is not the new answer alone"
    else:
        verdict = "joined" if only_grew and final.startswith(prefix) else "word or sentence replaced"
        kept = prefix if verdict == "joined" else last.prefix
        why = flaw(kept, final, uncut)
        if not why and model.finish == "stop" and final.count("```") % 2:
            why = "it leaves a code block open"
    label = f"SPLICED, as {why}" if why else verdict
    print(f"{kind}, {label}: {kept[-60:]!r} + {final[len(kept) :][:80]!r}", flush=True)
    texts = {"prompt": prompt, "uncut": uncut, "prefix": prefix, "attempts": model.said[1:], "final": final}
    return {"kind": kind, "verdict": "spliced" if why else verdict, "why": why, **texts}


def places(deltas, seed):
    """A random place between two tokens in each third of a reply."""
    chance = random.Random(seed)
    edges = [1 + (len(deltas) - 1) * share // CUTS_PER_REPLY for share in range(CUTS_PER_REPLY + 1)]
    return [chance.randrange(edges[share], edges[share + 1]) for share in range(CUTS_PER_REPLY)]


def connect(origin, adapter, strategy, limit):
    if adapter == "anthropic":
        return Anthropic("m", base_url=origin, continuation=strategy, max_tokens=limit, settings={"temperature": 0})
    settings = {"temperature": 0, "max_tokens": limit}
    return OpenAIChat("m", base_url=f"{origin}/v1", continuation=strategy, settings=settings)


async def uncut_replies(model_for):
    """Each prompt's reply, token by token."""
    replies = {}

    async def ask(prompt):
        async with aclosing(model_for(REPLY_TOKENS)) as model:
            events = model.stream(ModelRequest([text_message("question", prompt)]))
            replies[prompt] = [event async for event in events if isinstance(event, str)]

    async with trio.open_nursery() as nursery:
        for prompts in PROMPTS.values():
            for prompt in prompts:
                nursery.start_soon(ask, prompt)
    return replies


async def measure(model_for, strategy, replies, seed):
    """All the cuts are recovered at once, since a server on a CPU is much faster with a batch."""
    cuts = []

    async def cut(kind, prompt, place):
        deltas = replies[prompt]
        cuts.append(await recover(model_for, strategy, kind, prompt, "".join(deltas), "".join(deltas[:place])))

    async with trio.open_nursery() as nursery:
        for kind, prompts in PROMPTS.items():
            for prompt in prompts:
                for place in places(replies[prompt], f"{seed} {prompt}"):
                    nursery.start_soon(cut, kind, prompt, place)
    return cuts


def print_table(cuts):
    print("\n| Asked for | " + " | ".join(verdict.capitalize() for verdict in VERDICTS) + " |")
    print("|---" * (len(VERDICTS) + 1) + "|")
    for kind in (*PROMPTS, "all"):
        counts = Counter(cut["verdict"] for cut in cuts if kind in (cut["kind"], "all"))
        print(f"| {kind.capitalize()} | " + " | ".join(str(counts[verdict]) for verdict in VERDICTS) + " |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--url", help="a running llama-server, such as http://127.0.0.1:8080")
    parser.add_argument("--adapter", default="openai", choices=("openai", "anthropic"))
    parser.add_argument("--strategy", default="anchor", choices=("anchor", "prefill", "restart"))
    parser.add_argument("--seed", type=int, default=0, help="cut each reply at other places")
    parser.add_argument("--replies", type=Path, help="keep the uncut replies in this file, for the next run")
    parser.add_argument("--out", type=Path, help="write every cut's whole texts to this JSON file")
    options = parser.parse_args()
    logging.getLogger("perdure").setLevel(logging.ERROR)  # every cut would log a warning
    with ExitStack() as stack:
        origin = options.url or stack.enter_context(Llama()).origin
        model_for = partial(connect, origin.rstrip("/"), options.adapter, options.strategy)
        if options.replies and options.replies.exists():
            replies = json.loads(options.replies.read_text())
        else:
            replies = trio.run(uncut_replies, model_for)
        if options.replies:
            options.replies.write_text(json.dumps(replies))
        cuts = trio.run(measure, model_for, options.strategy, replies, options.seed)
    if options.out:
        options.out.write_text(json.dumps(cuts, indent=1))
    print_table(cuts)
    tries = Counter(len(cut["attempts"]) for cut in cuts if cut["verdict"] == "joined")
    print("\nJoined, by the number of requests that it took:", dict(sorted(tries.items())))
    sys.exit(any(cut["verdict"] == "spliced" for cut in cuts))


if __name__ == "__main__":
    main()
