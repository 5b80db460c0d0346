"""What has been learned about which of the history a provider takes.

The conversation has a `Context`, which every request is built with. A step that must send less makes a `Trial` on top
of it. The trial becomes part of the context only once the provider has taken the request, so a refusal that no leaner
request mends, such as that of a wrong parameter, costs the conversation nothing.

A trial is *crowded* if the current message leaves little room for the rest. What it takes away then lasts only for
that turn, since the next one can shorten that message instead.
"""

from attrs import Factory, define
from msgspec.structs import replace

from perdure.core.state import records as r

SUMMARIES_KEPT = 4
"""The latest few, for a regenerate or an edit to fall back on. A branch from further back is summarised afresh."""


@define
class Trial:
    target: int | None = None
    """The size that all but the current message must come down to, in characters."""
    is_crowded: bool = False
    squeezes: int = 0
    windows: dict[str, int] = Factory(dict)
    summary: r.Summary | None = None
    summary_requests: int = 0
    summary_failures: int = 0
    shortened: list[r.Trim] = Factory(list)
    rung: int = 0
    """How many rungs of the ladder of leaner requests have been tried."""
    leaner: list[r.Trim] = Factory(list)
    switches: int = 0
    """How often the step has gone to another model, and so begun its trial again."""

    def apply(self, record: r.Squeezed | r.Trimmed | r.Summarised | r.Requesting | r.Metered) -> None:
        match record:
            case r.Squeezed():
                self.target = record.target
                self.is_crowded = record.is_crowded
                self.squeezes += 1
                self.windows |= record.windows
            case r.Trimmed(rung=0):
                self.shortened += record.trims
            case r.Trimmed():
                self.rung = record.rung
                self.leaner = record.trims
            case r.Summarised():
                self.summary = record.summary
            case r.Requesting(purpose="summary"):
                self.summary_requests += 1
            case r.Metered(purpose="summary", outcome="failed"):
                self.summary_failures += 1

    def renew(self) -> None:
        """The turn has made progress, as a producer does within one trial, so it may be squeezed as often again."""
        self.squeezes = 0
        self.summary_requests = 0

    def for_next_step(self) -> "Trial":
        if not self.is_crowded:
            return Trial()
        return Trial(target=self.target, is_crowded=True, summary=self.summary, shortened=self.shortened.copy())


def after_success(context: r.Context, trial: Trial, last_message: int) -> r.Context:
    """The provider took a request that went up to the message with this number."""
    if trial.is_crowded:
        trial = Trial(windows=trial.windows, leaner=trial.leaner)
    summaries = [*context.summaries, trial.summary] if trial.summary else context.summaries
    summaries = summaries[-SUMMARIES_KEPT:]
    trims = [*context.trims, *trial.shortened, *trial.leaner]
    if len(summaries) == SUMMARIES_KEPT:
        oldest = min(summary.through for summary in summaries)
        trims = [trim for trim in trims if trim.last >= oldest]
    windows = context.windows | trial.windows
    return replace(context, summaries=summaries, trims=trims, accepted=last_message, windows=windows)


def after_no_verdict(context: r.Context, trial: Trial) -> r.Context:
    """The turn ended before the provider had judged the trial. A summary that loses nothing need not be made again."""
    if trial.summary is None or trial.summary.is_stopgap or trial.leaner or trial.is_crowded:
        return context
    return replace(context, summaries=[*context.summaries, trial.summary][-SUMMARIES_KEPT:])
