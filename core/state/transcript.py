"""A conversation's finished messages, each kept as the JSON that clients are sent."""

from perdure.core.text import Json, dumps, loads


class Transcript:
    def __init__(self) -> None:
        self.ids: list[str] = []
        self.bodies: list[bytes] = []
        self._positions: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.ids)

    def position(self, id: str | None) -> int | None:
        return None if id is None else self._positions.get(id)

    def message(self, position: int) -> Json:
        message: Json = loads(self.bodies[position])
        return message

    def add(self, message: Json) -> None:
        self.add_encoded(message["id"], dumps(message))

    def add_encoded(self, id: str, body: bytes) -> None:
        self._positions[id] = len(self.ids)
        self.ids.append(id)
        self.bodies.append(body)

    def cut(self, keep: int) -> list[bytes]:
        """Keep the first messages, and return the rest."""
        for id in self.ids[keep:]:
            del self._positions[id]
        removed = self.bodies[keep:]
        del self.ids[keep:], self.bodies[keep:]
        return removed
