"""The bare core with a list for a store, a clock that tests move, and a crash that costs nothing."""

from perdure.core import Conversation
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import inputs as i
from perdure.core.log import Append, Recall
from perdure.core.model import Finish, ToolCall
from perdure.core.policy import Policy
from perdure.core.prompt import text_of
from perdure.core.state.records import Call
from perdure.core.wire.checks import text_message

VOCABULARIES = ["ai-sdk", "ag-ui", "pi"]


class Rig:
    def __init__(self, source="model", **policy):
        self.policy = Policy(source=source, **policy)
        self.now = 1000.0
        self.rows = []
        self.marks = {}
        self.base = 0
        self.due = None
        self.commands = []
        self._inputs = 0
        self.crash()

    def crash(self):
        """Forget everything but the committed rows, and load those from the base on."""
        self.core, self.alarm = Conversation("agent", "chat", self.policy), None
        self.tell(e.Acquired, [row for row in self.rows if row.seq >= self.base])

    def tell(self, event, *args, **named):
        recalls = []
        for command in self.core.handle(event(self.now, *args, **named)):
            if isinstance(command, Append):
                self._store(command)
            elif isinstance(command, c.WakeAt):
                self.alarm = command.time
            else:
                self.commands.append(command)
                recalls += [command] * isinstance(command, Recall)
        if self.core.committed < self.core.head:
            self.tell(e.Committed, self.core.head)
        for recall in recalls:
            self.recall(recall)

    def _store(self, append):
        self.rows += append.rows
        self.rows = [row for row in self.rows if not any(a <= row.seq < b for a, b in append.drops)]
        self.marks |= {mark.name: mark for mark in append.marks}
        self.marks = {name: mark for name, mark in self.marks.items() if mark.seq >= append.erased_below}
        self.base = append.base or self.base
        self.due = self.due if append.due is None else append.due

    def recall(self, recall):
        if recall.spans is None:
            self.tell(e.Recalled, recall, [row for row in self.rows if row.kept])
            return
        marks = [mark for name, mark in self.marks.items() if any(a <= name <= b for a, b in recall.spans)]
        named = {mark.seq for mark in marks}
        self.tell(e.Recalled, recall, [row for row in self.rows if row.seq in named], marks)

    def meet(self, need):
        """Recall all that a function of `needs` asks for."""
        while need(self.core.state):
            self.recall(need(self.core.state))

    def wait(self, seconds):
        until = self.now + seconds
        while self.alarm is not None and self.alarm <= until:
            self.now, self.alarm = max(self.now, self.alarm), None
            self.tell(e.Tick)
        self.now = until

    def all(self, kind):
        return [command for command in self.commands if isinstance(command, kind)]

    def ask(self, input, *args, **named):
        self._inputs += 1
        self.tell(e.Asked, input(f"input{self._inputs}", *args, **named))
        return self.all(c.Acknowledge)[-1].receipt

    def send(self, text="Hello", **named):
        """The message's id is its text."""
        return self.ask(i.Submit, f"request{self._inputs}", text_message(text, text), **named)

    @property
    def attempt(self):
        return self.all(c.StartAttempt)[-1]

    def say(self, *items):
        self.tell(e.Produced, self.attempt.attempt, items)

    def finish(self, *items):
        self.say(*items)
        self.tell(e.Finished, self.attempt.attempt)

    def fail(self, *args, **named):
        self.tell(e.Failed, self.attempt.attempt, "it broke.", *args, **named)

    def plan(self, *calls, limit=None):
        """End the step in calls, each a tool's name or a `Call`."""
        calls = [Call(call, call, "{}") if isinstance(call, str) else call for call in calls]
        asked = [(ToolCall(at, call.id, call.name, call.arguments), call) for at, call in enumerate(calls)]
        self.tell(e.Prepared, self.attempt.attempt, self.policy.continuation, limit)
        self.tell(e.Finished, self.attempt.attempt, Finish("tool-calls"), asked)

    def report(self, name, kind="ok", **named):
        run = [run for run in self.all(c.RunTool) if run.call.name == name][-1]
        self.tell(e.ToolEnded, run.key, i.Report(kind, **named))

    @property
    def turn(self):
        return self.core.state.newest

    @property
    def outcome(self):
        return self.turn.run.ending and self.turn.run.ending.outcome

    @property
    def parts(self):
        reply = self.core.state.reply_of(self.turn)
        return [part for part in reply["parts"] if part["type"] != "step-start"] if reply else []

    @property
    def text(self):
        return text_of({"parts": self.parts})

    @property
    def history(self):
        return [text_of(message) for message in self.core.state.history()]
