"""Which proxy a URL goes through. `NO_PROXY` is read as the SDKs read it: libcurl and urllib each know fewer forms."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, urlsplit


def proxy_for(url: SplitResult) -> str:
    """Empty if there is none."""
    from urllib.request import getproxies

    proxies = getproxies()
    if any(_exempts(entry.strip().lower(), url) for entry in proxies.get("no", "").split(",")):
        return ""
    return proxies.get(url.scheme) or proxies.get("all", "")


def _exempts(entry: str, url: SplitResult) -> bool:
    """An entry is `*`, an address, a network or a domain. It may name a scheme and a port too."""
    host = url.hostname or ""
    scheme, _, place = entry.rpartition("://")
    if scheme not in ("", "all", url.scheme):
        return False
    with suppress(ValueError):
        return ip_address(host) in ip_network(place.replace("[", "").replace("]", ""), strict=False)
    try:
        named = urlsplit(f"//{place}")
        on_this_port = named.port in (None, url.port or (443 if url.scheme == "https" else 80))
    except ValueError:
        return False
    domain = named.hostname or ""
    if not (on_this_port and (domain or scheme)):
        return False
    suffix = domain.removeprefix("*")
    if not suffix or suffix.startswith("."):
        return host.endswith(suffix)
    return host == suffix or host.endswith(f".{suffix}")
