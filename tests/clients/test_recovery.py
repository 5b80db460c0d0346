"""Real clients through a real SIGKILL: the demo's recovery harness, and replies from a real model."""

import signal

import pytest

from perdure.core.prompt import text_of
from tests.clients.scripts import once, result, run_script
from tests.support.llama import llama as llama
from tests.support.node import find_node
from tests.support.server import Server

pytestmark = pytest.mark.timeout(400)

QUESTION = "Explain photosynthesis in detail."
REPLY = 'tanstack reply to "hi": ' + " ".join(f"word{number}" for number in range(200)) + "."
SESSIONS = {
    "kept": {"text": "hi"},
    "tool": {"text": "hi", "persist": False, "withTool": True},
    "text": {"text": "hi", "persist": False},
}


def run_demo(folder, sessions, *args):
    with Server("", f"sqlite:///{folder}/demo.db", kind="demo", args=args) as server:
        try:
            return run_script("recovery.mjs", folder, server, sessions=sessions, patience=120)
        finally:
            server.kill(signal.SIGTERM)  # so that the supervisor takes the serving process with it


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    find_node()
    return once(tmp_path_factory, "recovery", lambda folder: run_demo(folder, SESSIONS))


def assert_continued(seen):
    status, text = seen["status"], seen["end"]["text"]
    assert (status["recoveredVia"], status["fiberRows"], status["incidentCount"]) == ("continue", 0, 1)
    assert status["partialPrefixChars"] >= len(seen["live"]["text"]) and status["recoveryGeneratedChars"] > 0
    assert status["partialPrefixChars"] + status["recoveryGeneratedChars"] == len(text)
    assert text.startswith(seen["live"]["text"])


def test_a_late_client_acks_one_offer_and_gets_the_replay_and_then_the_live_tail(sessions):
    seen = result(sessions["kept"])
    replayed, live = seen["replayed"], seen["live"]
    assert (live["offers"], live["acks"]) == (1, 1) and replayed["replayedFrames"] > 0
    assert live["chunks"] > replayed["chunks"] and REPLY.startswith(live["text"])
    assert (seen["end"]["connections"], seen["end"]["acks"]) == (2, 2)


def test_a_killed_reply_is_continued(sessions):
    seen = result(sessions["kept"])
    assert_continued(seen)
    assert seen["end"]["text"] == REPLY


def test_without_persist_a_settled_tool_keeps_the_partial(sessions):
    seen = result(sessions["tool"])
    assert_continued(seen)
    assert seen["status"]["partialHadSettledTool"] and not seen["status"]["persistPolicy"]
    assert seen["end"]["text"] == REPLY


def test_without_persist_text_alone_is_dropped_and_retried(sessions):
    seen = result(sessions["text"])
    status = seen["status"]
    assert (status["recoveredVia"], status["partialPrefixChars"], status["fiberRows"]) == ("retry", 0, 0)
    assert seen["end"]["text"] == REPLY


def test_the_bridge_sees_a_real_models_reply_continued(llama, tmp_path):
    model = ("--base-url", llama.url, "--model", "smol", "--continuation", "prefill")
    seen = result(run_demo(tmp_path, {"real": {"text": QUESTION, "provider": "real"}}, *model)["real"])
    text, cut = seen["end"]["text"], seen["status"]["partialPrefixChars"]
    print(f"before the kill: {text[:cut]!r}\nafter it: {text[cut:]!r}")
    assert_continued(seen)


def test_use_agent_chat_sees_a_real_models_reply_continued(llama, tmp_path):
    store, env = f"sqlite:///{tmp_path}/chat.db", {"MODEL_URL": llama.url}
    with Server("tests.clients.real_agent:agent", store, env=env) as server:
        seen = result(run_script("real_model.mjs", tmp_path, server, question=QUESTION, patience=120)["answer"])
        recoveries = server.http.get("/metrics").text
    shown, (_, reply) = seen["shown"], seen["messages"]
    print(f"before the kill: {shown!r}\nafter it: {text_of(reply).removeprefix(shown)!r}")
    assert [part["type"] for part in reply["parts"]] == ["step-start", "text"]
    assert text_of(reply).startswith(shown) and len(text_of(reply)) > len(shown)
    assert 'kind="prefill"} 1' in recoveries
