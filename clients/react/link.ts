/** Requests to the server, and which of their failures are worth another try. */

import type { ChatRequestOptions, UIMessage } from "ai";

type Fresh<T> = T | (() => T | PromiseLike<T>);

export interface Link {
  /** The agent's route: `{server}/api/{agent}/chat`. */
  api: string;
  /** A function is called for each request, so it can give a fresh token. */
  headers?: Fresh<Record<string, string>>;
  /** The app's fields, sent with each message. */
  body?: Fresh<object>;
  credentials?: RequestCredentials;
  fetch?: typeof fetch;
  /** A connection that is silent for this long is given up. Keep it above the server's `keep_alive`. Default 45000. */
  silenceMs?: number;
}

export interface Post {
  path: string;
  /** The id of the run that it starts. A stop has none. */
  request?: string;
  body?: object;
  options?: ChatRequestOptions;
  message?: UIMessage;
}

/** The server said no, and asking again would not help. */
export class Refusal extends Error {
  override readonly name = "Refusal";
  readonly status: number;
  /** The user's message, if that is what was refused. It is not in the history. */
  unsent: UIMessage | undefined;

  constructor(message: string, status: number) {
    super(message);
    this.status = status;
  }
}

const TRY_AGAIN = [408, 502, 503, 504];

/** A response's text, piece by piece. It throws a `Refusal`, or anything else if it is worth another try. */
export async function* call(options: Link, path: string, post?: Post, signal?: AbortSignal): AsyncGenerator<string> {
  const init = await requestInit(options, post);
  const link = new AbortController();
  signal?.throwIfAborted();
  signal?.addEventListener("abort", () => link.abort(), { signal: link.signal });
  const silence = options.silenceMs ?? 45_000;
  const megabytesToUpload = (init.body?.length ?? 0) / 1e6;
  let timer = setTimeout(() => link.abort(), silence * (1 + megabytesToUpload));
  try {
    const url = options.api.replace(/\/$/, "") + path;
    const response = await (options.fetch ?? fetch)(url, { ...init, signal: link.signal });
    await check(response, url);
    const reader = response.body?.getReader();
    const decoder = new TextDecoder();
    for (let piece; (piece = (await reader?.read())?.value); ) {
      clearTimeout(timer);
      timer = setTimeout(() => link.abort(), silence);
      yield decoder.decode(piece, { stream: true });
    }
  } finally {
    clearTimeout(timer);
    link.abort();
  }
}

async function requestInit(options: Link, post?: Post) {
  const headers = new Headers(await fresh(options.headers));
  new Headers(post?.options?.headers).forEach((value, name) => headers.set(name, value));
  const init = { headers, credentials: options.credentials, method: post ? "POST" : "GET", cache: "no-store" as const };
  if (!post?.request) return { ...init, body: undefined };
  headers.set("content-type", "application/json");
  headers.set("idempotency-key", post.request);
  const body = { ...(await fresh(options.body)), ...post.options?.body, ...post.body };
  try {
    return { ...init, body: JSON.stringify(body) };
  } catch (error) {
    throw new Refusal(`This cannot be sent as JSON: ${error}`, 0);
  }
}

async function fresh<T extends object>(value: Fresh<T> | undefined): Promise<T | undefined> {
  return typeof value === "function" ? value() : value;
}

async function check(response: Response, url: string): Promise<void> {
  const { ok, status, headers } = response;
  if (TRY_AGAIN.includes(status)) throw new Error(`${url} answered ${status}.`);
  if (ok && headers.get("content-type")?.includes("html")) throw new Refusal(`${url} is a web page, not an agent.`, status);
  if (ok) return;
  const said = await response.json().catch(() => null);
  throw new Refusal(typeof said?.error === "string" ? said.error : `${url} answered ${status}.`, status);
}

/** The data of each server-sent event. Perdure writes one line for each. */
export async function* events(pieces: AsyncIterable<string>): AsyncGenerator<string> {
  let rest = "";
  for await (const piece of pieces) {
    const lines = piece.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop() ?? "";
    for (const line of lines) if (line.startsWith("data: {")) yield line.slice("data: ".length);
  }
}
