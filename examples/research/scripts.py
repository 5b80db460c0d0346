"""Stand-ins for a model, so that the example needs no key. Each step is made from the results of the one before."""

import re

from perdure.adapters.models import Call


def results(request, tool):
    """The calls of a tool in the reply so far."""
    return [part for message in request.reply for part in message["parts"] if part["type"] == f"tool-{tool}"]


def told(call):
    return call.get("output") or call.get("errorText") or "It was not approved."


def editor(request):
    findings = results(request, "researcher")
    published = results(request, "publish")
    if not findings:
        topics = re.split(r",\s*(?:and\s+)?|\s+and\s+", request.user_text)
        plan = f"I will give each of these {len(topics)} topics to a researcher, and publish what they find."
        return [plan, *(Call("researcher", {"task": topic}) for topic in topics)]
    report = "\n\n".join(map(told, findings))
    if not published:
        return Call("publish", {"title": request.user_text, "body": report})
    return f"{told(published[0])}\n\n{report}"


def researcher(request):
    topic = request.user_text
    searches = results(request, "search")
    saved = results(request, "save_finding")
    if not searches:
        return [f"I will search the library for {topic}, and keep the best passage.", Call("search", {"query": topic})]
    if "output" not in searches[0]:
        return f"{topic}: The search failed. {told(searches[0])}"
    source, _, quote = searches[0]["output"].splitlines()[0].partition(": ")
    if not saved:
        return Call("save_finding", {"topic": topic, "source": source, "quote": quote})
    if "output" not in saved[0]:
        return f"{topic}: The finding was not saved. {told(saved[0])}"
    return f"{topic}: {quote} ({source})"
