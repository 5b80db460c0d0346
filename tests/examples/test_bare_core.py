import json
import runpy
import sqlite3
import subprocess
import sys
from contextlib import closing

from tests.support.server import ROOT

EXAMPLE = ROOT / "examples" / "bare_core.py"
# The example sleeps before each word. Here each sleep takes a line of input, so a kill cannot come too late.
A_WORD_PER_LINE = f"""
import runpy, time
time.sleep = lambda seconds: input()
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


def test_the_reply_goes_on_after_each_kill_and_is_not_made_again_once_it_has_ended(tmp_path):
    answer, command = runpy.run_path(str(EXAMPLE))["ANSWER"], [sys.executable, EXAMPLE, tmp_path / "chat.db"]
    held = [sys.executable, "-c", A_WORD_PER_LINE, tmp_path / "chat.db"]
    for length in (12, 45):
        with subprocess.Popen(held, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            # Too few words for one run to reach the second length, and enough for two, however soon the first dies.
            print("\n" * 8, end="", file=process.stdin, flush=True)
            assert process.stdout.read(length) == answer[:length]
            process.kill()
    for _ in range(2):
        assert subprocess.check_output(command, text=True) == f"{answer}\n"
        with closing(sqlite3.connect(tmp_path / "chat.db")) as database:
            records = [json.loads(body) for (body,) in database.execute("SELECT body FROM log WHERE kept")]
        assert [record["action"] for record in records if record["is"] == "attempted"] == ["step", *["continue"] * 2]


def test_it_is_under_100_lines():
    assert len(EXAMPLE.read_text().splitlines()) < 100
