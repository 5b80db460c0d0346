"""One request through libcurl, and its response."""

from collections.abc import Mapping

import anyio
import pycurl

from perdure.adapters.models.http.pump import Pump
from perdure.adapters.models.http.response import CONNECT_SECONDS, Take, lost
from perdure.adapters.models.http.target import Target
from perdure.adapters.models.model import ModelError

MAX_UNREAD_BYTES = 2**20
"""With this much unread, the socket is left alone, and so the provider has to wait."""

_FAULTS = {
    pycurl.E_URL_MALFORMAT: "its URL is not valid: check base_url",
    pycurl.E_ABORTED_BY_CALLBACK: "it closed with no answer",
    pycurl.E_COULDNT_RESOLVE_PROXY: "ConnectError: the proxy's name is unknown",
    pycurl.E_COULDNT_RESOLVE_HOST: "ConnectError: the host's name is unknown",
    pycurl.E_COULDNT_CONNECT: "ConnectError",
    pycurl.E_OPERATION_TIMEDOUT: "ConnectTimeout",
    pycurl.E_PEER_FAILED_VERIFICATION: "ConnectError: its certificate is not trusted, or is for another host",
    pycurl.E_SSL_CACERT_BADFILE: "ConnectError: the trusted certificates could not be read; check SSL_CERT_FILE",
}
"""libcurl's full messages name hosts and files, which clients must not see."""


async def send(target: Target, path: str, body: bytes | None) -> "Transfer":
    """POST `body`, or GET if there is none. Returns when the response's body begins, or the response ends."""
    transfer = Transfer(target, path, body)
    try:
        await transfer.begin()
    except BaseException:
        transfer.close()
        raise
    return transfer


class Transfer:
    def __init__(self, target: Target, path: str, body: bytes | None) -> None:
        self.url = target.url(path)
        self.status = 0
        self.request_headers = target.headers
        self.can_wait = False
        self._pump = Pump.current()
        self._head: list[bytes] = []
        self._unread = bytearray()
        self._is_sent = False
        self._paused = False
        self._ended = False
        self._fault: ModelError | None = None
        self._take: Take | None = None
        self._woken = anyio.Event()
        self._curl = _handle(target, self.url, body)
        self._curl.setopt(pycurl.PREREQFUNCTION, self._send_once)
        self._curl.setopt(pycurl.HEADERFUNCTION, self._head.append)
        self._curl.setopt(pycurl.WRITEFUNCTION, self._receive)

    @property
    def headers(self) -> Mapping[str, str]:
        headers: dict[str, str] = {}
        for line in self._head:
            if line.startswith(b"HTTP/"):  # what came before was a proxy's answer, or an interim one
                headers.clear()
            name, _, value = line.decode("latin-1").partition(":")
            headers[name.lower()] = value.strip()
        return headers

    async def begin(self) -> None:
        self._pump.add(self._curl, self)
        await self._woken.wait()
        self.status = self._curl.getinfo(pycurl.RESPONSE_CODE)
        if self._fault and not self.status:
            raise self._fault

    async def read(self, take: Take) -> bool:
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._take = take
        self._woken = anyio.Event()
        try:
            self.deliver()
            if self._paused and not self._ended:
                self._paused = False
                self._pump.resume(self._curl)
            if self._take is not None and not self._ended:
                await self._woken.wait()
            if self._take is None:
                return False
        finally:
            self._take = None
        if self._fault:
            raise self._fault
        return True

    def close(self) -> None:
        self._pump.remove(self._curl)
        self._curl.close()

    async def aclose(self) -> None:
        self.close()

    # What libcurl and the pump call

    def _receive(self, chunk: bytes) -> int | None:
        unread = self._unread
        if not unread:
            self._pump.news.append(self)
        elif len(unread) > MAX_UNREAD_BYTES:
            self._paused = True
            return pycurl.WRITEFUNC_PAUSE
        unread += chunk
        return None

    def deliver(self) -> None:
        """Give the reader what has come. Its task sleeps on, unless it wants to stop."""
        if not self._unread:
            return
        if self._take:
            data = bytes(self._unread)
            self._unread.clear()
            if self._take(data):
                self._take = None
            elif not self._paused:
                return
            else:
                self._take = None  # the next `read` resumes
        self._woken.set()

    def end(self, code: int) -> None:
        self._ended = True
        if code:
            self._fault = self._fault_of(code)
        self._woken.set()

    def _send_once(self, *_addresses: object) -> int:
        """libcurl would send again when a kept connection closes with no answer, and so go on through the whole pool.

        The provider may have taken each of those requests, and only one is on record.
        """
        if self._is_sent:
            self._pump.doubt_kept_connections()
            return pycurl.PREREQFUNC_ABORT
        self._is_sent = True
        return pycurl.PREREQFUNC_OK

    def _fault_of(self, code: int) -> ModelError:
        proxy_status = self._curl.getinfo(pycurl.HTTP_CONNECTCODE)
        if proxy_status >= 300:
            return lost(f"the proxy answered HTTP {proxy_status}", transient=proxy_status not in (401, 403, 407))
        return lost(_FAULTS.get(code) or pycurl.easy_strerror(code), transient=code != pycurl.E_URL_MALFORMAT)


def _handle(target: Target, url: str, body: bytes | None) -> pycurl.Curl:
    curl = pycurl.Curl()
    curl.setopt(pycurl.URL, url.encode())
    # To libcurl, a name and a semicolon is an empty header, and a name and a colon removes one of its own.
    lines = [f"{name}: {value}" if value.strip() else f"{name};" for name, value in target.headers.items()]
    curl.setopt(pycurl.HTTPHEADER, [*lines, "expect:"])
    if body is not None:
        curl.setopt(pycurl.POSTFIELDS, body)
    # With a connection for each stream, a dropped one cuts one reply, and a slow reader holds up no other.
    curl.setopt(pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1)
    curl.setopt(pycurl.UPLOAD_BUFFERSIZE, 2**14)  # each stream keeps it to its end
    curl.setopt(pycurl.CONNECTTIMEOUT, CONNECT_SECONDS)
    curl.setopt(pycurl.TCP_KEEPALIVE, True)
    curl.setopt(pycurl.NOSIGNAL, True)
    curl.setopt(pycurl.PROXY, target.proxy)
    curl.setopt(pycurl.NOPROXY, "")  # the target has decided that
    _set_trust(curl, target, pycurl.CAINFO, pycurl.CAPATH)
    if target.proxy:
        _set_trust(curl, target, pycurl.PROXY_CAINFO, pycurl.PROXY_CAPATH)
    return curl


def _set_trust(curl: pycurl.Curl, target: Target, file_option: int, folder_option: int) -> None:
    """A file or a folder, never both: with both, libcurl parses the whole file again for each connection."""
    if target.ca_folder and not target.ca_file:
        curl.setopt(folder_option, target.ca_folder.encode())
        curl.unsetopt(file_option)
        return
    if target.ca_file:
        curl.setopt(file_option, target.ca_file.encode())
    curl.unsetopt(folder_option)
