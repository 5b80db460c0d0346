// How a message looks. Text only ever goes in as text.

import { chunks } from "./api.js";

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const textOf = (message) => message.parts.map((part) => (part.type === "text" ? part.text : "")).join("");
export const note = (text) => element("p", { className: "note" }, text);
const toolNote = (name) => note(`⚙ ${name.replaceAll("_", " ")}`);

export function bubble(message, ...more) {
  const parts = message.parts.flatMap((part) => {
    if (part.type === "text") return element("p", {}, part.text);
    return part.type.startsWith("tool-") ? toolNote(part.type.slice("tool-".length)) : [];
  });
  if (message.metadata?.outcome) parts.push(note(`This reply ${message.metadata.outcome === "stopped" ? "was stopped" : "failed"}.`));
  return element("article", { className: message.role }, ...parts, ...more);
}

/** A message's time, its versions, and a button for each of `commands`. */
export function actions({ createdAt, version, versions }, choose, commands) {
  const button = (label, onclick, more) => element("button", { className: "quiet", onclick, ...more }, label);
  const time = new Date(createdAt * 1000).toLocaleString([], { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
  const row = element("div", { className: "actions" }, element("time", {}, time));
  if (versions > 1) {
    row.append(
      button("‹", () => choose(version - 1), { ariaLabel: "Previous version", disabled: version === 1 }),
      `${version} / ${versions}`,
      button("›", () => choose(version + 1), { ariaLabel: "Next version", disabled: version === versions }),
    );
  }
  row.append(...Object.entries(commands).map(([label, command]) => button(label, command)));
  return row;
}

/** Show a reply in `article` as it streams. Returns why it failed, if it did. */
export async function stream(response, article, changed) {
  const texts = new Map();
  const calls = new Set();
  let stepStart = 0;
  let failure;
  for await (const chunk of chunks(response)) {
    if (chunk.type === "start-step") {
      stepStart = article.children.length;
    } else if (chunk.type === "reset-step") {
      [...article.children].slice(stepStart).forEach((child) => child.remove());
    } else if (chunk.type === "text-start") {
      texts.set(chunk.id, article.appendChild(element("p")));
    } else if (chunk.type === "text-delta") {
      texts.get(chunk.id).append(chunk.delta);
    } else if (chunk.type === "tool-input-available" && !calls.has(chunk.toolCallId)) {
      calls.add(chunk.toolCallId);
      article.append(toolNote(chunk.toolName));
    } else if (chunk.type === "error") {
      failure = chunk.errorText;
    }
    changed();
  }
  return failure;
}
