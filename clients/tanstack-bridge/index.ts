/** A TanStack AI connection over Perdure's `cf_agent_*` WebSocket. Each frame's `body` is an AG-UI event. */

import { EventType, uiMessagesToWire } from "@tanstack/ai/client";
import type { StreamChunk } from "@tanstack/ai/client";
import type { SubscribeConnectionAdapter } from "@tanstack/ai-client";

export interface QueuedMessage {
  id: string;
  text: string;
}

export interface BridgeOptions {
  /** Told of errors that TanStack does not see: a refused connection or `enqueue`, or an unreadable frame. */
  onError?: (error: Error) => void;
  /** Told of the messages that wait for their turn, from any tab, and that TanStack's list does not have yet. */
  onQueued?: (messages: QueuedMessage[]) => void;
  /** The longest wait between attempts to reconnect. The default is 2000. */
  maxDelayMs?: number;
}

interface Frame {
  type: string;
  id: string;
  body?: string;
  done?: boolean;
  error?: boolean | string;
  outcome?: string;
  reason?: string;
  replay?: boolean;
  snapshot?: StreamChunk[];
  messages?: { id: string; parts: { text?: string }[] }[];
  queuedMessageIds?: string[];
}

const FIRST_DELAY_MS = 100;
const MAX_SENDS = 5;
const TOO_LARGE = 1009;

const randomId = () => crypto.getRandomValues(new BigUint64Array(2)).join("-");

export class PerdureBridge implements SubscribeConnectionAdapter {
  readonly counts = { connections: 0, offers: 0, acks: 0, replayedFrames: 0, chunks: 0 };

  readonly #url: string | (() => string);
  readonly #options: BridgeOptions;
  /** So that a client-side call stays with this tab when it reconnects. */
  readonly #tab = randomId();
  #socket: WebSocket | undefined;
  #retry: ReturnType<typeof setTimeout> | undefined;
  #failures = 0;
  #threadId = "";
  #deliver: ((chunk: StreamChunk) => void) | undefined;
  #unsubscribe: (() => void) | undefined;
  /** Runs that were sent or seen, and whose last event TanStack has not had. */
  readonly #unfinished = new Set<string>();
  /** Frames to send again on each connection, until their run is heard from. The server acts on each once. */
  readonly #unconfirmed = new Map<string, { frame: object; sends: number }>();
  readonly #stops = new Set<string>();
  readonly #acked = new Set<string>();
  /** The text of each message that was queued, by its id. One from `enqueue` has the id of its run. */
  readonly #queued = new Map<string, string>();
  /** The ids of the messages that TanStack has. */
  #shown = new Set<string>();

  /** `url` is `ws://host/agents/{agent}/{conversation}`. A function is called for each connection. */
  constructor(url: string | (() => string), options: BridgeOptions = {}) {
    this.#url = url;
    this.#options = options;
  }

  /** The conversation's history, then its events. The socket is open for as long as there is a subscriber. */
  subscribe(signal?: AbortSignal): AsyncIterable<StreamChunk> {
    this.close();
    const queue: StreamChunk[] = [];
    let wake = () => {};
    let open = !signal?.aborted;
    if (open) {
      this.#deliver = (chunk) => {
        queue.push(chunk);
        if (chunk.type === EventType.MESSAGES_SNAPSHOT) this.#noteShown(chunk.messages);
        wake();
      };
      this.#unsubscribe = () => {
        open = false;
        wake();
      };
      signal?.addEventListener("abort", () => open && this.close(), { once: true });
      this.#connect();
    }
    return (async function* () {
      while (open) {
        if (queue.length === 0) await new Promise<void>((resolve) => (wake = resolve));
        yield* queue.splice(0);
      }
    })();
  }

  send: SubscribeConnectionAdapter["send"] = async (messages, data, _signal, run) => {
    const { threadId, runId, resume } = run;
    const all = uiMessagesToWire(messages);
    // The server reads no further back than the exchange before the one that is sent.
    const start = all.flatMap(({ role }, index) => (role === "user" ? [index] : [])).at(-2) ?? 0;
    const input = {
      threadId,
      runId,
      resume,
      messages: all.slice(start),
      tools: run.clientTools ?? [],
      forwardedProps: { ...run.forwardedProps, ...data },
    };
    const frame = { type: "tanstack-run", runId, input };
    this.#threadId = threadId;
    this.#noteShown(all);
    this.#unfinished.add(runId);
    this.#unconfirmed.set(runId, { frame, sends: 1 });
    this.#write(frame);
  };

  /**
   * Send a message during a reply. The server stores it at once and answers it in its turn, whereas TanStack would keep
   * it in the page, where a reload loses it.
   */
  enqueue(text: string, { tools = [], forwardedProps }: { tools?: object[]; forwardedProps?: object } = {}): void {
    const runId = randomId();
    const messages = [{ id: runId, role: "user", content: text }];
    // The socket's URL names the conversation, so any thread will do.
    const frame = { type: "tanstack-run", runId, input: { threadId: runId, runId, messages, tools, forwardedProps } };
    this.#unconfirmed.set(runId, { frame, sends: 1 });
    this.#queued.set(runId, text);
    this.#tellQueued();
    this.#write(frame);
  }

  /** TanStack's `stop()` calls this for a run that it started. */
  async cancelRun({ runId }: { runId: string }): Promise<void> {
    this.#stops.add(runId);
    this.#write({ type: "cf_agent_chat_request_cancel", id: runId });
  }

  /** Stop the reply in progress, also one that began in another tab or before a reload. */
  stop(): void {
    for (const runId of this.#unfinished) void this.cancelRun({ runId });
  }

  /** Close the socket and end the subscription. A reply in progress goes on without this tab. */
  close(): void {
    const socket = this.#socket;
    clearTimeout(this.#retry);
    this.#unsubscribe?.();
    this.#socket = this.#deliver = this.#unsubscribe = undefined;
    socket?.close(1000);
  }

  #connect(): void {
    const url = new URL(typeof this.#url === "string" ? this.#url : this.#url(), globalThis.location?.href);
    url.protocol = url.protocol.replace("http", "ws");
    url.searchParams.set("vocabulary", "ag-ui");
    url.searchParams.set("tab", this.#tab);
    const socket = (this.#socket = new WebSocket(url));
    let opened = false;
    socket.onopen = () => {
      opened = true;
      this.#failures = 0;
      this.counts.connections++;
      this.#acked.clear();
      this.#probe();
      for (const [runId, run] of this.#unconfirmed) {
        if (run.sends++ < MAX_SENDS) this.#write(run.frame);
        else this.#end(runId, "The connection broke each time this message was sent. It may be too large.");
      }
      for (const runId of this.#stops) void this.cancelRun({ runId });
    };
    socket.onmessage = (event) => socket === this.#socket && this.#receive(JSON.parse(event.data));
    // Node reports a failure to connect with no `close` event.
    socket.onerror = () => opened || this.#lost(socket, `Could not connect to ${url.origin}${url.pathname}.`);
    socket.onclose = ({ code, reason }) => {
      if (code === TOO_LARGE) for (const id of [...this.#unconfirmed.keys()]) this.#end(id, reason || "Too large.");
      this.#lost(socket);
    };
  }

  #lost(socket: WebSocket, error?: string): void {
    if (socket !== this.#socket) return;
    this.#socket = undefined;
    const delay = Math.min(FIRST_DELAY_MS * 2 ** this.#failures++, this.#options.maxDelayMs ?? 2000);
    this.#retry = setTimeout(() => this.#connect(), delay * (0.5 + Math.random() / 2));
    if (error) this.#options.onError?.(new Error(error));
  }

  #awaited(): string[] {
    return [...this.#unfinished].filter((id) => !this.#unconfirmed.has(id));
  }

  #probe(): void {
    this.#write({ type: "cf_agent_stream_resume_request", requestIds: this.#awaited() });
  }

  #write(frame: object): void {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(frame));
  }

  #receive(frame: Frame): void {
    switch (frame.type) {
      case "cf_agent_stream_resuming":
        this.counts.offers++;
        if (this.#acked.has(frame.id)) return;
        this.#acked.add(frame.id);
        this.counts.acks++;
        return this.#write({ type: "cf_agent_stream_resume_ack", id: frame.id });
      case "cf_agent_stream_pending":
        return void this.#unconfirmed.delete(frame.id);
      case "cf_agent_stream_resume_none":
        if (frame.reason === "idle") for (const id of this.#awaited()) this.#end(id, undefined);
        return;
      case "cf_agent_chat_messages":
        this.#noteQueued(frame);
        // During a run this would take away the reply, or a message that the server has not stored yet.
        if (this.#unfinished.size === 0) frame.snapshot?.forEach((chunk) => this.#deliver?.(chunk));
        return;
      case "cf_agent_chat_clear":
        this.#noteQueued(frame);
        return this.#deliver?.({ type: EventType.MESSAGES_SNAPSHOT, messages: [] });
      case "cf_agent_error":
        return this.#options.onError?.(new Error(String(frame.error)));
      case "cf_agent_use_chat_response":
        return this.#response(frame);
    }
  }

  /** A message stays queued here when its turn begins, since TanStack gets it only with the reply's first event. */
  #noteQueued({ messages = [], queuedMessageIds = [] }: Frame): void {
    const stored = new Map(messages.map(({ id, parts }) => [id, parts]));
    for (const id of this.#queued.keys()) {
      if (stored.has(id)) this.#unconfirmed.delete(id);
      else if (!this.#unconfirmed.has(id)) this.#queued.delete(id);
    }
    for (const id of queuedMessageIds) this.#queued.set(id, (stored.get(id) ?? []).map((part) => part.text).join(""));
    this.#tellQueued();
  }

  #noteShown(messages: { id: string }[]): void {
    this.#shown = new Set(messages.map(({ id }) => id));
    this.#tellQueued();
  }

  #tellQueued(): void {
    const waiting = [...this.#queued].filter(([id]) => !this.#shown.has(id));
    this.#options.onQueued?.(waiting.map(([id, text]) => ({ id, text })));
  }

  #response({ id, body, done, error, outcome, replay }: Frame): void {
    this.#unconfirmed.delete(id);
    if (replay) this.counts.replayedFrames++;
    if (done) {
      this.#acked.delete(id);
      if (outcome === "recovering") return;
      this.#end(id, error ? body : undefined);
      if (this.#awaited().length > 0) this.#probe(); // a run that ended while this tab was away
    } else if (body) {
      const chunk: StreamChunk = JSON.parse(body);
      if (chunk.type === "RUN_FINISHED" || chunk.type === "RUN_ERROR") this.#unfinished.delete(id);
      else this.#unfinished.add(id);
      this.counts.chunks++;
      this.#deliver?.(chunk);
    }
  }

  /** A run that was refused, skipped or cleared has no events, and TanStack waits for one. */
  #end(runId: string, error: string | undefined): void {
    this.#unconfirmed.delete(runId);
    this.#stops.delete(runId);
    if (error !== undefined && !this.#shown.has(runId) && this.#queued.delete(runId)) {
      this.#tellQueued();
      this.#options.onError?.(new Error(error));
    }
    if (!this.#unfinished.delete(runId)) return;
    const run = { threadId: this.#threadId, runId };
    this.#deliver?.(
      error === undefined
        ? { type: EventType.RUN_FINISHED, ...run, outcome: { type: "cancelled" } }
        : { type: EventType.RUN_ERROR, ...run, message: error },
    );
  }
}
