// One conversation, over the cf_agent_* WebSocket protocol. The socket brings the messages. How each turn went, and
// which messages have other versions, is fetched whenever the socket hints at a change.
//
// What the user does goes into an outbox, and is sent on every new socket until its effect has been seen. The server
// knows a repeat, so a click is neither lost in a restart nor obeyed twice.

import * as api from "./api.js";
import { apply } from "./reply.js";
import { endOf } from "./turn.js";

const RECONNECT_MS = 200;
const STEADY_MS = 1000;

export class Chat {
  turns = [];
  about = {};
  queued = [];
  recovering = false;
  /** When the reply last grew, or was asked for. */
  heardAt = Date.now();

  #socket;
  #listed = [];
  /** The reply in progress. It stays on show after its stream has broken, until a replay has caught up with it. */
  #shown;
  /** The reply that chunks go into, and their request. */
  #stream;
  #outbox = [];
  #hasLeft = false;
  #refresh = { running: false, wanted: false };

  /** `listener` has `opened()`, `changed()` and `failed(reason, unsentMessage)`. */
  constructor(name, listener) {
    this.name = name;
    this.listener = listener;
    this.#connect();
  }

  get isUp() {
    return this.#socket.readyState === WebSocket.OPEN;
  }

  get messages() {
    const messages = this.#withReply(this.#shown);
    const isListed = (message) => messages.some(({ id }) => id === message.id);
    const unsent = this.#outbox.filter(({ message }) => message && !isListed(message));
    return [...messages, ...unsent.map(({ message }) => message)];
  }

  /** The requests that have not ended, oldest first, including those that the server has yet to hear of. */
  get unfinished() {
    const known = this.turns.filter((turn) => !endOf(turn)).map((turn) => turn.request);
    return [...known, ...this.#outbox.filter(({ message }) => message).map(({ frame }) => frame.id)];
  }

  get isStopping() {
    return this.#outbox.some(({ type }) => type === "chat_request_cancel");
  }

  /** The calls that the user has decided on, as far as the server has not shown that yet. */
  get deciding() {
    return this.#outbox.map(({ frame }) => frame.toolCallId).filter(Boolean);
  }

  // What the user does

  /** A message that has the id of a stored one is an edit. */
  ask(message, trigger = "submit-message") {
    const id = crypto.randomUUID();
    const body = JSON.stringify({ messages: [message], trigger });
    const isSettled = () => this.turns.some((turn) => turn.request === id);
    if (!this.unfinished.length) this.heardAt = Date.now();
    this.#post({ type: "use_chat_request", frame: { id, init: { method: "POST", body } }, message, isSettled });
  }

  stop() {
    const [id] = this.unfinished;
    if (id) this.#post({ type: "chat_request_cancel", frame: { id }, isSettled: () => !this.unfinished.includes(id) });
  }

  decide(toolCallId, approved) {
    const isAsked = (part) => part.toolCallId === toolCallId && part.state === "approval-requested";
    const isSettled = () => !this.unfinished.length || this.#hasCall(toolCallId, (part) => !isAsked(part));
    this.#post({ type: "tool_approval", frame: { toolCallId, approved }, isSettled });
  }

  /** The socket closes once the outbox is empty. */
  leave() {
    this.#hasLeft = true;
    this.#changed();
  }

  async refresh() {
    const refresh = this.#refresh;
    refresh.wanted = true;
    if (refresh.running) return;
    refresh.running = true;
    try {
      while (refresh.wanted) {
        refresh.wanted = false;
        await this.#fetch();
      }
    } catch (error) {
      if (this.isUp) this.listener.failed(error.message);
    } finally {
      refresh.running = false;
    }
  }

  async #fetch() {
    const [turns, history] = await Promise.all([api.turns(this.name), api.history(this.name)]);
    this.turns = turns;
    this.about = history.about;
    const endedUnseen = !this.#stream && turns.some((turn) => turn.id === this.#shown?.id && endOf(turn));
    if (endedUnseen) this.#shown = undefined;
    this.#changed();
  }

  // The socket

  #connect() {
    const socket = new WebSocket(`ws://${location.host}/agents/demo/${encodeURIComponent(this.name)}`);
    const began = performance.now();
    this.#socket = socket;
    socket.onopen = () => {
      this.recovering = false;
      this.#send("stream_resume_request", {});
      for (const { type, frame } of this.#outbox) this.#send(type, frame);
      this.listener.opened();
    };
    socket.onmessage = ({ data }) => {
      this.#receive(JSON.parse(data));
      this.#changed();
    };
    socket.onclose = () => {
      this.#stream = undefined;
      if (this.#isFinished) return;
      this.listener.changed();
      // The port stays open while a killed process is replaced, so the first try need not wait.
      setTimeout(() => this.#connect(), performance.now() - began > STEADY_MS ? 0 : RECONNECT_MS);
    };
  }

  get #isFinished() {
    return this.#hasLeft && !this.#outbox.length;
  }

  #send(type, frame) {
    if (this.isUp) this.#socket.send(JSON.stringify({ type: `cf_agent_${type}`, ...frame }));
  }

  #post(entry) {
    this.#outbox.push(entry);
    this.#send(entry.type, entry.frame);
    this.listener.changed();
  }

  #changed() {
    this.#outbox = this.#outbox.filter((entry) => !entry.isSettled());
    if (this.#isFinished) this.#socket.close();
    else this.listener.changed();
  }

  #receive(frame) {
    switch (frame.type.replace("cf_agent_", "")) {
      case "use_chat_response":
        if (frame.done) this.#end(frame);
        else if (!this.#read(frame)) return;
        break;
      case "chat_messages":
        this.#listed = frame.messages;
        this.queued = frame.queuedMessageIds ?? [];
        break;
      case "message_updated":
        this.#listed = this.#withReply(frame.message);
        break;
      case "chat_clear":
        this.#listed = [];
        this.#shown = undefined;
        break;
      case "chat_recovering":
        this.recovering = frame.recovering;
        break;
      case "stream_resuming":
        return this.#send("stream_resume_ack", { id: frame.id });
      case "stream_resume_none":
        if (frame.reason === "idle") this.#shown = undefined;
        return;
      case "error":
        return this.listener.failed(frame.error);
    }
    this.refresh();
  }

  /** Returns whether the frame is news for the timeline too. */
  #read(frame) {
    const chunk = frame.body ? JSON.parse(frame.body) : { type: "" };
    if (chunk.type === "start") {
      const held = frame.continuation && this.#listed.find(({ id }) => id === chunk.messageId);
      const reply = held ? structuredClone(held) : { id: chunk.messageId, role: "assistant", parts: [] };
      this.#stream = { request: frame.id, reply };
    }
    if (frame.id !== this.#stream?.request) return false;
    apply(this.#stream.reply, chunk);
    this.heardAt = Date.now();
    const isCatchingUp = frame.replay && !frame.replayComplete;
    if (!isCatchingUp) this.#shown = this.#stream.reply;
    return !isCatchingUp && !chunk.type.endsWith("-delta") && !chunk.preliminary;
  }

  #end(frame) {
    if (frame.id === this.#stream?.request) {
      const { reply } = this.#stream;
      this.#stream = undefined;
      if (frame.outcome === "recovering") return; // an offer of the same stream follows
      if (reply.parts.some((part) => part.type !== "step-start")) this.#listed = this.#withReply(reply);
      this.#shown = undefined;
    }
    const entry = this.#outbox.find((entry) => entry.message && entry.frame.id === frame.id);
    if (entry) this.#confirmOrGiveUp(entry, frame);
  }

  /** A request that has ended and has no turn was refused. */
  async #confirmOrGiveUp(entry, frame) {
    const turns = await api.turns(this.name).catch(() => []);
    if (turns.some((turn) => turn.request === frame.id)) return;
    entry.isSettled = () => true;
    if (frame.error) this.listener.failed(frame.body, entry.message);
    this.#changed();
  }

  /** The list with a reply in its place, which is before any message that is still queued. */
  #withReply(reply) {
    const listed = this.#listed;
    if (!reply) return listed;
    if (listed.some(({ id }) => id === reply.id)) return listed.map((other) => (other.id === reply.id ? reply : other));
    const firstQueued = listed.findIndex(({ id }) => this.queued.includes(id));
    return listed.toSpliced(firstQueued < 0 ? listed.length : firstQueued, 0, reply);
  }

  #hasCall(id, isWanted) {
    return this.messages.some(({ parts }) => parts.some((part) => part.toolCallId === id && isWanted(part)));
  }
}
