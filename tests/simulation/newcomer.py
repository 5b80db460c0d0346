"""A node of a newer version. It shares the store for a moment, and knows inputs and records that ours do not."""

from perdure.core.log import Append, Row
from perdure.core.text import dumps
from perdure.storage.store import Key, Write
from tests.simulation.oracles.audit import NOVELTY
from tests.simulation.store import Database, Handle


class Newcomer(Handle):
    def __init__(self, database: Database) -> None:
        super().__init__(database, "newer")

    def post_input(self, key: Key, id: str) -> None:
        self.post(key, id, dumps({"is": NOVELTY, "id": id}))

    def write_record(self, key: Key) -> None:
        """Claim the conversation if it has no live owner, add a row, and leave."""
        claim = self.claim({key: 0}).get(key)
        if claim:
            row = Row(self._database.log(key).head + 1, True, dumps({"is": NOVELTY}))
            self.commit([Write(key, claim.epoch, Append([row]))])
            self.release({key: claim.epoch})
