// The card of a tool call or a sub-agent. A call's `errorText` is written for the model, so it is never shown.

import { button, element } from "./dom.js";

const SUB_AGENTS = ["researcher"];
const STATES = {
  "input-streaming": ["busy", "preparing"],
  "input-available": ["busy", "running"],
  "approval-requested": ["warning", "needs approval"],
  "approval-responded": ["busy", "running"],
  "output-available": ["good", "done"],
  "output-error": ["error", "no result"],
  "output-denied": ["error", "denied"],
};
const RESULTS = {
  unknown: ["warning", "outcome unknown", "It was cut off, and may have taken effect. It was not run again."],
  "not-run": ["note", "not run"],
  error: ["error", "failed"],
};

/** `scar` is what the timeline knows of the call. */
export function drawCall(part, scar = {}, isDeciding = false) {
  const name = part.type.replace("tool-", "");
  const isAgent = SUB_AGENTS.includes(name);
  const [tone, label, explanation] = stateOf(part, scar, isDeciding);
  const title = [element("code", {}, name), isAgent && element("small", {}, "sub-agent")];
  return element(
    "div.tool",
    {},
    element("div.head", {}, title, scar.killed && element("span.seam", {}), element(`b.${tone}`, {}, label)),
    isAgent ? drawAgent(part) : [drawValue(part.input, "input"), drawValue(part.output, "output")],
    explanation && element("p", {}, explanation),
    part.state === "approval-requested" && !isDeciding && drawChoice(part.toolCallId),
  );
}

function stateOf(part, scar, isDeciding) {
  if (isDeciding) return ["busy", "sending your answer"];
  if (part.preliminary) return ["busy", "working"];
  return (part.state === "output-error" && RESULTS[scar.result]) || STATES[part.state];
}

function drawValue(value, kind) {
  if (value === undefined || value === null) return undefined;
  const asText = (one) => (typeof one === "string" ? one : JSON.stringify(one));
  const field = ([key, one]) => element("span", {}, element("i", {}, key), " ", asText(one));
  return element(`p.fields.${kind}`, {}, typeof value === "object" ? Object.entries(value).map(field) : asText(value));
}

function drawAgent({ input, output, preliminary }) {
  const step = (call) => element("p", {}, element("code", {}, call.name), " ", STATES[call.state]?.[1]);
  const text = preliminary ? output.text : output;
  const work = [preliminary && output.calls.map(step), text && element("p", {}, text)];
  return [element("p", {}, input?.task), output && element("div.output", {}, work)];
}

function drawChoice(id) {
  const approve = button("Approve", "decide", { id, approved: true }, { class: "primary" });
  return element("div.choice", {}, approve, button("Deny", "decide", { id, approved: false }));
}
