"""Spans, read from a real SDK. Each case has a process of its own, since a tracer provider is set only once."""

import json
import subprocess
import sys

import pytest

from tests.support.server import ROOT

# These are laid over the environment for one test. Logfire's plug-in for Pydantic would slow every other process.
INSTRUMENTATION = {
    "logfire": "logfire",
    "openinference": "openinference-instrumentation-openai,openinference-instrumentation-anthropic",
}


def run(case, *args, python=(sys.executable,)):
    command = [*python, "-m", "tests.adapters.traced", case, *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return run("turns", tmp_path_factory.mktemp("traces"))


def paths(spans):
    """Each span's name, after those of its ancestors."""
    by_id = {span["id"]: span for span in spans}

    def path(span):
        parent = by_id.get(span["parent"])
        return [*(path(parent) if parent else []), span["name"]]

    return {" > ".join(path(span)) for span in spans}


def test_a_turn_has_a_span_for_each_request_tool_and_child_and_joins_its_requests_trace(traces):
    spans = traces["over http"]
    assert {span["trace"] for span in spans} == {"ab" * 16}
    turn = "invoke_agent test"
    assert paths(spans) == {
        turn,
        f"{turn} > chat scripted",
        f"{turn} > execute_tool look",
        f"{turn} > execute_tool look > the app's own",
        f"{turn} > execute_tool helper",
        f"{turn} > execute_tool helper > invoke_agent helper",
        f"{turn} > execute_tool helper > invoke_agent helper > chat scripted",
    }
    last_request = [span for span in spans if span["name"] == "chat scripted"][-1]
    assert last_request["attributes"]["gen_ai.usage.output_tokens"] == 3
    assert last_request["attributes"]["gen_ai.conversation.id"] == "c"


def test_message_text_is_there_only_if_asked_for(traces):
    assert "secret" not in json.dumps([traces["over http"], traces["failing"]])
    for secret in ("secret question", "secret result", "secret answer"):
        assert secret in json.dumps(traces["with content"])


def test_a_turn_is_one_trace_across_a_crash(traces):
    spans = traces["crashed"]
    assert len({span["trace"] for span in spans}) == 1
    assert [span["name"] for span in spans].count("chat scripted") == 2


def test_each_token_is_on_one_turn_span_across_a_child_and_a_wait(traces):
    turns = [span for span in traces["waited"] if span["name"].startswith("invoke_agent")]
    assert len({span["trace"] for span in turns}) == 1
    assert [span["attributes"]["gen_ai.usage.output_tokens"] for span in turns] == [10, 101, 1000]


def test_a_failure_marks_its_spans(traces):
    assert [span["attributes"]["error.type"] for span in traces["failing"]] == ["ModelError", "failed"]


def test_with_no_sdk_nothing_of_opentelemetry_is_imported():
    assert run("untraced") == []


@pytest.mark.parametrize("library", INSTRUMENTATION)
def test_instrumented_sdks_log_no_error(library):
    python = ("uv", "run", "--no-sync", "--with", INSTRUMENTATION[library], "python")
    assert run("instrumented", library, python=python) == {"texts": ["Hello."] * 3, "logged": []}
