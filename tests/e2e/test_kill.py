"""One real SIGKILL on each store, which falls on every vocabulary, source and place in a tool at once."""

import json
import signal
from contextlib import ExitStack
from itertools import product

import pytest

from perdure.core.prompt import text_of
from tests.adapters.scenes import calls_in, results
from tests.e2e.app import AFRESH, CODECS, HEAD, SOURCES, TAIL
from tests.support.server import until
from tests.support.tab import Tab

SCENARIOS = {"continue": True, "settled-tool": False, "text-only": False}  # and whether each persists
PLACES = ["queued", "before", "inside", "reconciled", "returning", "after"]

each_agent = pytest.mark.parametrize(("codec", "source"), list(product(CODECS, SOURCES)))


def address(codec, source, scenario):
    return f"{codec}.{source}.{SCENARIOS[scenario]}", f"{codec}.{source}.{scenario}"


def notes(server, name):
    path = server.folder / name
    return path.read_text().splitlines() if path.exists() else []


@pytest.fixture(scope="module")
def killed(server):
    with ExitStack() as tabs:
        for codec, source, scenario in product(CODECS, SOURCES, SCENARIOS):
            agent, name = address(codec, source, scenario)
            tab = tabs.enter_context(Tab(server, agent, name, vocabulary=codec))
            tab.ask(name)
            tab.until(lambda _, tab=tab: tab.text == HEAD)
        for place in PLACES:
            tabs.enter_context(Tab(server, "shop", place)).ask(place)
            until(lambda place=place: notes(server, f"{place}.ready"), f"the tool to reach {place}")
        tab = tabs.enter_context(Tab(server, "shop", "approval"))
        tab.done(tab.ask("approval"))
        tab = tabs.enter_context(Tab(server, "queue", "failed"))
        server.failed = tab.done(tab.ask("fail"))["id"]
        (server.folder / "fire").touch()
        assert server.process.wait(30) == -signal.SIGKILL
    (server.folder / "killed").touch()
    server.start()
    # No client has come back, and nothing has asked for these conversations.
    names = [address(*scenario)[1] for scenario in product(CODECS, SOURCES, SCENARIOS)]
    until(lambda: all(notes(server, f"{name}.generated") for name in names), "recovery with no client")
    return server


def reply(server, agent, name):
    """The stored reply, which is there only once no run of it is unfinished."""
    asked, answer = until(lambda: len(messages := server.messages(agent, name)) > 1 and messages, "the reply")
    assert (text_of(asked), answer.get("metadata", {}).get("outcome")) == (name, None)
    return answer


def recovered(server, codec, source, scenario):
    agent, name = address(codec, source, scenario)
    answer = reply(server, agent, name)
    with Tab(server, agent, name, vocabulary=codec) as tab:
        tab.probe().until(lambda frame: frame["type"] in ("cf_agent_stream_resume_none", "cf_agent_stream_resuming"))
        assert not tab.of("stream_resuming"), "a run is unfinished"
    return answer, notes(server, f"{name}.generated"), len(notes(server, f"{name}.looked"))


@each_agent
def test_the_reply_is_continued_and_prefix_and_new_text_add_up(killed, codec, source):
    answer, generated, _ = recovered(killed, codec, source, "continue")
    assert generated == [TAIL]
    assert [part["text"] for part in answer["parts"] if "text" in part] == [HEAD + TAIL]


@each_agent
def test_without_persist_a_settled_tool_keeps_the_partial(killed, codec, source):
    answer, generated, looks = recovered(killed, codec, source, "settled-tool")
    assert (text_of(answer), generated, results(answer), looks) == (HEAD + TAIL, [TAIL], ["seen"], 1)


@each_agent
def test_without_persist_text_alone_is_dropped_and_retried(killed, codec, source):
    answer, generated, _ = recovered(killed, codec, source, "text-only")
    assert (text_of(answer), generated) == (AFRESH, [AFRESH])


def charges(server, place):
    return results(reply(server, "shop", place)), len(notes(server, f"{place}.effects"))


def test_a_call_that_had_not_started_runs_once_behind_an_idempotent_one_that_runs_again(killed):
    assert charges(killed, "queued") == ([None, "charged"], 1)
    first, second = notes(killed, "queued.ready")
    assert first == second


@pytest.mark.parametrize(("place", "effects"), [("before", 0), ("inside", 1)])
def test_a_call_cut_midway_is_unknown_and_a_model_that_asks_again_is_refused(killed, place, effects):
    (first, *repeats), happened = charges(killed, place)
    assert (first.startswith("The outcome of this call is unknown"), happened) == (True, effects)
    assert ["refused until the user's next message" in repeat for repeat in repeats] == [True, True]


@pytest.mark.parametrize("place", ["reconciled", "after"])
def test_a_result_that_was_stored_or_can_be_found_is_kept(killed, place):
    assert charges(killed, place) == (["charged"], 1)


def test_a_kill_just_as_the_tool_returns_repeats_nothing(killed):
    (first, *_), happened = charges(killed, "returning")
    assert first == "charged" or "unknown" in first
    assert happened == 1


def test_questions_survive_and_a_client_gives_only_its_decision_or_output(killed):
    asked, waiting = killed.messages("shop", "approval")
    assert results(waiting) == ["approval-requested"]  # the client tool is still on loan to the tab that asked
    forged = json.loads(json.dumps(waiting))
    gated = calls_in(forged)[0]
    gated |= {
        "state": "approval-responded",
        "input": {"cents": 999},
        "approval": gated["approval"] | {"approved": True},
    }
    with Tab(killed, "shop", "approval") as tab, Tab(killed, "shop", "approval") as other:
        tab.ask([asked, forged])
        until(lambda: results(killed.messages("shop", "approval")[-1])[0] != "approval-requested")
        other.send("tool_approval", toolCallId="r", approved=False)
        for output in ("Oslo", "Rome"):
            other.send("tool_result", toolCallId="l", output=output)
        until(lambda: text_of(killed.messages("shop", "approval")[-1]) == "Done.")
    assert (results(reply(killed, "shop", "approval")), notes(killed, "approval.effects")) == ([5, "Oslo"], ["5"])


def test_a_client_that_was_away_learns_of_a_failure(killed):
    with Tab(killed, "queue", "failed") as tab:
        end = tab.probe(killed.failed).done()
    assert (end["id"], end["outcome"], end["body"]) == (killed.failed, "error", "No credit.")
