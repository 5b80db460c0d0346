"""The ids that a new call may not have, since clients find a call by its id.

Messages that are not in memory may hold any id that a provider makes by counting, but none that it makes at random.
"""

import re

from attrs import define, field

from perdure.core.state.transcript import Transcript

_RANDOM_RUN = re.compile(r"[A-Za-z0-9]{20}")


@define
class CallIds:
    _transcript: Transcript = field(eq=False, repr=False)
    known: set[str] = field(factory=set)

    def __contains__(self, id: object) -> bool:
        may_be_in_the_past = self._transcript.held_from > 0 and not _RANDOM_RUN.search(str(id))
        return id in self.known or may_be_in_the_past
