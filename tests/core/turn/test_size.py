from tests.core.rig import Rig


def test_a_reply_past_its_size_limit_fails():
    rig = Rig(max_reply_chars=100, max_reply_bytes=100)
    rig.send()
    rig.say("x" * 200)
    assert "limit of 100 " in rig.turn.run.ending.reason
