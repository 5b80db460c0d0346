"""What has been learned about which of the history a provider takes.

The conversation has a `Context`, which every request is built with. A step that must send less makes a `Trial` on top
of it. The trial becomes part of the context only once the provider has taken the request, so a refusal that no leaner
request mends, such as that of a wrong parameter, costs the conversation nothing.

A trial is *crowded* if the current message leaves little room for the rest. What it takes away then lasts only for
that turn, since the next one can shorten that message instead.

A leaner request that works has often left out many messages for the fault of one. Those trims are *suspects*. Each
later step puts the largest back. If the provider takes that, it is cleared. If not, its halves are suspects, until
only single messages are left out. A refusal is not billed, so the search costs no tokens.

Each model has a context of its own, so what a small or strict one cannot take is not kept from the others.
"""

from itertools import filterfalse
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from perdure.core.state import records as r

SUMMARIES_KEPT = 4
"""The latest few, for a regenerate or an edit to fall back on. A branch from further back is summarised afresh."""
MODELS_KEPT = 4
"""How many other models' contexts a conversation keeps."""
MAX_SWITCHES = 4
"""A step that changes its model this often stays with the context that it has, and teaches that nothing."""
MAX_RETRIALS = 6
"""After so many refusals, a step puts no more suspects back."""


class Trial(Struct):
    target: int | None = None
    """The size that all but the current message must come down to, in characters."""
    is_crowded: bool = False
    squeezes: int = 0
    windows: dict[str, int] = {}
    summary: r.Summary | None = None
    summary_requests: int = 0
    summary_failures: int = 0
    shortened: list[r.Trim] = []
    rung: int = 0
    """How many rungs of the ladder of leaner requests have been tried."""
    leaner: list[r.Trim] = []
    still_refused: list[r.Trim] = []
    """The suspects that were put back in vain."""
    switches: int = 0
    """How often the step has gone to another model, and so begun its trial again."""

    def apply(self, record: r.Squeezed | r.Trimmed | r.Summarised | r.Requesting | r.Metered) -> None:
        match record:
            case r.Squeezed():
                self.target = record.target
                self.is_crowded = record.is_crowded
                self.squeezes += 1
                self.windows |= record.windows
            case r.Trimmed(again=True):
                self.still_refused += record.trims
            case r.Trimmed(rung=0):
                self.shortened += record.trims
            case r.Trimmed():
                self.rung = record.rung
                self.leaner = record.trims
            case r.Summarised():
                self.summary = record.summary
            case r.Metered(purpose="summary"):
                self._count_summary(record.outcome)

    def _count_summary(self, outcome: r.RequestOutcome) -> None:
        self.summary_requests += 1
        if outcome == "failed":
            self.summary_failures += 1
        elif outcome == "completed":
            self.summary_failures = 0

    def renew(self) -> None:
        """The turn has made progress, as a producer does within one trial, so it may be squeezed as often again."""
        self.squeezes = 0
        self.summary_requests = 0

    def for_next_step(self) -> "Trial":
        if not self.is_crowded:
            return Trial()
        return Trial(target=self.target, is_crowded=True, summary=self.summary, shortened=self.shortened.copy())


class Sifted(NamedTuple):
    """A context's suspects, as a step's request treats them."""

    guilty: list[r.Trim]
    suspects: list[r.Trim]
    put_back: r.Trim | None


def sifted(context: r.Context, trial: Trial) -> Sifted:
    if trial.rung or not context.suspects:  # with a rung, something else was refused, so the retrials prove nothing
        return Sifted([], context.suspects, None)
    guilty = []
    suspects = context.suspects.copy()
    for trim in trial.still_refused:
        suspects = [suspect for suspect in suspects if suspect != trim]
        if trim.first == trim.last:
            guilty.append(trim)
        else:
            middle = (trim.first + trim.last) // 2
            suspects += [replace(trim, last=middle), replace(trim, first=middle + 1)]
    may_put_back = trial.target is None and len(trial.still_refused) < MAX_RETRIALS
    put_back = max(suspects, key=_loss, default=None) if may_put_back else None
    return Sifted(guilty, [suspect for suspect in suspects if suspect != put_back], put_back)


def _loss(trim: r.Trim) -> tuple[bool, int, int]:
    """Whole messages matter more than their files, many more than few, and late ones more than early ones."""
    return trim.kind == "omit", trim.last - trim.first, trim.last


def _is_suspect(trim: r.Trim) -> bool:
    return trim.kind in ("omit", "no-files") and trim.first < trim.last


def after_success(context: r.Context, trial: Trial, last_message: int) -> r.Context:
    """The provider took a request that went up to the message with this number."""
    if trial.switches >= MAX_SWITCHES:
        return context
    guilty, suspects, _ = sifted(context, trial)
    if trial.is_crowded:
        trial = Trial(windows=trial.windows, leaner=trial.leaner)
    summaries = [*context.summaries, trial.summary] if trial.summary else context.summaries
    summaries = summaries[-SUMMARIES_KEPT:]
    trims = [*context.trims, *guilty, *trial.shortened, *filterfalse(_is_suspect, trial.leaner)]
    suspects = [*suspects, *filter(_is_suspect, trial.leaner)]
    if len(summaries) == SUMMARIES_KEPT:
        oldest = min(summary.through for summary in summaries)
        trims = [trim for trim in trims if trim.last >= oldest]
    windows = context.windows | trial.windows
    return replace(context, summaries=summaries, trims=trims, suspects=suspects, accepted=last_message, windows=windows)


def after_no_verdict(context: r.Context, trial: Trial) -> r.Context:
    """The turn ended before the provider had judged the trial. A summary that loses nothing need not be made again."""
    is_only_for_this_step = trial.leaner or trial.is_crowded or trial.switches >= MAX_SWITCHES
    if trial.summary is None or trial.summary.is_stopgap or is_only_for_this_step:
        return context
    return replace(context, summaries=[*context.summaries, trial.summary][-SUMMARIES_KEPT:])


def after_switch(context: r.Context, trial: Trial, model: str) -> r.Context:
    """The context of another model. One that is new to the conversation starts from the whole history."""
    left = replace(after_no_verdict(context, trial), others=[])
    others = [other for other in context.others if other.model != model]
    return replace(context_of(context, model), others=[*others, left][-MODELS_KEPT:])


def context_of(context: r.Context, model: str) -> r.Context:
    return next((other for other in context.others if other.model == model), r.Context(model=model))
