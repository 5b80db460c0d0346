import runpy
import subprocess
import sys

from tests.support.server import ROOT

EXAMPLE = ROOT / "examples" / "bare_core.py"


def test_the_reply_goes_on_after_each_kill_and_is_not_made_again_once_it_has_ended(tmp_path):
    answer, command = runpy.run_path(str(EXAMPLE))["ANSWER"], [sys.executable, EXAMPLE, tmp_path / "chat.db"]
    for length in (12, 45):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.read(length) == answer[:length]
            process.kill()
    assert subprocess.check_output(command, text=True) == f"{answer}\n"
    stored = (tmp_path / "chat.db").read_bytes()
    assert b'"continue"' in stored
    assert subprocess.check_output(command, text=True) == f"{answer}\n"
    assert (tmp_path / "chat.db").read_bytes() == stored


def test_it_is_under_100_lines():
    assert len(EXAMPLE.read_text().splitlines()) < 100
