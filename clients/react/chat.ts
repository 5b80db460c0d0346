/**
 * The AI SDK's `Chat`, kept in step with a Perdure conversation.
 *
 * The server's history is the truth, and one loop brings the page to it:
 *
 *   1. Post what the user has done (messages, answers, stops), in order. The server acts on each once.
 *   2. Load the end of the history, and the run that is in progress.
 *   3. Follow that run from its first chunk, and go back to 1 when it ends.
 *
 * A broken link, withdrawn text and anything that the user does all send the loop back to 1. So nothing depends on how
 * a version of the SDK resumes: it only builds the user's messages and folds chunks into a reply.
 */

import { Chat } from "@ai-sdk/react";
import { generateId } from "ai";
import type { ChatInit, ChatRequestOptions, ChatTransport, UIMessage, UIMessageChunk } from "ai";

import { type Chunk, Fold } from "./fold";
import { call, events, type Link, type Post, Refusal } from "./link";

export interface PerdureChatOptions<M extends UIMessage = UIMessage>
  extends Link,
    Pick<ChatInit<M>, "onData" | "onError" | "onFinish" | "onToolCall"> {
  /** The conversation. */
  id: string;
  /** Load only so many of the last messages. Raise it to load earlier ones. */
  limit?: number;
  /** The shortest time between two renders of the messages. */
  throttleMs?: number;
}

export type Connection = "loading" | "connected" | "reconnecting";

interface Run {
  id: string;
  messageId: string;
  ended: boolean;
  /** The queued message that the reply goes before. */
  before?: string | null;
  error?: string;
  clientCalls?: string[];
}

type Send<M extends UIMessage> = Parameters<ChatTransport<M>["sendMessages"]>[0];

const TAIL = 4;
const FIRST_DELAY_MS = 100;
const MAX_DELAY_MS = 3000;
const RENEW_MS = 5000;
const ENDS = ["finish", "abort", "error"];

export class PerdureChat<M extends UIMessage> extends Chat<M> {
  readonly #options: () => PerdureChatOptions<M>;
  readonly #outbox: Post[] = [];
  #tell: ((connection: Connection) => void) | undefined;
  #loop: Promise<void> | undefined;
  #round = new AbortController();
  #stored: M[] = [];
  #loadedLimit: number | undefined;
  #run: Run | undefined;
  /** The last request of ours, until a load has shown what became of it. */
  #asked: string | undefined;
  /** Whether the app is owed a run's data and its `onFinish`, even if the run has ended by now. */
  #owed = false;
  #data: string[] = [];
  readonly #toldCalls = new Set<string>();
  /** The server gives a client-side call to one tab, and first to the one that asked for its run. */
  readonly #tab = generateId();
  readonly #requests = new Set<string>();
  #renewal: ReturnType<typeof setTimeout> | undefined;
  #refusal: Refusal | undefined;
  #failure: Error | undefined;
  #dismissedRun: string | undefined;

  constructor(options: () => PerdureChatOptions<M>) {
    const sendMessages = async (send: Send<M>) => {
      await this.#send(send);
      return new ReadableStream<UIMessageChunk>({ start: (stream) => stream.close() });
    };
    const reconnectToStream = () => this.#wake().then(() => null);
    super({ id: options().id, transport: { sendMessages, reconnectToStream } });
    this.#options = options;

    const { addToolApprovalResponse, addToolOutput } = this;
    this.addToolApprovalResponse = async (answer) => {
      await addToolApprovalResponse(answer);
      const { id, approved, reason } = answer;
      this.#answer({ toolCallId: "", state: "approval-responded", approval: { id, approved, reason } }, answer.options);
    };
    this.addToolOutput = this.addToolResult = async (answer) => {
      await addToolOutput(answer);
      const { toolCallId, state = "output-available", output, errorText } = answer;
      this.#answer({ toolCallId, state, output, errorText }, answer.options);
    };
  }

  /** Keep in step until the returned function is called. What the user has done by then is still delivered. */
  attach(tell: (connection: Connection) => void): () => void {
    const mounted = new AbortController();
    const catchUp = () => globalThis.document?.visibilityState !== "hidden" && void this.#wake();
    const catchUpIfIdle = () => this.#loop ?? catchUp();
    globalThis.addEventListener?.("online", catchUp, { signal: mounted.signal });
    globalThis.addEventListener?.("focus", catchUpIfIdle, { signal: mounted.signal });
    globalThis.document?.addEventListener("visibilitychange", catchUp, { signal: mounted.signal });
    this.#tell = tell;
    void this.#wake();
    return () => {
      mounted.abort();
      this.#tell = undefined;
      clearTimeout(this.#renewal);
      this.#round.abort();
    };
  }

  // What the user does

  /** It names its run, so that a stop that has to be repeated cannot hit the next one. */
  override stop = async (): Promise<void> => {
    const target = this.#run?.ended === false ? this.#run.id : (this.#asked ?? this.#run?.id);
    this.#outbox.push({ path: `${this.#path()}/stop${target ? `?request=${encodeURIComponent(target)}` : ""}` });
    void this.#wake();
  };

  override clearError = (): void => {
    this.#refusal = this.#failure = undefined;
    if (this.#run?.error !== undefined) this.#dismissedRun = this.#run.id;
    this.#showStatus();
  };

  #send({ messages, trigger, headers, body }: Send<M>): Promise<void> {
    let message = messages.at(-1);
    const previous = messages.at(-2);
    const replaced = message?.role === "user" ? this.#storedAfter(previous) : undefined;
    // An app may edit by cutting the list and sending a new message, as assistant-ui does.
    if (message && replaced?.role === "user" && replaced.id !== message.id) {
      message = { ...message, id: replaced.id };
      trigger = "regenerate-message";
    }
    if (replaced) this.#run = undefined; // a new branch stops it, so it is no longer what a stop means
    // The previous message's id says which version the page goes on from.
    const named = previous ? [{ id: previous.id, role: previous.role, parts: [] }] : [];
    return this.#ask({ trigger, messages: message ? [...named, message] : [] }, { headers, body }, message);
  }

  #storedAfter(message: M | undefined): M | undefined {
    if (!message) return this.#stored[0];
    const index = this.#stored.findIndex(({ id }) => id === message.id);
    return index < 0 ? undefined : this.#stored[index + 1];
  }

  #answer(part: object, options: ChatRequestOptions | undefined): void {
    void this.#ask({ trigger: "submit-message", messages: [{ role: "assistant", parts: [part] }] }, options);
  }

  #ask(body: object, options: ChatRequestOptions | undefined, message?: M): Promise<void> {
    this.#asked = generateId();
    this.#requests.add(this.#asked);
    this.#outbox.push({ path: "", request: this.#asked, body: { ...body, id: this.id }, options, message });
    this.clearError();
    return this.#wake();
  }

  // The loop

  /** Send the loop back to its first step. The promise is kept when there is nothing left to do. */
  #wake(): Promise<void> {
    this.#round.abort();
    clearTimeout(this.#renewal);
    return (this.#loop ??= Promise.resolve().then(() => this.#keepInStep()));
  }

  async #keepInStep(): Promise<void> {
    let failures = 0;
    while (this.#tell || this.#outbox.length > 0) {
      const { signal } = (this.#round = new AbortController());
      const began = Date.now();
      try {
        await this.#postAll();
        if (!this.#tell) continue;
        const run = await this.#load(signal);
        const follows = run && (!run.ended || this.#owed || run.clientCalls?.length);
        const given = follows ? await this.#follow(run, signal) : [];
        if (!given || (follows && !run.ended)) continue;
        this.#tellClientCalls(run, given);
      } catch (error) {
        if (error instanceof Refusal) {
          this.#run = this.#asked = undefined;
          this.#fail(error);
        } else if (!signal.aborted) {
          this.#tell?.("reconnecting");
          if (Date.now() - began > MAX_DELAY_MS) failures = 0;
          await pause(Math.min(FIRST_DELAY_MS * 2 ** failures++, MAX_DELAY_MS) * (0.5 + Math.random() / 2), signal);
          continue;
        }
      }
      if (!signal.aborted) break;
    }
    this.#loop = undefined;
  }

  async #postAll(): Promise<void> {
    for (let post; (post = this.#outbox[0]); this.#outbox.shift()) {
      try {
        // The response begins once the post is stored, and the reply is followed apart from it.
        for await (const _ of call(this.#options(), post.path, post)) break;
        this.#owed ||= post.request !== undefined;
      } catch (error) {
        if (!(error instanceof Refusal)) throw error;
        const refusal = Object.assign(error, { unsent: post.message });
        this.#refusal = refusal;
        this.#notify(({ onError }) => onError?.(refusal));
      }
    }
  }

  async #load(signal: AbortSignal): Promise<Run | undefined> {
    const { limit } = this.#options();
    const all = limit === undefined ? "" : `?limit=${Math.max(limit, this.#stored.length)}`;
    const wantsTail = this.#stored.length > 0 && limit === this.#loadedLimit;
    let { messages, run } = await this.#state(wantsTail ? `?limit=${TAIL}` : all, signal);
    if (wantsTail && messages.length === TAIL) {
      const joined = join(this.#stored, messages);
      if (joined) messages = joined;
      else ({ messages, run } = await this.#state(all, signal));
    }
    signal.throwIfAborted(); // the user has done something that this does not show
    if (run?.messageId !== this.#run?.messageId) this.#data = [];
    this.#stored = messages;
    this.#loadedLimit = limit;
    this.#run = run ?? undefined;
    this.#asked = undefined;
    this.#tell?.("connected");
    this.#fail(run?.error === undefined || run.id === this.#dismissedRun ? undefined : new Error(run.error));
    this.#show(run && !run.ended ? this.messages.find(({ id }) => id === run.messageId) : undefined);
    return this.#run;
  }

  async #state(query: string, signal: AbortSignal): Promise<{ messages: M[]; run: Run | null }> {
    let text = "";
    for await (const piece of call(this.#options(), `${this.#path()}/state${query}`, undefined, signal)) text += piece;
    return JSON.parse(text);
  }

  /**
   * Returns at the run's end, with the calls that this tab was given whole. It returns nothing when text is withdrawn,
   * or another tab has answered a call. A response that ends before any of these is a broken link.
   */
  async #follow(run: Run, signal: AbortSignal): Promise<string[] | undefined> {
    const isNews = !run.ended || this.#owed;
    this.#owed = !run.ended;
    const fold = new Fold<M>((reply) => run.ended || signal.aborted || this.#show(reply));
    const query = new URLSearchParams({ request: run.id, tab: this.#requests.has(run.id) ? run.id : this.#tab });
    const path = `${this.#path()}/stream?${query}`;
    const given: string[] = [];
    let dataCount = 0;
    let end: Chunk | undefined;
    try {
      for await (const line of events(call(this.#options(), path, undefined, signal))) {
        const chunk: Chunk = JSON.parse(line);
        if (chunk.type === "reset-step") return;
        if (chunk.type.startsWith("tool-output-") && run.clientCalls?.includes(chunk.toolCallId)) return;
        if (chunk.type === "tool-input-available") given.push(chunk.toolCallId);
        if (isNews && chunk.type.startsWith("data-")) this.#tellData(chunk, line, dataCount++);
        if (ENDS.includes(chunk.type)) {
          end = chunk;
          break;
        }
        fold.add(chunk);
      }
    } finally {
      await fold.close();
    }
    if (!end) throw new Error("The stream ended before the reply did.");
    this.#owed = false;
    if (isNews) this.#tellFinish(end, fold.reply);
    return given;
  }

  // What the app sees

  #show(reply: M | undefined): void {
    const next = this.#stored.findIndex(({ id }) => id === this.#run?.before);
    const at = next < 0 ? this.#stored.length : next;
    this.messages = reply ? [...this.#stored.slice(0, at), reply, ...this.#stored.slice(at)] : this.#stored;
    this.#showStatus();
  }

  #fail(error: Error | undefined): void {
    if (error?.message !== this.#failure?.message) {
      this.#failure = error;
      if (error && error.message !== this.#refusal?.message) this.#notify(({ onError }) => onError?.(error));
    }
    if (error instanceof Refusal) this.#showStatus();
  }

  #showStatus(): void {
    const run = this.#run?.ended === false ? this.#run : undefined;
    const error = this.#refusal ?? this.#failure;
    let status: typeof this.status = error ? "error" : "ready";
    if (run || this.#asked) status = "submitted";
    if (run && this.messages.some(({ id }) => id === run.messageId)) status = "streaming";
    if (this.state.error !== error) this.state.error = error;
    if (this.state.status !== status) this.state.status = status;
  }

  /** The SDK's own requests are empty, so its idea of the status says nothing. */
  protected override setStatus(): void {}

  /** A replay brings the same data again, and the app hears of it once. */
  #tellData(chunk: Chunk, line: string, index: number): void {
    if (this.#data[index] === line) return;
    this.#data[index] = line;
    this.#notify(({ onData }) => onData?.(chunk as never));
  }

  #tellFinish(end: Chunk, reply: M | undefined): void {
    if (!reply) return;
    const flags = { isAbort: end.type === "abort", isError: end.type === "error", isDisconnect: false };
    const finish = { message: reply, messages: this.messages, finishReason: end.finishReason, ...flags };
    this.#notify(({ onFinish }) => onFinish?.(finish));
  }

  /** Only calls that the server is waiting for. A replay must not run a tool again. */
  #tellClientCalls(run: Run | undefined, given: string[]): void {
    // Following the run again shows the server that this tab is still at work on them.
    if (run?.clientCalls?.length && this.#tell) this.#renewal = setTimeout(() => this.#wake(), RENEW_MS);
    const parts: Chunk[] = this.#stored.find(({ id }) => id === run?.messageId)?.parts ?? [];
    for (const { type, toolCallId, toolName = type.slice("tool-".length), input } of parts) {
      if (!run?.clientCalls?.includes(toolCallId) || !given.includes(toolCallId) || this.#toldCalls.has(toolCallId)) continue;
      this.#toldCalls.add(toolCallId);
      const toolCall = { toolCallId, toolName, input, dynamic: type === "dynamic-tool" };
      this.#notify(({ onToolCall }) => onToolCall?.({ toolCall: toolCall as never }));
    }
  }

  /** Outside the loop, so that an error in the app's code is not taken for a broken link. */
  #notify(tell: (options: PerdureChatOptions<M>) => unknown): void {
    queueMicrotask(() => tell(this.#options()));
  }

  #path(): string {
    return `/${encodeURIComponent(this.id)}`;
  }
}

/** The whole history, if its tail has a reply that we know. What comes before a reply is settled. */
function join<M extends UIMessage>(known: M[], tail: M[]): M[] | undefined {
  const start = tail.findIndex(({ role }) => role === "assistant");
  const end = known.findIndex(({ id }) => id === tail[start]?.id);
  return end < 0 ? undefined : [...known.slice(0, end), ...tail.slice(start)];
}

function pause(ms: number, signal: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    setTimeout(resolve, ms);
    signal.addEventListener("abort", () => resolve());
  });
}
