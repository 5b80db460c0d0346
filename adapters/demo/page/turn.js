// What the events of a turn, from `/turns`, mean for its reply.

const FINISHES = {
  length: "Cut off: the reply reached the model's length limit.",
  "content-filter": "The provider's content filter ended this reply.",
};

export const endOf = (turn) => turn.events.find(({ event }) => event === "ended");

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.!?]$/.test(text) ? "" : ".");

/** What must be said under a reply, or in its place, if anything. */
export function markOf(turn) {
  const end = endOf(turn);
  if (!end) return undefined;
  if (end.outcome === "failed") return { kind: "error", text: sentence(end.reason) };
  if (end.outcome !== "completed") return { kind: "note", text: sentence(end.outcome) };
  const finish = FINISHES[end.reason?.replace("_", "-")];
  if (finish) return { kind: "warning", text: finish };
  return turn.replied ? undefined : { kind: "warning", text: "The model sent an empty reply." };
}

export function whyInterrupted({ cause, reason }) {
  const causes = {
    crash: "the server was killed",
    handover: "the server shut down",
    misfit: "the model did not go on from where it was cut",
  };
  return causes[cause] ?? reason ?? "the provider refused the request";
}

/** Where the server was killed: `seams` are lengths of the text, and `calls` has each call's `result` and `killed`. */
export function scarsOf(turn) {
  const calls = {};
  let seams = [];
  let wasKilled = false;
  for (const event of turn?.events ?? []) {
    if (event.event === "tool started") calls[event.call] ??= {};
    if (event.event === "tool settled") calls[event.call] = { ...calls[event.call], result: event.result };
    if (event.cause === "crash") {
      wasKilled = true;
      for (const call of Object.values(calls)) call.killed ||= !call.result;
    }
    if (event.event === "attempt") {
      if (event.action !== "step") {
        seams = seams.filter((seam) => seam < event.kept_chars);
        if (wasKilled) seams.push(event.kept_chars);
      }
      wasKilled = false;
    }
  }
  return { seams, calls };
}
