import { readUIMessageStream } from "ai";
import type { UIMessage } from "ai";

/** Each version of the SDK types only the chunks that it knows. */
export type Chunk = { type: string; [field: string]: any };

/** Chunks in, and the reply so far out, by the SDK's own reader. */
export class Fold<M extends UIMessage> {
  reply: M | undefined;
  #input!: ReadableStreamDefaultController;
  #start: Chunk | undefined;
  readonly #reading: Promise<void>;
  /** AI SDK 6 has no chunk for a decision, and would show the question until the tool's result. */
  readonly #decisions = new Map<string, object>();

  constructor(show: (reply: M) => void) {
    const stream = new ReadableStream({ start: (input) => void (this.#input = input) });
    this.#reading = (async () => {
      for await (const reply of readUIMessageStream<M>({ stream })) {
        this.reply = { ...reply, parts: reply.parts.map((part) => this.#decided(part)) };
        if (reply.parts.length > 0) show(this.reply);
      }
    })();
  }

  add(chunk: Chunk): void {
    this.#input.enqueue(chunk);
    if (chunk.type === "start") this.#start = chunk;
    if (chunk.type === "tool-approval-response") {
      const { approvalId: id, approved, reason } = chunk;
      this.#decisions.set(id, { id, approved, reason });
      this.#input.enqueue(this.#start); // it changes nothing, but makes the reader give the reply again
    }
  }

  close(): Promise<void> {
    this.#input.close();
    return this.#reading;
  }

  #decided(part: Chunk) {
    const decision = this.#decisions.get(part.approval?.id);
    if (!decision) return part;
    const state = part.state === "approval-requested" ? "approval-responded" : part.state;
    return { ...part, state, approval: { ...part.approval, ...decision } };
  }
}
