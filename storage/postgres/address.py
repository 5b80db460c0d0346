"""From a Postgres URL, as hosts give it out for libpq, to what asyncpg takes.

asyncpg sends any parameter that it does not know to the server, as a setting. So those that libpq handles itself are
dealt with here: translated, dropped if they only tune the link, or refused if they ask for security that asyncpg lacks.
No error quotes a value that could be a password.
"""

import os
import ssl
from collections.abc import Mapping
from urllib.parse import unquote_plus

from attrs import field, frozen

from perdure.storage.store import StoreError

TUNING = {
    "fallback_application_name",
    "gssdelegation",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "load_balance_hosts",
    "sslcompression",
    "sslsni",
    "tcp_user_timeout",
}
"""Ignored. The lease notices a dead link by itself."""

UNSUPPORTED = {
    "channel_binding": {"disable", "prefer"},
    "gssencmode": {"disable", "prefer"},
    "require_auth": set(),
    "requirepeer": set(),
    "sslcertmode": {"allow"},
    "sslcrldir": set(),
}
"""Security that asyncpg cannot give, with the values that do not insist on it."""

FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
VARIABLES = {
    "channel_binding": "PGCHANNELBINDING",
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
    "sslcert": "PGSSLCERT",
    "sslkey": "PGSSLKEY",
    "sslcrl": "PGSSLCRL",
    "ssl_min_protocol_version": "PGSSLMINPROTOCOLVERSION",
    "ssl_max_protocol_version": "PGSSLMAXPROTOCOLVERSION",
}
"""Where libpq and asyncpg look for a TLS parameter that the URL lacks."""

DEFAULT_TIMEOUT = 60.0


@frozen
class Address:
    url: str = field(repr=False)
    """Without the parameters that asyncpg does not know."""
    timeout: float
    tls: ssl.SSLContext | None
    """None leaves TLS to asyncpg, which reads the URL's parameters."""


def parse(url: str) -> Address:
    start, _, query = url.partition("?")
    parameters = {name: os.environ[variable] for name, variable in VARIABLES.items() if variable in os.environ}
    passed_on = []
    for pair in filter(None, query.split("&")):
        name, _, value = map(unquote_plus, pair.partition("="))
        parameters[name] = value
        if name not in {"connect_timeout", *TUNING, *UNSUPPORTED}:
            passed_on.append(pair)
    _refuse_unsupported(parameters)
    _refuse_missing_files(parameters)
    return Address(
        url=f"{start}?{'&'.join(passed_on)}" if passed_on else start,
        timeout=_timeout(parameters),
        tls=_system_tls(parameters) if _trusts_system(parameters) else None,
    )


def _refuse_unsupported(parameters: Mapping[str, str]) -> None:
    for name, harmless in UNSUPPORTED.items():
        if name in parameters and parameters[name] not in harmless:
            raise StoreError(
                f"The Postgres URL or its environment asks for {name}, which Perdure's driver, asyncpg, does not "
                "support. Remove it, and set sslmode=verify-full, so that the server must prove its identity with its "
                "certificate."
            )
    if "ssl" in parameters:
        raise StoreError("A Postgres URL has no parameter `ssl`. Write sslmode=verify-full, or another sslmode.")


def _refuse_missing_files(parameters: Mapping[str, str]) -> None:
    """asyncpg's own error does not say which file, and would pass for a server that is down."""
    if parameters.get("sslmode") not in ("require", "verify-ca", "verify-full"):
        return
    for name in FILES:
        path = parameters.get(name)
        if path and (name, path) != ("sslrootcert", "system") and not os.access(path, os.R_OK):
            raise StoreError(f"Cannot read {path}, which is the Postgres connection's {name}. Check the path.")


def _timeout(parameters: Mapping[str, str]) -> float:
    try:
        seconds = int(parameters.get("connect_timeout", 0))
    except ValueError:
        raise StoreError("The Postgres URL's connect_timeout must be a whole number of seconds.") from None
    return seconds if seconds > 0 else DEFAULT_TIMEOUT


def _trusts_system(parameters: Mapping[str, str]) -> bool:
    """Anyone can get a certificate from the system's authorities, so they count only if the name is checked too."""
    mode = parameters.get("sslmode")
    roots = parameters.get("sslrootcert")
    if roots == "system":
        if mode not in (None, "verify-full"):
            raise StoreError("In a Postgres URL, sslrootcert=system needs sslmode=verify-full. Change the sslmode.")
        return True
    # A service file, which only asyncpg reads, may name roots of its own.
    has_service = "service" in parameters or "PGSERVICE" in os.environ
    has_own_roots = roots or has_service or os.path.exists(os.path.expanduser("~/.postgresql/root.crt"))
    return mode == "verify-full" and not has_own_roots


def _system_tls(parameters: Mapping[str, str]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # which checks the certificate and the name
    context.load_default_certs()
    context.set_alpn_protocols(["postgresql"])
    try:
        if parameters.get("sslcert"):
            password = parameters.get("sslpassword", "")
            context.load_cert_chain(parameters["sslcert"], parameters.get("sslkey") or None, lambda: password)
        if parameters.get("sslcrl"):
            context.load_verify_locations(parameters["sslcrl"])
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
        if parameters.get("ssl_min_protocol_version"):
            context.minimum_version = ssl.TLSVersion[parameters["ssl_min_protocol_version"].replace(".", "_")]
        if parameters.get("ssl_max_protocol_version"):
            context.maximum_version = ssl.TLSVersion[parameters["ssl_max_protocol_version"].replace(".", "_")]
    except (OSError, KeyError) as error:
        raise StoreError(
            f"Cannot use the Postgres connection's sslcert, sslkey, sslcrl or TLS version: {error}"
        ) from None
    return context
