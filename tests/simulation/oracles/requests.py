"""One turn's model requests: each is on record before it is sent, and is closed once."""

from collections import Counter

from perdure.core.text import Json
from tests.simulation.oracles.tape import Violation


class Requests:
    def __init__(self) -> None:
        self.open: list[int] = []

    def apply(self, row: Json, counts: Counter[str]) -> None:
        if row["is"] == "requesting":
            counts["request: on record"] += 1
            self.open.append(row["number"])
            return
        if row["number"] not in self.open:
            raise Violation(9, f"request {row['number']} was metered twice, or never began")
        self.open.remove(row["number"])
        counts[f"request: {row['purpose']} {row['outcome']}"] += 1
        counts["request: on record"] -= row["outcome"] == "unsent"
        check_all_on_record(counts)


def check_all_on_record(counts: Counter[str]) -> None:
    """This goes by the whole world's counts, since a request for a summary does not say whose it is."""
    if counts["request: sent"] > counts["request: on record"]:
        raise Violation(9, "the model got a request that is not on record")
