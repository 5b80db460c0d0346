"""Where a direct request goes and what it carries. The environment is read as the providers' SDKs read it."""

import base64
import os
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlsplit

from msgspec import Struct

from perdure.adapters.models.http.proxies import proxy_for
from perdure.adapters.models.model import ModelError

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")


class Api(Struct, frozen=True):
    """A provider's API. `sdk` is the name of its package, which also begins the names of its variables."""

    sdk: str
    client_class: str
    error_class: str
    url: str
    key_variables: tuple[str, ...]
    headers: Mapping[str, str]
    header_variables: Mapping[str, str]

    def key(self, api_key: str | None, base_url: str | None) -> str | None:
        found = api_key or next(filter(None, map(os.environ.get, self.key_variables)), None)
        # A local server needs no key, but the SDKs insist on one.
        return found or ("none" if base_url else None)

    def variable(self, name: str) -> str:
        return os.environ.get(f"{self.sdk.upper()}_{name}", "")


OPENAI = Api(
    sdk="openai",
    client_class="AsyncOpenAI",
    error_class="OpenAIError",
    url="https://api.openai.com/v1",
    key_variables=("OPENAI_API_KEY",),
    headers={},
    header_variables={"openai-organization": "ORG_ID", "openai-project": "PROJECT_ID"},
)
ANTHROPIC = Api(
    sdk="anthropic",
    client_class="AsyncAnthropic",
    error_class="AnthropicError",
    url="https://api.anthropic.com",
    key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    headers={"anthropic-version": "2026-10-21"},
    header_variables={},
)


class Target(Struct, frozen=True):
    base_url: str
    query: str
    headers: Mapping[str, str]
    proxy: str
    ca_file: str
    ca_folder: str

    def url(self, path: str) -> str:
        if not path.startswith("/"):
            return path  # where a redirect leads
        if not self.query:
            return self.base_url + path
        return f"{self.base_url}{path}{'&' if '?' in path else '?'}{self.query}"


def target_of(api: Api, base_url: str | None, key: str, headers: Mapping[str, str]) -> Target:
    url = urlsplit(base_url or api.variable("BASE_URL") or api.url)
    if url.scheme not in ("http", "https"):
        raise ModelError(f"{api.sdk.upper()}_BASE_URL must begin with http:// or https://")
    sent = _default_headers(api, key) | {name.lower(): value for name, value in headers.items()}
    login, _, host = url.netloc.rpartition("@")
    if login:
        user, _, password = unquote(login).partition(":")
        sent["authorization"] = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
    for name, value in sent.items():
        if not isinstance(value, str):
            raise ModelError(f"the header {name[:40]!r} must be a string, not {type(value).__name__}")
        if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise ModelError(f"the header {name[:40]!r} holds a line break or another character that HTTP forbids")
    return Target(
        base_url=f"{url.scheme}://{host}{_escaped(url.path.rstrip('/'))}",
        query=_escaped(url.query),
        headers=sent,
        proxy=proxy_for(url),
        ca_file=os.environ.get("SSL_CERT_FILE", ""),
        ca_folder=os.environ.get("SSL_CERT_DIR", ""),
    )


def _escaped(part: str) -> str:
    return quote(part, safe="%/?:@!$&'()*+,;=")


def _default_headers(api: Api, key: str) -> dict[str, str]:
    headers = {
        "accept": "application/json",
        "accept-encoding": "identity",
        "content-type": "application/json",
        "user-agent": "perdure",
        "authorization": f"Bearer {key}",
        **api.headers,
    }
    for name, variable in api.header_variables.items():
        if api.variable(variable):
            headers[name] = api.variable(variable)
    for line in api.variable("CUSTOM_HEADERS").split("\n"):
        name, colon, value = line.partition(":")
        if colon:
            headers[name.strip().lower()] = value.strip()
    return headers
