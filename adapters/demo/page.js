// A small client of the cf_agent_* protocol. Text from the user or the model only ever becomes text nodes.

const $ = (id) => document.getElementById(id);
const chat = new URLSearchParams(location.search).get("chat") ?? "default";
const STATES = {
  "input-streaming": "preparing", "input-available": "running", "approval-requested": "needs approval",
  "approval-responded": "running", "output-available": "done", "output-error": "no result", "output-denied": "denied",
};

let socket, messages = [], reply, request, error, pid, killed = false, recovering = false;
const seams = new Map(); // message id → the lengths its text had when the server was killed

function connect() {
  socket = new WebSocket(`ws://${location.host}/agents/demo/${encodeURIComponent(chat)}`);
  socket.onopen = async () => {
    killed = false;
    send("stream_resume_request", { requestIds: request ? [request] : [] });
    pid = await fetch("/pid").then((response) => response.text(), () => undefined);
    draw();
  };
  socket.onmessage = ({ data }) => { receive(JSON.parse(data)); draw(); };
  socket.onclose = () => {
    if (killed && reply) seams.set(reply.id, (seams.get(reply.id) ?? new Set()).add(textOf(reply).length));
    reply = undefined;
    draw();
    setTimeout(connect, 200);
  };
}

const isOpen = () => socket.readyState === WebSocket.OPEN;
const send = (type, members) => isOpen() && socket.send(JSON.stringify({ type: `cf_agent_${type}`, ...members }));
const textOf = (message) => message.parts.map((part) => (part.type === "text" ? part.text : "")).join("");

function put(message) {
  const at = messages.findIndex((other) => other.id === message.id);
  messages[at < 0 ? messages.length : at] = message;
  return message;
}

function receive(frame) {
  switch (frame.type) {
    case "cf_agent_chat_messages": messages = frame.messages; if (reply) put(reply); break;
    case "cf_agent_message_updated": put(frame.message); break;
    case "cf_agent_chat_clear": messages = []; reply = error = undefined; break;
    case "cf_agent_chat_recovering": recovering = frame.recovering; break;
    case "cf_agent_stream_resuming": request = frame.id; send("stream_resume_ack", { id: frame.id }); break;
    case "cf_agent_stream_resume_none": if (frame.reason === "idle") request = undefined; break;
    case "cf_agent_use_chat_response":
      if (frame.done) {
        if (frame.error) error = frame.body;
        if (frame.id === request) reply = request = undefined;
      } else if (frame.body) {
        request = frame.id;
        apply(JSON.parse(frame.body), frame.continuation);
      }
  }
}

function apply(chunk, continues) {
  if (chunk.type === "start") {
    const held = continues && messages.find((message) => message.id === chunk.messageId);
    reply = held || put({ id: chunk.messageId, role: "assistant", parts: [] });
  }
  if (!reply) return;
  const { parts } = reply, call = parts.findLast((part) => part.toolCallId && part.toolCallId === chunk.toolCallId);
  switch (chunk.type) {
    case "start-step": parts.push({ type: "step-start" }); break;
    case "reset-step": parts.length = parts.findLastIndex((part) => part.type === "step-start") + 1; seams.delete(reply.id); break;
    case "text-start": case "reasoning-start": parts.push({ type: chunk.type.split("-")[0], lane: chunk.id, text: "" }); break;
    case "text-delta": case "reasoning-delta": parts.findLast((part) => part.lane === chunk.id).text += chunk.delta; break;
    case "tool-input-start": parts.push({ type: `tool-${chunk.toolName}`, toolCallId: chunk.toolCallId, state: "input-streaming" }); break;
    case "tool-input-available": Object.assign(call, { state: "input-available", input: chunk.input }); break;
    case "tool-approval-request": call.state = "approval-requested"; break;
    case "tool-output-available": Object.assign(call, { state: "output-available", output: chunk.output }); break;
    case "tool-output-error": Object.assign(call, { state: "output-error", errorText: chunk.errorText }); break;
    case "tool-output-denied": call.state = "output-denied"; break;
  }
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function drawText(text, offset, cuts) {
  const node = element("p", "text");
  let from = 0;
  for (const cut of cuts.filter((cut) => cut > offset && cut <= offset + text.length)) {
    node.append(text.slice(from, cut - offset), element("span", "seam"));
    from = cut - offset;
  }
  node.append(text.slice(from));
  return node;
}

function drawCall(part) {
  const name = `${part.type.replace("tool-", "")}(${JSON.stringify(part.input) ?? "…"})`;
  const node = element("div", `tool ${part.state}`, element("code", "", name), element("b", "", STATES[part.state]));
  if (part.state === "approval-requested") {
    for (const [label, approved] of [["Approve", true], ["Deny", false]]) {
      const button = element("button", label.toLowerCase(), label);
      button.onclick = () => send("tool_approval", { toolCallId: part.toolCallId, approved });
      node.append(button);
    }
  }
  const result = part.errorText ?? JSON.stringify(part.output);
  if (result) node.append(element("small", "", result));
  return node;
}

function drawMessage(message) {
  const node = element("article", `message ${message.role}`), cuts = [...(seams.get(message.id) ?? [])];
  let offset = 0;
  for (const part of message.parts) {
    if (part.type === "text") {
      node.append(drawText(part.text, offset, cuts));
      offset += part.text.length;
    } else if (part.type === "reasoning") node.append(element("p", "reasoning", part.text));
    else if (part.toolCallId) node.append(drawCall(part));
  }
  if (message.metadata?.outcome === "stopped") node.append(element("p", "note", "Stopped."));
  return node;
}

function draw() {
  const list = $("messages"), atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 80, up = isOpen();
  list.replaceChildren(...messages.map(drawMessage), ...(error ? [element("p", "error", error)] : []));
  if (atEnd) list.scrollTop = list.scrollHeight;
  $("status").className = up ? "up" : "";
  $("status").textContent = !up
    ? killed ? `Process ${pid} was killed. Starting another…` : "Reconnecting…"
    : `Process ${pid ?? ""}${recovering ? " is recovering the turn" : ""}`;
  $("kill").disabled = $("send").disabled = $("clear").disabled = !up;
  $("stop").hidden = !request;
}

function ask(text) {
  if (!text.trim() || !isOpen()) return false;
  const message = put({ id: crypto.randomUUID(), role: "user", parts: [{ type: "text", text }] });
  const body = JSON.stringify({ messages: [message], trigger: "submit-message" });
  error = undefined;
  send("use_chat_request", { id: crypto.randomUUID(), init: { method: "POST", body } });
  draw();
  $("messages").scrollTop = $("messages").scrollHeight;
  return true;
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (ask($("text").value)) $("text").value = "";
};
for (const idea of $("ideas").children) idea.onclick = () => ask(idea.textContent);
$("stop").onclick = () => send("chat_request_cancel", { id: request });
$("clear").onclick = () => { send("chat_clear"); receive({ type: "cf_agent_chat_clear" }); draw(); };
$("kill").onclick = () => {
  killed = true;
  fetch("/kill", { method: "POST" }).catch(() => {});
};
connect();
