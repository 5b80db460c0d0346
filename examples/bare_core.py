"""Drives the core from blocking code, with sqlite3 as the store. Kill it, run it again, and the reply goes on.

python examples/bare_core.py chat.db
"""

import json
import sqlite3
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing

from perdure.core import Conversation, Policy
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.inputs import Submit
from perdure.core.log import Append, Row

ANSWER = "Each of these words is stored before it is printed, so a kill loses none of them and repeats none of them."
QUESTION = {"id": "question", "role": "user", "parts": [{"type": "text", "text": "Do you survive a kill?"}]}


def model(attempt: c.StartAttempt) -> Iterator[e.Event]:
    """Stands in for a model that can go on from a prefix."""
    for word in ANSWER.removeprefix(attempt.prefix).split():
        time.sleep(0.1)
        yield e.Produced(time.time(), attempt.attempt, [word if word.endswith(".") else f"{word} "])
    yield e.Finished(time.time(), attempt.attempt)


def store(database: sqlite3.Connection, append: Append) -> None:
    with database:  # all of it or none
        database.executemany("INSERT INTO log VALUES (?, ?, ?)", append.rows)
        database.executemany("DELETE FROM log WHERE ? <= seq AND seq < ?", append.drops)


def run(database: sqlite3.Connection) -> None:
    # The lock is held until the process ends, which makes this the conversation's only writer.
    database.executescript("""
        PRAGMA locking_mode = EXCLUSIVE;
        BEGIN EXCLUSIVE;
        CREATE TABLE IF NOT EXISTS log (seq INTEGER PRIMARY KEY, kept INTEGER, body BLOB);
        COMMIT;
    """)
    rows = [Row(*row) for row in database.execute("SELECT * FROM log ORDER BY seq")]
    conversation = Conversation("example", "chat", Policy(continuation="prefill"))
    events: deque[e.Event] = deque()
    events.append(e.Acquired(time.time(), rows))  # recovers the turn, if the log shows one that was cut
    events.append(e.Asked(time.time(), Submit("turn", "request", QUESTION)))  # a known id starts nothing
    events.append(e.StreamOpened(time.time(), viewer=1, dialect="chunks", request="request", holds="request"))
    attempt: Iterator[e.Event] = iter(())
    alarm = 0.0

    while True:
        event = events.popleft() if events else next(attempt, None)
        if event is None:
            time.sleep(max(0.0, alarm - time.time()))
            event = e.Tick(time.time())
        for command in conversation.handle(event):
            match command:
                case Append():
                    store(database, command)
                    events.append(e.Committed(time.time(), command.rows[-1].seq))
                case c.StartAttempt():
                    attempt = model(command)
                case c.CancelAttempt():
                    attempt = iter(())
                case c.WakeAt():
                    alarm = command.time
                case c.Send():
                    for chunk in map(json.loads, command.frames):
                        if chunk["type"] == "text-delta":
                            print(chunk["delta"], end="", flush=True)
                case c.Close():
                    print()
                    return


if __name__ == "__main__":
    with closing(sqlite3.connect(sys.argv[1] if len(sys.argv) > 1 else "chat.db")) as database:
        run(database)
