// The page: which chat is open, what each button does, and when things are drawn.

import * as api from "./api.js";
import { Chat } from "./chat.js";
import { $, patch } from "./dom.js";
import { drawMessages, scrollToEnd } from "./messages.js";
import { textOf } from "./reply.js";
import { Sidebar } from "./sidebar.js";
import { drawTimeline } from "./timeline.js";

const POLL_MS = 1000;
const TITLE_LENGTH = 60;
const hasRoomForTimeline = matchMedia("(min-width: 1180px)");

const sidebar = new Sidebar();
let chat;
let pid;
let killed = false;
/** The id of the message that the composer is editing. */
let editing;
/** The turn whose timeline was asked for. Otherwise the panel follows the latest. */
let chosenTurn;
let frame;
let isPolling = false;

function open(name) {
  chat?.leave();
  chat = new Chat(name, { opened, changed, failed });
  chosenTurn = undefined;
  actions.cancelEdit();
  actions.closePanels();
  changed();
}

function go(name) {
  history.pushState(null, "", `?chat=${encodeURIComponent(name)}`);
  open(name);
}

function openFromAddress() {
  const name = new URLSearchParams(location.search).get("chat") || crypto.randomUUID();
  history.replaceState(null, "", `?chat=${encodeURIComponent(name)}`);
  open(name);
}

async function opened() {
  pid = await api.pid().catch(() => undefined);
  killed = false;
  changed();
  poll();
}

function changed() {
  frame ??= requestAnimationFrame(draw);
}

function failed(reason, unsent) {
  $("notice").textContent = reason;
  if (unsent) $("text").value ||= textOf(unsent);
}

/** No frame tells of other chats, of a second retry or of a sub-agent's steps. */
async function poll() {
  if (isPolling || document.hidden || !chat.isUp) return;
  isPolling = true;
  await Promise.allSettled([sidebar.refresh(), chat.unfinished.length && chat.refresh()]);
  isPolling = false;
  changed();
}

function draw() {
  frame = undefined;
  const isUp = chat.isUp && !killed && pid !== undefined;
  const away = killed ? `Killed ${pid}. Restarting…` : "Connecting…";
  $("status").className = isUp ? "up" : "";
  patch($("status"), [isUp ? `Process ${pid}` : away]);
  $("kill").disabled = !isUp;
  $("stop").hidden = !chat.unfinished.length;
  $("stop").disabled = chat.isStopping;
  $("editing").hidden = !editing;
  $("show-timeline").ariaExpanded = !$("timeline").hidden;
  drawMessages(chat);
  drawTimeline(chat.turns.find(({ id }) => id === chosenTurn) ?? currentTurn());
  sidebar.draw(chat.name);
}

function currentTurn() {
  const running = chat.turns.find(({ request }) => request === chat.unfinished[0]);
  const last = chat.messages.at(-1);
  return running ?? chat.turns.find(({ id }) => id === last?.id) ?? chat.turns.at(-1);
}

function ask(text, id = crypto.randomUUID()) {
  const isFirst = !chat.messages.length;
  chat.ask({ id, role: "user", parts: [{ type: "text", text }] });
  chosenTurn = undefined;
  requestAnimationFrame(scrollToEnd);
  return isFirst && giveTitle(chat.name, text);
}

/** A chat also looks new while its history is on the way, so the server is asked. */
async function giveTitle(name, text) {
  const { title } = await api.history(name);
  if (!title) await api.rename(name, asTitle(text));
}

const asTitle = (text) => [...text.replace(/[\s\p{Cc}]+/gu, " ").trim()].slice(0, TITLE_LENGTH).join("");
const messageWith = (id) => chat.messages.find((message) => message.id === id);

/** Resolves to whether the user agreed. With `answer`, the dialog also has a field that starts out with it. */
function agrees(question, verb, answer) {
  $("question").textContent = question;
  $("agree").textContent = verb;
  $("answer").hidden = answer === undefined;
  $("answer").value = answer ?? "";
  $("dialog").returnValue = "";
  $("dialog").showModal();
  return new Promise((resolve) => ($("dialog").onclose = () => resolve($("dialog").returnValue === "yes")));
}

async function copy(text, source) {
  await navigator.clipboard.writeText(text);
  source.classList.add("copied");
  setTimeout(() => source.classList.remove("copied"), 1500);
}

/** A button names one of these in `data-do`. It is called with the button's `data-with`, and the button. */
const actions = {
  idea: (_, source) => ask(source.textContent),
  stop: () => chat.stop(),
  decide: ({ id, approved }) => chat.decide(id, approved),
  regenerate: ({ id }) => chat.ask(messageWith(id), "regenerate-message"),
  switchTo: ({ id, version }) => api.switchTo(chat.name, id, version),
  copyReply: ({ id }, source) => copy(textOf(messageWith(id)), source),
  copyCode: (_, source) => copy(source.closest("figure").querySelector("pre").textContent, source),
  open: ({ name }) => go(name),
  moreChats: () => sidebar.showMore(),
  showChats: () => document.body.classList.add("shows-chats"),
  toggleTimeline: () => ($("timeline").hidden = !$("timeline").hidden),

  send() {
    const text = $("text").value.trim();
    const id = editing;
    if (!text) return undefined;
    $("text").value = "";
    editing = undefined;
    return ask(text, id);
  },
  edit({ id }) {
    editing = id;
    $("text").value = textOf(messageWith(id));
    $("text").focus();
  },
  cancelEdit() {
    if (editing) $("text").value = "";
    editing = undefined;
  },
  newChat() {
    go(crypto.randomUUID());
    $("text").focus();
  },
  async fork({ id }) {
    const name = crypto.randomUUID();
    const title = asTitle(`Fork of ${sidebar.titleOf(chat.name)}`);
    await api.fork(chat.name, name, id);
    await api.rename(name, title);
    go(name);
  },
  async rename() {
    const { name } = chat;
    if (!(await agrees("Rename this chat", "Save", sidebar.titleOf(name)))) return;
    await api.rename(name, asTitle($("answer").value) || null);
  },
  async remove() {
    const { name } = chat;
    if (!(await agrees(`Delete “${sidebar.titleOf(name)}” and all its versions?`, "Delete for good"))) return;
    actions.newChat();
    await api.remove(name);
  },
  showTurn({ id }) {
    chosenTurn = id;
    $("timeline").hidden = false;
  },
  closePanels() {
    document.body.classList.remove("shows-chats");
    if (!hasRoomForTimeline.matches) $("timeline").hidden = true;
  },
  kill() {
    killed = true;
    return api.kill().catch(() => (killed = false));
  },
};

async function act(name, data, source) {
  $("notice").textContent = "";
  changed();
  try {
    await actions[name](data, source);
  } catch (error) {
    failed(error.message);
  }
  changed();
  poll();
}

document.addEventListener("click", ({ target }) => {
  const source = target.closest("[data-do]");
  if (source) act(source.dataset.do, JSON.parse(source.dataset.with ?? "{}"), source);
});
document.addEventListener("keydown", ({ key }) => key === "Escape" && act("closePanels"));
$("composer").onsubmit = (event) => {
  event.preventDefault();
  act("send");
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  act("send");
};
hasRoomForTimeline.onchange = () => act("closePanels");
addEventListener("popstate", openFromAddress);
setInterval(poll, POLL_MS);

$("timeline").hidden = !hasRoomForTimeline.matches;
openFromAddress();
