"""Chunks from lines of JSON."""

from collections.abc import Iterable, Iterator

import msgspec

from perdure.core.text import Json, loads


class LineReader:
    def read(self, lines: bytes) -> list[Json]:
        return next(self.batches(lines))

    def batches(self, bodies: Iterable[bytes] | bytes) -> Iterator[list[Json]]:
        chunks = []
        for body in bodies.split(b"\n") if isinstance(bodies, bytes) else bodies:
            try:
                if body.strip():
                    chunks.append(loads(body, dict))
            except msgspec.DecodeError:
                break
        yield chunks
