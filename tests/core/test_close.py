"""A conversation that is closed gives its memory back without the collector."""

import weakref

from perdure.adapters.collector import paused
from tests.core.rig import Rig


def test_closing_frees_the_transcript_and_the_replies_at_once():
    rig = Rig()
    rig.send()
    rig.finish("Hi.")
    rig.commands.clear()
    with paused():
        held = [weakref.ref(rig.core.state.transcript), weakref.ref(rig.turn.reply)]
        rig.core.close()
        assert [reference() for reference in held] == [None, None]
    assert (rig.core.owned, rig.core.state.status) == (False, "empty")
