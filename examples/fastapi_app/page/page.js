// The page keeps no history of its own. After each change it shows what the server has stored.

import { API, Refusal, call, get, newId } from "./api.js";
import { actions, bubble, element, note, stream, textOf } from "./messages.js";

const $ = (id) => document.getElementById(id);
const RETRY_MS = 500;

let name; // of the open conversation
let title;
let leave = new AbortController(); // ends whatever works for the view that is showing
const path = () => `${API}/conversations/${encodeURIComponent(name)}`;

/** An event handler that shows why it failed. */
function handler(work) {
  return async (...args) => {
    args[0]?.preventDefault?.();
    $("notice").textContent = "";
    try {
      await work(...args);
    } catch (error) {
      if (error.status === 401) showLogin();
      else if (error.name !== "AbortError") $("notice").textContent = error instanceof Refusal ? error.message : "The server cannot be reached.";
    }
  };
}

// The sidebar

async function showChats(after) {
  const page = await get(`${API}/conversations`, after ? { after } : {});
  const links = page.conversations.map((chat) =>
    element("a", { href: `#${encodeURIComponent(chat.name)}`, ariaCurrent: chat.name === name }, chat.title ?? "Untitled"),
  );
  if (after) $("chats").append(...links);
  else $("chats").replaceChildren(...links);
  $("more").hidden = !page.next;
  $("more").onclick = handler(() => showChats(page.next));
}

async function showUsage() {
  const now = new Date();
  const usage = await get(`${API}/usage`, { since: new Date(now.getFullYear(), now.getMonth()) / 1000 });
  const about = usage.estimatedRequests ? "about " : "";
  const tokens = `${about}${usage.inputTokens.toLocaleString()} in, ${usage.outputTokens.toLocaleString()} out`;
  $("usage").textContent = `Model requests this month: ${usage.requests.toLocaleString()}\nTokens: ${tokens}`;
}

// The conversation

function scrollDown() {
  $("scroll").scrollTop = $("scroll").scrollHeight;
}

function followIfNearTheEnd() {
  const { scrollHeight, scrollTop, clientHeight } = $("scroll");
  if (scrollHeight - scrollTop - clientHeight < 120) scrollDown();
}

function setBusy(busy) {
  $("send").hidden = busy;
  $("stop").hidden = !busy;
}

function storedBubble(message, about) {
  const choose = handler(async (version) => {
    await call("POST", `${path()}/switch`, { messageId: message.id, version });
    await show();
  });
  const edit = handler(async () => {
    const text = prompt("Edit your message", textOf(message))?.trim();
    if (text) await send({ ...message, parts: [{ type: "text", text }] });
  });
  const regenerate = handler(async () => {
    const { messages } = await get(`${path()}/messages`, { before: message.id, limit: 1 });
    await send(messages[0], "regenerate-message");
  });
  const fork = handler(async () => {
    const copy = newId();
    await call("POST", `${path()}/fork`, { name: copy, at: message.id });
    location.hash = copy;
  });
  const commands = message.role === "user" ? { Edit: edit } : { Regenerate: regenerate, Fork: fork };
  return bubble(message, actions(about, choose, commands));
}

async function showMessages(signal, before) {
  const page = await get(`${path()}/messages`, before ? { before } : {}, signal);
  const bubbles = page.messages.map((message) => storedBubble(message, page.about[message.id]));
  title = page.title;
  $("title").textContent = title ?? "New chat";
  $("rename").hidden = $("delete").hidden = !title && !bubbles.length;
  $("older").hidden = !page.next;
  $("older").onclick = handler(() => showMessages(signal, page.next));
  if (before) {
    $("messages").prepend(...bubbles);
  } else {
    $("messages").replaceChildren(...bubbles);
    $("live").replaceChildren();
    scrollDown();
  }
  return page.messages;
}

/** Show the history, and then the reply that it still lacks. */
async function showOnce(signal) {
  const [messages] = await Promise.all([showMessages(signal), showChats(), showUsage()]);
  $("notice").textContent = "";
  setBusy(messages.at(-1)?.role === "user");
  if ($("stop").hidden) return;
  const reply = element("article", { className: "assistant" });
  $("live").replaceChildren(reply, note("Working…"));
  const response = await call("GET", `${API}/chat/${encodeURIComponent(name)}/stream`, undefined, signal);
  const failure = await stream(response, reply, followIfNearTheEnd);
  await Promise.all([showMessages(signal), showChats(), showUsage()]);
  if (failure) $("live").append(note(failure));
  setBusy(false);
}

/** The turn needs no client, so after a restart of the server it is enough to look again. */
async function show() {
  leave.abort();
  leave = new AbortController();
  const { signal } = leave;
  while (!signal.aborted) {
    try {
      return await showOnce(signal);
    } catch (error) {
      if (error instanceof Refusal || signal.aborted) throw error;
      $("notice").textContent = "Reconnecting…";
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

/** The answer's headers say that the message is stored. `show` follows the reply, as it does after a reload. */
async function store(message, trigger = "submit-message") {
  const response = await call("POST", `${API}/chat`, { id: name, messages: [message], trigger });
  await response.body.cancel();
}

async function send(message, trigger) {
  await store(message, trigger);
  await show();
}

async function open() {
  name = decodeURIComponent(location.hash.slice(1)) || newId();
  title = undefined;
  history.replaceState(null, "", `#${encodeURIComponent(name)}`);
  for (const id of ["title", "messages", "live"]) $(id).replaceChildren();
  $("app").classList.remove("menu-open");
  await show();
}

let draftId = newId(); // kept until the message is stored, so that sending again after an error adds it once

$("composer").onsubmit = handler(async () => {
  const text = $("text").value.trim();
  if (!text || $("send").hidden) return;
  const untitled = title ? null : path();
  await store({ id: draftId, role: "user", parts: [{ type: "text", text }] });
  draftId = newId();
  $("text").value = "";
  if (untitled) await call("PATCH", untitled, { title: [...text.replace(/\s+/g, " ")].slice(0, 60).join("") });
  await show();
});
$("stop").onclick = handler(() => call("POST", `${API}/chat/${encodeURIComponent(name)}/stop`));
$("rename").onclick = handler(async () => {
  const wanted = prompt("Title", title ?? "")?.trim();
  if (!wanted) return;
  await call("PATCH", path(), { title: wanted });
  await show();
});
$("delete").onclick = handler(async () => {
  if (!confirm("Delete this chat? This cannot be undone.")) return;
  await call("DELETE", path());
  location.hash = newId();
});
$("new").onclick = () => (location.hash = newId());
$("menu").onclick = () => $("app").classList.toggle("menu-open");
$("chats").onclick = () => $("app").classList.remove("menu-open");
window.onhashchange = handler(open);

// The account

function showLogin() {
  $("app").hidden = true;
  $("login").hidden = false;
}

$("login").onsubmit = handler(async ({ target, submitter }) => {
  await call("POST", submitter.value, { name: target.user.value, password: target.password.value });
  location.replace("/"); // a fresh page, with nothing left of the last user
});
$("logout").onclick = handler(async () => {
  await call("DELETE", "/login");
  location.replace("/");
});
$("erase").onclick = handler(async () => {
  if (!confirm("Delete your account and all your chats? This cannot be undone.")) return;
  await call("DELETE", "/account");
  location.replace("/");
});

handler(async () => {
  $("name").textContent = (await get("/account")).name;
  $("app").hidden = false;
  // The sidebar is filled also if the address names a conversation that is not theirs.
  await Promise.all([open(), showChats(), showUsage()]);
})();
