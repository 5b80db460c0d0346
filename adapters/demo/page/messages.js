// The list of messages, and the line under it that says what the turn is waiting for.

import { drawCall } from "./calls.js";
import { $, button, element, patch, patchChild, trim } from "./dom.js";
import { SEAM, markdown } from "./markdown.js";
import { isRunning, textOf } from "./reply.js";
import { endOf, markOf, scarsOf, sentence, whyInterrupted } from "./turn.js";

const QUIET_MS = 2000;
const NEAR_THE_END_PX = 80;

/** What each row was last drawn from. A row is left alone until that changes. */
const drawn = [];

export function drawMessages(chat) {
  const view = $("messages").parentElement;
  const follows = view.scrollHeight - view.scrollTop - view.clientHeight < NEAR_THE_END_PX;
  const rows = rowsOf(chat);
  rows.forEach((row, index) => {
    const source = JSON.stringify(row);
    const drawRow = row.message.role === "user" ? drawQuestion : drawReply;
    if (drawn[index] !== source) patchChild($("messages"), index, drawRow(row));
    drawn[index] = source;
  });
  drawn.length = rows.length;
  trim($("messages"), rows.length);
  patch($("progress"), [progressOf(chat)]);
  if (follows && getSelection().isCollapsed) scrollToEnd();
}

export function scrollToEnd() {
  const view = $("messages").parentElement;
  view.scrollTop = view.scrollHeight;
}

/** A row for each message, and one in the place of each reply that never came. */
function rowsOf(chat) {
  const { messages, turns, deciding } = chat;
  const isBusy = chat.unfinished.length > 0;
  return messages.flatMap((message, index) => {
    const about = chat.about[message.id];
    if (message.role !== "user") {
      const turn = turns.find(({ id }) => id === message.id);
      const isOpen = turn ? !endOf(turn) : !about;
      const mark = turn ? markOf(turn) : markInMetadata(message);
      const question = messages[index - 1]?.id;
      return { message, about, isBusy, isOpen, mark, question, turn: turn?.id, scars: scarsOf(turn), deciding };
    }
    const row = { message, about, isBusy, isQueued: index > 0 && chat.queued.includes(message.id) };
    const tries = turns.filter(({ question }) => question?.id === message.id && question.text === textOf(message));
    const last = tries.at(-1);
    const isAnswered = messages[index + 1]?.role === "assistant";
    if (isAnswered || !last || last.replied || !endOf(last)) return row;
    const earlier = tries.findLast((turn) => turn.replied)?.id;
    return [row, { message: { parts: [] }, isBusy, mark: markOf(last), question: message.id, turn: last.id, earlier }];
  });
}

/** A fork has its messages, and not their turns. */
function markInMetadata({ metadata }) {
  return metadata?.outcome && { kind: "note", text: sentence(metadata.outcome) };
}

function drawQuestion({ message, about, isBusy, isQueued }) {
  const edit = button("Edit", "edit", { id: message.id }, { disabled: isBusy });
  const actions = isQueued ? "Queued" : [drawVersions(message.id, about, isBusy), edit];
  return element("article.user", {}, element("div.body", {}, textOf(message)), element("div.actions", {}, actions));
}

function drawReply(row) {
  const { message, about, isBusy, mark, turn } = row;
  const { id } = message;
  const whenIdle = { disabled: isBusy };
  const actions = [
    drawVersions(id, about, isBusy),
    id && button("Copy", "copyReply", { id }),
    row.question && button(id ? "Regenerate" : "Try again", "regenerate", { id: row.question }, whenIdle),
    row.earlier && button("Show the earlier reply", "switchTo", { id: row.earlier }, whenIdle),
    id && button("Fork", "fork", { id }, { title: "Go on from here in a new chat" }),
    turn && button("What happened", "showTurn", { id: turn }),
  ];
  return element(
    "article.assistant",
    {},
    element("div.body", {}, drawParts(row)),
    mark && element(`p.mark.${mark.kind}`, {}, mark.text),
    !row.isOpen && element("div.actions", {}, actions),
  );
}

function drawParts({ message, scars, deciding }) {
  let offset = 0;
  return message.parts.map((part) => {
    if (part.toolCallId) return drawCall(part, scars.calls[part.toolCallId], deciding.includes(part.toolCallId));
    if (part.type === "reasoning") return drawReasoning(part);
    if (part.type !== "text") return undefined;
    const characters = [...part.text.replaceAll(SEAM, "\ufffd")]; // the server counts code points
    const cuts = scars.seams.map((seam) => seam - offset).filter((cut) => cut > 0 && cut <= characters.length);
    offset += characters.length;
    for (const cut of cuts.toReversed()) characters.splice(outsideMarkup(characters, cut), 0, SEAM);
    return markdown(characters.join(""));
  });
}

const drawReasoning = ({ text }) => element("details", {}, element("summary", {}, "Reasoning"), markdown(text));

/** The last place up to `cut` that is in prose, where a seam cannot break a fence or a list's marker. */
function outsideMarkup(characters, cut) {
  let place = characters.slice(0, cut).findLastIndex((character) => /\p{L}/u.test(character)) + 1;
  while (place < cut && /[\p{N}\p{M} .,;:!?$]/u.test(characters[place])) place++;
  return place;
}

function drawVersions(id, about, isBusy) {
  if (!(about?.versions > 1)) return undefined;
  const step = (sign, label, version) => {
    const disabled = isBusy || version < 1 || version > about.versions;
    return button(sign, "switchTo", { id, version }, { "aria-label": label, disabled });
  };
  const previous = step("‹", "Previous version", about.version - 1);
  const next = step("›", "Next version", about.version + 1);
  return element("span.versions", {}, previous, `${about.version} / ${about.versions}`, next);
}

function progressOf(chat) {
  const [request] = chat.unfinished;
  if (!request) return undefined;
  if (chat.isStopping) return chat.isUp ? "Stopping…" : "Stopping as soon as the server is back…";
  if (!chat.isUp) return "Waiting for the server to come back…";
  const turn = chat.turns.find((turn) => turn.request === request);
  const parts = chat.messages.find(({ id }) => id === turn?.id)?.parts ?? [];
  if (parts.some((part) => isRunning(part) || part.state === "approval-requested")) return undefined;
  const quietMs = Date.now() - chat.heardAt;
  const clock = quietMs > QUIET_MS ? ` ${Math.floor(quietMs / 1000)} s` : "";
  const interruptions = turn?.events.filter(({ event }) => event === "interrupted") ?? [];
  if (chat.recovering && interruptions.length) {
    return `${sentence(whyInterrupted(interruptions.at(-1)))} Retrying (try ${interruptions.length + 1})…${clock}`;
  }
  const isWriting = quietMs <= QUIET_MS && parts.at(-1)?.text;
  return isWriting ? undefined : `Waiting for the model…${clock}`;
}
