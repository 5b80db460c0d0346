"""What each input does to a conversation. The server's history is the truth: a client's copy is only a request."""

from typing import assert_never

from perdure.core import inputs as i
from perdure.core.journal import Journal
from perdure.core.policy import Policy
from perdure.core.state import records as r
from perdure.core.state.fold import Turn
from perdure.core.text import Json
from perdure.core.turn.lifecycle import Driver


class Admission:
    def __init__(self, journal: Journal, policy: Policy, driver: Driver) -> None:
        self._journal = journal
        self._state = journal.state
        self._policy = policy
        self._driver = driver

    def admit(self, input: i.Input) -> None:
        """Act on an input once, and write its receipt."""
        if (receipt := self._state.receipts.get(input.id)) is None:
            receipt = self._act(input) or r.Receipt(input.id)
            if isinstance(input, i.Submit | i.Respond) and receipt.request not in (None, input.request):
                receipt.alias = input.request
        self._journal.write(receipt)

    def _act(self, input: i.Input) -> r.Receipt | None:
        match input:
            case i.Submit():
                return self._submit(input)
            case i.Respond():
                return self._respond(input)
            case i.Stop():
                self._stop(input.request)
            case i.Clear():
                self._stop_all()
                self._journal.write(r.Cleared(self._journal.now, [*self._state.receipts.values()]))
            case i.SetMessages():
                self._set_messages(input.messages)
            case i.Import():
                return self._import(input)
            case i.LateResult():
                self._driver.calls.late(input.key, input.report)
            case _:
                assert_never(input)
        return None

    def _submit(self, submit: i.Submit) -> r.Receipt:
        state, transcript, message = self._state, self._state.transcript, submit.message
        if submit.request in state.runs:
            return r.Receipt(submit.id, submit.request)
        if message is None:
            if (at := transcript.position(submit.regenerate_after)) is None:
                return _invalid(submit, "The message to regenerate from is not in this conversation.")
            return self._start(submit, None, keep=at + 1)
        at, asker = transcript.position(message["id"]), state.asked_by.get(message["id"])
        if at is None:
            if asker in state.queue:
                if asker.submitted.message and asker.submitted.message["parts"] != message["parts"]:
                    return _invalid(submit, "This message is still queued. Edit it once its turn has begun.")
                return r.Receipt(submit.id, asker.run.request)
            if state.active and message["id"] == state.active.id:
                return _invalid(submit, "The message has the id of a reply.")
            return self._append(submit, message)
        stored = transcript.message(at)
        if stored["role"] != "user":
            return _invalid(submit, f"The message has the id of a stored {stored['role']} message.")
        if stored["parts"] != message["parts"]:
            return self._start(submit, message, keep=at)
        last = at == len(transcript) - 1
        under_way = state.active if last else None
        # A turn that left no reply may be tried again, unless it acted: only a regenerate repeats that.
        tried = state.latest if state.latest and state.latest.submitted.message is None else asker
        acted = tried is not None and any(entry.started_at is not None for entry in tried.ledger.entries.values())
        unanswered = last and not state.active and not state.queue and not acted
        if submit.regenerate_after or unanswered or (submit.rerun and not last):
            return self._start(submit, None, keep=at + 1)
        turn = under_way or asker  # the same message again: it is answered already
        return r.Receipt(submit.id, turn.run.request if turn else None)

    def _append(self, submit: i.Submit, message: Json) -> r.Receipt:
        state, policy = self._state, self._policy
        if state.active and submit.answers:
            self._driver.calls.answer(state.active, submit.answers, submit.caller)
        waiting = [turn for turn in state.queue if turn.phase == "queued"]
        if policy.overlap == "drop" and (state.streaming or waiting):
            return r.Receipt(submit.id, refusal="busy", reason="A reply is in progress, so the message was dropped.")
        if len(state.queue) >= policy.max_queued:
            reason = f"This conversation already has {policy.max_queued} messages waiting. Send again after a reply."
            return r.Receipt(submit.id, refusal="full", reason=reason)
        if policy.overlap == "latest":
            for turn in waiting:
                self._journal.write(r.Passed(turn.id, self._journal.now, "skipped"))
        return self._start(submit, message)

    def _start(self, submit: i.Submit, message: Json | None, keep: int | None = None) -> r.Receipt:
        now = self._journal.now
        if keep is not None:
            self._rewrite(keep, [])
        persist = self._policy.persist if submit.persist is None else submit.persist
        given = (submit.fields, submit.caller, submit.client_tools, persist, submit.concurrency)
        self._journal.write(r.Submitted(submit.id, submit.request, now, message, *given))
        return r.Receipt(submit.id, submit.request)

    def _respond(self, respond: i.Respond) -> r.Receipt:
        journal, state, turn = self._journal, self._state, self._state.active
        if respond.request in state.runs:
            return r.Receipt(respond.id, respond.request)
        answered = turn is not None and self._driver.calls.answer(turn, respond.answers, respond.caller)
        if respond.insist and not answered:
            return _invalid(respond, "No call with that id awaits such an answer. Only the first one counts.")
        if turn and turn.phase == "paused":
            wanted = turn.resume_wanted or (respond.resume and (answered or respond.request is not None))
            if wanted and not any(entry.awaits_decision or entry.awaits_output for entry in turn.ledger.open.values()):
                journal.write(r.Resumed(respond.request or respond.id, journal.now))
            elif wanted and answered and not turn.resume_wanted:
                journal.write(r.ResumeWanted())
        return r.Receipt(respond.id, state.latest.run.request if state.latest else None)

    def _stop(self, request: str | None) -> None:
        if request is None:
            self._stop_turn(self._state.active or next(iter(self._state.queue), None))
            return
        attached = (receipt.request for receipt in self._state.receipts.values() if receipt.alias == request)
        if run := self._state.runs.get(request) or self._state.runs.get(next(attached, None) or ""):
            self._stop_turn(run.turn)

    def _stop_turn(self, turn: Turn | None) -> None:
        if turn and turn is self._state.active:
            self._driver.end(turn, "stopped")
        elif turn and turn.phase == "queued":
            self._journal.write(r.Passed(turn.id, self._journal.now, "stopped"))

    def _stop_all(self) -> None:
        for turn in [*self._state.queue, self._state.active]:
            self._stop_turn(turn)

    def _rewrite(self, keep: int, tail: list[Json]) -> None:
        self._stop_all()
        if tail or keep < len(self._state.transcript):
            self._journal.write(r.Rewritten(self._journal.now, keep, tail))

    def _set_messages(self, wanted: list[str | Json]) -> None:
        """A client may remove or reorder messages, and write the user's. Any other message is the stored one."""
        state, transcript = self._state, self._state.transcript
        unfinished = {turn.message_id for turn in state.queue} | {state.active.id if state.active else None}
        ids = {item if isinstance(item, str) else item["id"]: item for item in wanted}
        keep, tail = 0, list[Json]()
        for id, item in ids.items():
            at = transcript.position(id)
            stored = None if at is None else transcript.message(at)
            own = isinstance(item, dict) and id not in unfinished and (stored is None or stored["role"] == "user")
            message = item if own and isinstance(item, dict) else stored
            if at == keep and not tail and message == stored:
                keep += 1
            elif message:
                tail.append(message)
        if tail or keep < len(transcript):
            # Stopping adds the unfinished messages to the transcript. Those that the client lists stay.
            self._stop_all()
            stopped = [at for id in ids if id in unfinished and (at := transcript.position(id)) is not None]
            self._rewrite(keep, tail + [transcript.message(at) for at in stopped])

    def _import(self, input: i.Import) -> r.Receipt | None:
        state = self._state
        if state.active or state.queue:
            return r.Receipt(input.id, refusal="busy", reason="A turn is unfinished. Stop it before importing.")
        if taken := [
            message["id"] for message in input.messages if state.transcript.position(message["id"]) is not None
        ]:
            return _invalid(input, f"The conversation already has a message with the id {taken[0]!r}.")
        self._rewrite(len(state.transcript), input.messages)
        return None


def _invalid(input: i.Input, reason: str) -> r.Receipt:
    return r.Receipt(input.id, refusal="invalid", reason=reason)
