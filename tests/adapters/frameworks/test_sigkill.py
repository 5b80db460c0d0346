"""No side effect is repeated and no result is lost when a framework's process dies."""

import signal

import pytest

from tests.adapters.frameworks.scripted import calls_of
from tests.support.server import Server, until
from tests.support.tab import Tab


@pytest.mark.parametrize("framework", ["pydantic_ai", "langgraph", "openai_agents"])
def test_a_kill_inside_or_just_after_a_tool_repeats_no_effect_though_the_model_asks_again(framework, tmp_path):
    env = {"TEST_FOLDER": str(tmp_path), "TEST_FRAMEWORK": framework}
    with Server("tests.adapters.frameworks.killed:agent", f"sqlite:///{tmp_path}/db", kind="asgi", env=env) as server:

        def killed(point):
            with Tab(server, "shop", point) as tab:
                tab.ask(point)
                assert server.process.wait(60) == -signal.SIGKILL
            server.start()
            (reply,) = until(lambda: server.messages("shop", point)[1:], "the reply")
            assert reply["parts"][-1]["text"] == "Done."
            results = [part.get("errorText") or part["output"] for part in calls_of(reply)]
            return (tmp_path / f"{point}.effects").read_text().splitlines(), results

        effects, (first, second) = killed("inside")
        assert len(effects) == 1
        assert "outcome of this call is unknown" in first
        assert "refused until the user's next message" in second

        effects, results = killed("after")
        assert (len(effects), results) == (1, ["charged", "charged"])

        (first, second), results = killed("idempotent")
        assert first == second, "the second run has the same key and the same caller"
        assert (first.split()[1], results) == ("ada", ["charged"])
