"""An HTTPS provider for the benchmarks: `python -m benchmarks.provider CERTIFICATE`. It prints its port.

It shares a core with the probe, so it does as little as it can: one thread, events made in advance, and for each token
one write, which is one TLS record. It follows the script in the user's message, as `peer/README.md` describes it.
Asked to repeat an anchor, it does so at once, in one event.
"""

import gc
import json
import re
import selectors
import socket
import ssl
import sys
import time
from collections import defaultdict
from urllib.parse import urlsplit

from benchmarks.provider.events import APIS, chunked, reply

SLOT_SECONDS = 0.002
"""Tokens that fall due within one slot are written together, at its end."""
FLAT_OUT_TOKENS = 48
"""With no rate, this many go into each write."""
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
NOTE = "exactly this text:\n"

selector = selectors.DefaultSelector()
due: defaultdict[int, list["Connection"]] = defaultdict(list)


class Connection:
    def __init__(self, tls: ssl.SSLSocket) -> None:
        self.tls = tls
        self.request = b""
        self.unsent = b""
        self.is_open = True
        self.is_streaming = False

    def serve(self, events: int) -> None:
        try:
            if events & selectors.EVENT_WRITE:
                selector.modify(self.tls, selectors.EVENT_READ, self)
                self.write(self.unsent)
                self.go_on()
            else:
                self.read()
        except ssl.SSLWantReadError:
            pass
        except OSError:
            self.close()

    def read(self) -> None:
        data = self.tls.recv(2**16)  # the first calls do the handshake
        if not data:
            raise ConnectionError
        self.request += data
        head, _, body = self.request.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if length and len(body) >= int(length[1]):
            self.request = b""
            self.begin(head.split()[1], json.loads(body))

    def begin(self, path: bytes, body: dict) -> None:
        texts = [text_of(message) for message in body.get("messages") or body["input"]]
        at = max(index for index, text in enumerate(texts) if text.startswith("{"))
        script, _ = json.JSONDecoder().raw_decode(texts[at])
        said = re.findall(r"w(\d+)", " ".join(texts[at:]).partition("}")[2])
        self.next = int(said[-1]) + 1 if said else 0
        if "report" in script:
            report(script["report"], self.next)
        api = APIS[path]
        opening, self.deltas, self.closing = reply(api, script["tokens"])
        anchor = texts[-1].partition(NOTE)[2]
        self.step = 1 / script["rate"] / SLOT_SECONDS if script.get("rate") else 0
        self.hold = script.get("holdMs", 0) / 1000 / SLOT_SECONDS
        self.slot = time.monotonic() / SLOT_SECONDS
        self.is_streaming = True
        self.write(HEAD + opening + (chunked(api.delta(f"{anchor} ", 0)) if anchor else b""))
        self.go_on()

    def go_on(self) -> None:
        """Write what is due, and book the next slot."""
        while self.is_streaming and not self.unsent:
            index = self.next
            if index < len(self.deltas) and self.step:
                self.next += 1
                self.write(self.deltas[index])
                if self.next < len(self.deltas):
                    return self.rest(self.step)
            elif index < len(self.deltas):
                self.next += FLAT_OUT_TOKENS
                self.write(b"".join(self.deltas[index : self.next]))
            elif self.hold:
                self.rest(self.hold)
                self.hold = 0
                return None
            else:
                self.is_streaming = False
                self.write(self.closing)
        return None

    def rest(self, slots: float) -> None:
        self.slot += slots
        if not self.unsent:  # or else the socket says when to go on
            due[int(self.slot) + 1].append(self)

    def write(self, data: bytes) -> None:
        try:
            self.unsent = data[self.tls.write(data) :]
        except ssl.SSLWantWriteError:
            self.unsent = data
        except OSError:
            self.close()
        if self.unsent and self.is_open:
            selector.modify(self.tls, selectors.EVENT_WRITE, self)

    def close(self) -> None:
        self.is_streaming = False
        if self.is_open:
            self.is_open = False
            selector.unregister(self.tls)
            self.tls.close()


def text_of(message: dict) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def report(ledger: str, first_token: int) -> None:
    url = urlsplit(ledger)
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall(f"GET {url.path}?event=model&from={first_token} HTTP/1.0\r\n\r\n".encode())
        connection.recv(1024)


def accept(listener: socket.socket, context: ssl.SSLContext) -> None:
    plain, _ = listener.accept()
    plain.setblocking(False)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        tls = context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
    except OSError:
        return  # its client has been killed
    selector.register(tls, selectors.EVENT_READ, Connection(tls))


def main(certificate: str) -> None:
    gc.disable()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    selector.register(listener, selectors.EVENT_READ)
    print(listener.getsockname()[1], flush=True)
    while True:
        wait = max(0, min(due) * SLOT_SECONDS - time.monotonic()) if due else None
        for key, events in selector.select(wait):
            if key.data:
                key.data.serve(events)
            else:
                accept(listener, context)
        now = time.monotonic() / SLOT_SECONDS
        for slot in sorted(slot for slot in due if slot <= now):
            for connection in due.pop(slot):
                connection.go_on()


if __name__ == "__main__":
    main(sys.argv[1])
