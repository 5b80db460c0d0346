"""Keeps a conversation from getting stuck on what its provider will not take.

Before each attempt, `prepare` brings the request within the step's target, if it has one. That may need summaries,
which are asked for one at a time. A step gets a target when its request is refused as too long, or nearly fills a
known window. Any other refusal moves it one rung down the ladder of leaner requests.

Which model a request is for is known only once its attempt has begun. It is fitted to the model of the request before,
and made again if it turns out to be for another that needs a different one.

Each measure is a record in the turn's trial, so a crash loses none of them. See `state/context.py` for how a trial
becomes what later turns use.
"""

from msgspec import Struct
from msgspec.structs import replace

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.clock import Clock
from perdure.core.context import squeeze
from perdure.core.context.leaner import next_rung
from perdure.core.context.trims import shortened
from perdure.core.context.view import View, view_of
from perdure.core.gate import Gate
from perdure.core.policy import Policy
from perdure.core.state import records as r
from perdure.core.state.context import MAX_SWITCHES, Trial, context_of, sifted
from perdure.core.state.turn import Turn
from perdure.core.text import loads
from perdure.core.turn.meter import Meter
from perdure.core.writer import Writer

MAX_SQUEEZES = 12
MAX_SUMMARY_REQUESTS = 24
"""For one step, also those that a crash cut."""
SUMMARY_TRIES = 3
SUMMARY_BACKOFF = 1.0
PAYLOAD_TOO_LARGE = 413


class _Summarising(Struct, frozen=True):
    id: str
    request: int
    task: squeeze.SummaryTask
    had_gaps: bool


class Fitting:
    def __init__(self, writer: Writer, gate: Gate, clock: Clock, policy: Policy, meter: Meter) -> None:
        self._writer = writer
        self._state = writer.state
        self._gate = gate
        self._clock = clock
        self._policy = policy
        self._meter = meter
        self._summarising: _Summarising | None = None
        self._rests_until = 0.0
        self._asked = ""
        """The model that the step's last request went to, as `Context.model` names it."""

    @property
    def model(self) -> str:
        """The name of the model that requests are fitted to."""
        return self._state.context.model or self._policy.model

    @property
    def summarising(self) -> bool:
        return self._summarising is not None

    def prepare(self, turn: Turn) -> bool:
        """Returns whether the turn's next request can be made."""
        if self._summarising:
            return False
        windows = [window for window in (self._policy.context_window, self._learned_window()) if window]
        if turn.trial.target is None and windows:
            self._squeeze_ahead_of_time(turn, min(windows))
        while turn.trial.target is not None:
            view = self._view(turn)
            relief = squeeze.relief(view, turn.trial.target, may_summarise=self._may_summarise(turn))
            match relief:
                case None:
                    break
                case r.Trim():
                    self._writer.write(r.Trimmed([relief]))
                case r.Summary():
                    self._writer.write(r.Summarised(self._borrowed(view, relief) or relief))
                case squeeze.SummaryTask():
                    self._ask_for_summary(turn, view, relief)
                    return False
        return True

    def suits(self, turn: Turn, model: str) -> bool:
        """The step's request is about to go to `model`. Returns False if it must be made again for that model."""
        context = self._state.context
        self._asked = "" if model == self._policy.model else model
        # A step switches again only after a refusal, or two models that are asked in turn would never get a request.
        if self._asked == context.model or turn.trial.switches:
            return True
        is_fitted = turn.trial != Trial() or _alters_requests(context)
        needs_fitting = _alters_requests(context_of(context, self._asked))
        self._writer.write(r.Switched(self._asked))
        return not (is_fitted or needs_fitting)

    def refused(self, turn: Turn, failed: e.Failed) -> str | None:
        """Choose a leaner request. If there is none, returns the error that ends the turn."""
        if self._asked != self._state.context.model and turn.trial.switches < MAX_SWITCHES:
            self._writer.write(r.Switched(self._asked))
            return None
        if failed.kind == "too-long" and self._squeeze_after_refusal(turn, failed):
            return None
        put_back = sifted(self._state.context, turn.trial).put_back
        if put_back:
            self._writer.write(r.Trimmed([put_back], again=True))
            return None
        view = self._view(turn, leaner=False)
        rung = next_rung(view, self._state.context.accepted, turn.trial.rung)
        if rung is None:
            return _why_it_fails(view, failed)
        self._writer.write(r.Trimmed(rung.trims, rung.number))
        return None

    def cancel(self) -> bool:
        """Give up the summary under way. Returns whether its request was never sent."""
        summarising = self._summarising
        self._summarising = None
        never_sent = bool(summarising and self._gate.revoke(c.Summarise))
        if summarising and not never_sent:
            self._gate.emit(c.CancelAttempt(summarising.id))
        return never_sent

    def _view(self, turn: Turn, *, leaner: bool = True) -> View:
        return view_of(self._state, turn, turn.reply.draft().message(turn.id), leaner=leaner)

    # Targets

    def _learned_window(self) -> int | None:
        return self._state.context.windows.get(self.model)

    def _squeeze_ahead_of_time(self, turn: Turn, window: int) -> None:
        view = self._view(turn)
        is_full = squeeze.tokens_of(view.size, self._state.context) > squeeze.FULL * window
        target = self._target(turn, view, window) if is_full else None
        if target:
            self._writer.write(r.Squeezed(target, is_crowded=squeeze.is_crowded(view, target)))

    def _squeeze_after_refusal(self, turn: Turn, failed: e.Failed) -> bool:
        """Returns whether the next request will be smaller."""
        view = self._view(turn)
        # Files are few tokens and many bytes. They are to blame if bytes are the limit, or less text was no help.
        blames_files = turn.trial.squeezes > 0 or (failed.detail and failed.detail.status == PAYLOAD_TOO_LARGE)
        if blames_files and view.older:
            no_files = r.Trim("no-files", 0, view.older[-1].place.number)
            if view.under([no_files]).history() != view.history():
                self._writer.write(r.Trimmed([no_files]))
                return True
        target = self._target(turn, view, failed.window or self._policy.context_window)
        if target:
            # A request that only just fits leaves no room for the answer, so from now on squeeze ahead of time.
            windows = {self.model: failed.window} if failed.window and self.model else {}
            self._writer.write(r.Squeezed(target, windows, squeeze.is_crowded(view, target)))
        return target is not None

    def _target(self, turn: Turn, view: View, window: int | None, at_most: int | None = None) -> int | None:
        """The step's next target. None if no target would make its request smaller."""
        trial = turn.trial
        target = squeeze.target_for(view, self._state.context, window, trial.squeezes)
        if target is None or trial.squeezes >= MAX_SQUEEZES:
            return None
        target = min(target, trial.target or target, at_most or target)
        return target if squeeze.relief(view, target, may_summarise=False) else None

    # Summaries

    def _may_summarise(self, turn: Turn) -> bool:
        trial = turn.trial
        has_tries = trial.summary_failures < SUMMARY_TRIES and trial.summary_requests < MAX_SUMMARY_REQUESTS
        return self._policy.summarises and has_tries

    def _borrowed(self, view: View, stopgap: r.Summary) -> r.Summary | None:
        """Another model's summary of the turns that the stopgap would leave out."""
        if view.summary and view.summary.through == stopgap.through:
            return None
        ends = {message.place.number for message in view.older if message.place.number >= stopgap.through}
        others = [summary for other in self._state.context.others for summary in other.summaries]
        covering = [summary for summary in others if summary.text and summary.through in ends]
        return min(covering, key=lambda summary: summary.through, default=None)

    def _ask_for_summary(self, turn: Turn, view: View, task: squeeze.SummaryTask) -> None:
        if self._clock.now < self._rests_until:
            self._clock.wake(self._rests_until)
            return
        request = self._meter.begin(turn, "summary", self._policy.summary_model, len(task.prompt), turn.reply.offset)
        id = f"{turn.id}-summary-{request}"
        self._summarising = _Summarising(id, request, task, had_gaps=view.summary is not None and view.summary.has_gaps)
        self._gate.emit(c.Summarise(id, turn.submitted, task))

    def report(self, event: e.Prepared | e.Summarised | e.Failed) -> None:
        """Take in an event of a `Summarise`, unless that has been given up."""
        summarising = self._summarising
        turn = self._state.active
        if summarising is None or turn is None or summarising.id != event.attempt:
            return
        if isinstance(event, e.Prepared):
            self._summarising = replace(summarising, request=self._meter.send(turn, summarising.request, event.model))
            return
        self._summarising = None
        task = summarising.task
        if isinstance(event, e.Failed):
            self._summary_failed(turn, task, event)
            return
        self._meter.finish(turn, summarising.request, event.finish, len(event.text))
        summary = task.without_text
        was_declined = event.finish.reason == "content-filter"
        if event.text.strip() and not was_declined:
            text = shortened(event.text.strip(), task.max_chars)
            is_stopgap = turn.trial.summary is not None and turn.trial.summary.is_stopgap
            summary = replace(summary, text=text, has_gaps=summarising.had_gaps, is_stopgap=is_stopgap)
        self._writer.write(r.Summarised(summary))

    def _summary_failed(self, turn: Turn, task: squeeze.SummaryTask, failed: e.Failed) -> None:
        if failed.kind == "too-long":
            self._meter.cut(turn, "refused")
            smaller = max(squeeze.LEAST_TARGET, len(task.prompt) // 2)
            target = self._target(turn, self._view(turn), failed.window, at_most=smaller)
            if target:
                self._writer.write(r.Squeezed(target, is_crowded=turn.trial.is_crowded))
                return
        else:
            self._meter.cut(turn, "failed")
        if failed.kind == "transient":
            self._rests_until = self._clock.now + SUMMARY_BACKOFF * turn.trial.summary_failures
        else:
            self._writer.write(r.Summarised(task.without_text))


def _alters_requests(context: r.Context) -> bool:
    return bool(context.summaries or context.trims or context.suspects or context.windows)


def _why_it_fails(view: View, failed: e.Failed) -> str:
    """Nothing but the current message was left, and it is never sent in part."""
    if failed.kind == "too-long":
        return f"{failed.reason} The message does not fit even without the history before it."
    parts = [part for message in view.current for part in loads(message.body)["parts"]]
    types = sorted({str(part["mediaType"])[:100] for part in parts if part["type"] == "file"})
    if types:
        return f"{failed.reason} The cause may be the message's attachment, of type {', '.join(types)}."
    return failed.reason
