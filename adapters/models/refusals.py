"""Whether leaner messages could mend an error. Providers share no code for that, so their words are read as well.

A request that is called invalid for no known reason counts as refused content. Guessing so wrongly costs a few more
requests, while the opposite mistake would fail every later turn of the conversation.
"""

import re

from perdure.core.model import ProviderDetail, Refusal
from perdure.core.text import Json


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_TOO_LONG = _any_of(
    r"context[ _-]?(length|window|size|limit)",
    r"(prompt|input|request|payload|message|conversation)s?[ _](is |was |entity |body )?too[ _](long|large)",
    r"(maximum|max)[ _](allowed )?(prompt|input|model|sequence)[ _](length|len|tokens)",
    r"(input|prompt) token count|input tokens exceed|too many (input )?tokens|token limit|max_new_tokens. must be",
    r"reduce the length|range of input length|(string|array)_above_max_length|too many total text bytes",
)
_COUNTS_THE_INPUT = _any_of(r"input tokens|in the messages|your prompt")
"""vLLM blames `max_tokens` when the input leaves too little room for it."""
_NEVER_FITS = _any_of(r"request too large")
"""OpenAI's 429 for one request that is larger than a whole minute's allowance."""
_WINDOW = _any_of(
    r"(?:context|prompt|model|input) (?:length|size|window|window limit)(?: is| of)?(?: only)? \(?(\d[\d,]*)",
    r"> (\d+) maximum",
    r"context limit: \d+ \+ \d+ > (\d+)",
    r"(\d+) maximum context length",
    r"tokens allowed \(?(\d+)",
    r"(?:configured limit of|exceeds the limit of|token limit:|must be <=) (\d+)",
)
_MESSAGE_PARAMS = _any_of(r"(body\.)?(messages|input|input_tokens|contents|prompt|url|file_\w+|image\w*)\b")
_ABOUT_MESSAGES = _any_of(
    r"\b(messages|input|contents)(\.\d|\[\d|\", ?\d)",
    r"\b(image|audio|video|pdf|multimodal|vision|mmproj)",
    r"roles? must|signature|encrypted.content|tool.call.(id|arguments)|jinja|flagged|moderation",
)
_ABOUT_SETTINGS = _any_of(
    r"\b(temperature|top_[pk]|max_\w*tokens|tool.choice|reasoning.effort|response_format|stream_options)\b",
    r"\btools(\.\d|\[\d)|schema|budget_tokens|thinking\.type|does not support tools|anthropic-beta",
    r"(unknown|unsupported|unrecognized) (request )?(parameter|argument)|extra inputs",
    r"api.key|credit balance|usage limit|quota|billing",
)
_WRONG_MODEL = _any_of(r"(invalid|unknown|not a valid) model|model.(\S+ )?(not.found|(does )?not.exist|decommissioned)")
_PLAINLY_CONTENT = _any_of(r"(image|audio|file) input|roles must alternate|jinja|tool call arguments|was flagged")


def refusal_in(detail: ProviderDetail, *, doubtful: bool) -> Refusal | None:
    """`doubtful` is for an error that looks like the provider's own fault. llama.cpp reports bad input that way."""
    words = f"{detail.code} {detail.message}"
    if detail.status == 413:
        return "too-long"
    if detail.status == 429 or "rate_limit" in detail.code:
        return "too-long" if _NEVER_FITS.search(words) else None
    if detail.status not in (None, 400, 403, 404, 415, 422, 500):
        return None
    names_the_messages = bool(_MESSAGE_PARAMS.match(detail.param))
    names_a_setting = bool(detail.param) and not names_the_messages
    if _TOO_LONG.search(words) and (not names_a_setting or _COUNTS_THE_INPUT.search(words)):
        return "too-long"
    if names_a_setting or _WRONG_MODEL.search(words):
        return None
    if doubtful:
        return "content" if _PLAINLY_CONTENT.search(words) else None
    if detail.status in (403, 404):  # OpenRouter uses these for flagged text and for images that it cannot route
        return "content" if names_the_messages or _PLAINLY_CONTENT.search(words) else None
    if names_the_messages or _ABOUT_MESSAGES.search(words):
        return "content"
    return None if _ABOUT_SETTINGS.search(words) else "content"


def window_in(message: str, error: Json) -> int | None:
    """The size of the context in tokens, if an error of length names it."""
    if isinstance(error.get("n_ctx"), int):  # llama.cpp
        return int(error["n_ctx"]) or None
    found = _WINDOW.search(message)
    if found is None or found.lastindex is None:
        return None
    return int(found[found.lastindex].replace(",", "")) or None
