// The panel that tells what the log has of one turn, with its sub-agents' events among its own.

import { $, element, patch } from "./dom.js";
import { sentence, whyInterrupted } from "./turn.js";

const RESULTS = {
  ok: "returned",
  error: "failed",
  unknown: "has an unknown outcome",
  denied: "was denied",
  "not-run": "was not run",
};
const ENDS = { completed: "good", failed: "error" };

/** For each event worth a line: its words, and its tone if it has one. */
const LINES = {
  submitted: () => ["Message stored"],
  attempt: ({ action, kept_chars }) => {
    if (action === "step") return ["Asked the model"];
    const goesOn = action === "continue" && kept_chars > 0;
    return [goesOn ? `Went on from character ${kept_chars}` : "Asked the model again", "good"];
  },
  interrupted: (event) => [sentence(whyInterrupted(event)).slice(0, -1), "error"],
  replaced: () => ["Replaced the unfinished step"],
  "tool started": ({ tool }) => [`Started ${tool}`],
  "tool settled": ({ tool, result }) => [`${tool} ${RESULTS[result]}`, result === "ok" ? undefined : "warning"],
  "tool approved": ({ tool }) => [`You approved ${tool}`],
  "tool denied": ({ tool }) => [`You denied ${tool}`],
  waiting: () => ["Waiting for you", "warning"],
  summarised: () => ["Summarised older turns"],
  "left out": () => ["Left out older turns"],
  trimmed: () => ["Made the request leaner"],
  ended: ({ outcome }) => [`Turn ${outcome}`, ENDS[outcome]],
};

export function drawTimeline(turn) {
  const intro = element("p.note", {}, "Each step of a turn shows here once it is in the log.");
  patch($("timeline"), [element("h2", {}, "Timeline"), ...(turn ? drawTurn(turn) : [intro])]);
}

function drawTurn(turn) {
  const events = [...turn.events, ...turn.children.flatMap(eventsOfChild)].sort((one, other) => one.at - other.at);
  const lines = events.filter(({ event }) => event in LINES).map((event) => drawLine(event, turn.events[0].at));
  const requests = events.filter(({ event }) => event === "request");
  return [
    element("p.note.question", {}, turn.question?.text),
    element("ol", {}, lines),
    requests.length > 0 && element("p.note", {}, usageOf(requests)),
  ];
}

function eventsOfChild({ name, events }, index) {
  const work = events.filter(({ event }) => event !== "submitted");
  return work.map((event) => ({ ...event, child: `${name} ${index + 1}` }));
}

function usageOf(requests) {
  const sum = (name) => requests.reduce((total, request) => total + (request[name] ?? 0), 0);
  const count = requests.length === 1 ? "1 model request" : `${requests.length} model requests`;
  const about = requests.some(({ estimated }) => estimated) ? "about " : "";
  return `${count}: ${about}${sum("input_tokens")} tokens in and ${sum("output_tokens")} out.`;
}

function drawLine(event, start) {
  const [words, tone = "plain"] = LINES[event.event](event);
  const time = element("time", {}, `${(event.at - start).toFixed(1)} s`);
  return element("li", {}, time, element(`span.${tone}`, {}, event.child && element("small", {}, event.child), words));
}
