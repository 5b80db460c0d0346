"""A TCP proxy in front of the test's own Postgres, which can lose and delay what passes."""

import socket
import threading
from contextlib import suppress

SYNC = b"S\0\0\0\4"


class Proxy:
    """`trap(marker, fault)` spoils the next request that holds `marker`, and sets `sprung`.

    - "lose answer": Postgres runs it, and the client's connection drops.
    - "delay": the client's connection drops, and Postgres gets the request only at `deliver()`.
    - "stall": Postgres runs it but for the final Sync, which commits. Then every link goes silent.

    `carried` counts the bytes that passed, in both directions.
    """

    def __init__(self, url, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{port}/", f":{self._listener.getsockname()[1]}/")
        self.silent = False
        self.refusing = False
        self.carried = 0
        self.sprung = threading.Event()
        self._trap = None
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def trap(self, marker, fault):
        self._trap = (marker, fault)

    def deliver(self):
        """Send the delayed request, and wait until Postgres has run it."""
        server, request = self._delayed
        server.sendall(request)
        assert self._answered.wait(20)

    def cut(self):
        while self._sockets:
            _drop(self._sockets.pop())

    def close(self):
        _drop(self._listener)
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self.refusing:
                    _drop(client)
                    continue
                threading.Thread(target=self._link, args=(client,), daemon=True).start()

    def _link(self, client):
        with client, socket.socket() as server, suppress(OSError):
            self._sockets += [client, server]
            server.connect(("127.0.0.1", self._port))
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            trapped = threading.Event()
            answers = threading.Thread(target=self._answers, args=(server, client, trapped), daemon=True)
            answers.start()
            self._requests(client, server, trapped)
            if not (trapped.is_set() or self.silent):
                _drop(server)
            answers.join()
            while self.silent and client.recv(1 << 16):
                pass

    def _requests(self, client, server, trapped):
        with suppress(OSError):
            for data in _received(client):
                self.carried += len(data)
                if self._trap and self._trap[0] in data:
                    trapped.set()
                    return self._spring(client, server, data)
                if not self.silent:
                    server.sendall(data)
        return None

    def _spring(self, client, server, request):
        _, fault = self._trap
        self._trap = None
        self._answered = threading.Event()
        self._delayed = (server, request)
        if fault == "stall":
            assert request.endswith(SYNC)
            self.silent = True
            server.sendall(request.removesuffix(SYNC))
        else:
            if fault == "lose answer":
                self.deliver()
            _drop(client)
        self.sprung.set()

    def _answers(self, server, client, trapped):
        with suppress(OSError):
            for data in _received(server):
                self.carried += len(data)
                if trapped.is_set():
                    self._answered.set()
                elif not self.silent:
                    client.sendall(data)
        if not self.silent:
            _drop(client)


def _received(end):
    return iter(lambda: end.recv(1 << 16), b"")


def _drop(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
