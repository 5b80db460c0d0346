"""Stores hold these names. A failure here means that stored conversations would no longer open."""

from typing import get_args

import msgspec
import pytest

from perdure.core import inputs as i
from perdure.core.state import records as r
from perdure.core.state.ledger import Entry, signature

RECORDS = {
    "receipt": "input request refusal reason alias",
    "submitted": "turn request at message fields caller client_tools persist concurrency vocabulary",
    "passed": "turn at outcome",
    "began": "turn at",
    "chose": "continuation",
    "attempted": "at action strategy kept_chars",
    "output": "offset cursor",
    "withdrawn": "offset",
    "progressed": "",
    "interrupted": "at cause reason retry_after",
    "planned": "at calls limit usage",
    "effectrequested": "at call",
    "callstarted": "key at reconciling",
    "callsettled": "key at result",
    "decided": "key at approved caller",
    "paused": "at length",
    "resumewanted": "",
    "resumed": "request at",
    "ended": "at outcome length message reason usage unplanned",
    "rewritten": "at keep tail",
    "cleared": "at receipts",
    "owed": "id kind turn due tries account",
    "tried": "id at due",
    "done": "id at given_up",
    "checkpointed": "at version messages branch barred debts receipts",
}
INPUTS = {
    "submit": "id request message regenerate_after rerun answers fields caller client_tools persist concurrency",
    "respond": "id answers resume request caller insist",
    "stop": "id request",
    "clear": "id",
    "setmessages": "id messages",
    "import": "id messages",
    "lateresult": "id key report",
}


@pytest.mark.parametrize(("union", "pinned"), [(r.Record, RECORDS), (i.Input, INPUTS)])
def test_every_stored_tag_and_field_is_still_read(union, pinned):
    kinds = {kind.__struct_config__.tag: kind for kind in get_args(union)}
    for tag, fields in pinned.items():
        assert set(fields.split()) <= set(kinds[tag].__struct_encode_fields__), tag


def test_a_record_of_an_unknown_kind_is_foreign_and_an_unknown_field_is_ignored():
    assert r.parse_row(b'{"is":"teleported"}')[0] == r.Foreign()
    assert r.parse_row(b'{"is":"interrupted","at":1,"cause":"eclipse"}')[0] == r.Foreign()
    assert r.parse_row(b'{"is":"withdrawn","offset":3,"why":"taste"}')[0] == r.Withdrawn(3)


def test_a_torn_row_is_an_error_and_not_a_newer_record():
    with pytest.raises(msgspec.DecodeError):
        r.parse_row(b'{"is":"withdrawn","offs')


def test_idempotency_keys_are_those_that_format_1_gave():
    call = r.Call("id", "charge", '{"cents":5}')
    assert Entry(r.CallKey("turn", 1, 0), call).idempotency_key == "64bea29b4f05adb786482adbbd4263d5"
    assert Entry(r.CallKey("turn", 0, 0), call).idempotency_key == "929530ec186a66a6a30284c59f9bb019"


def test_the_order_of_keys_does_not_make_another_call():
    assert signature("pay", {"a": 1, "b": {"x": 1, "y": 2}}) == signature("pay", {"b": {"y": 2, "x": 1}, "a": 1})
    assert signature("pay", {"a": [1, 2]}) != signature("pay", {"a": [2, 1]})
