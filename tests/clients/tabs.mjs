// Each npm client, set up as docs/clients.md says, behind one interface. A "tab" is one mounted client.

import { HttpAgent } from "@ag-ui/client";
import { useAgentChat } from "@cloudflare/ai-chat/react";
import { toolDefinition } from "@tanstack/ai/client";
import { ChatClient, fetchServerSentEvents } from "@tanstack/ai-client";
import { useAgent } from "agents/react";
import { createElement, Suspense, useEffect, useState } from "react";
import { create } from "react-test-renderer";
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { PerdureBridge } from "./bridge/index.ts";
import { sdk } from "./bundles.mjs";
import { eventually, plain } from "./harness.mjs";

const LOCATE = { name: "locate", description: "Where the user is.", parameters: { type: "object", properties: {} } };
const PLACE = { city: "Oslo" };
const RETRY_MS = 250;

/** A socket whose probes are late enough for the server to offer the stream unasked. */
class LateProbes extends WebSocket {
  send(data) {
    if (!data.includes("cf_agent_stream_resume_request")) return super.send(data);
    setTimeout(() => this.readyState === WebSocket.OPEN && super.send(data), 1000);
  }
}

/** `locates` is true, or a function whose promise holds the answer back. */
const whenLocated = (locates, answer) => (locates === true ? answer() : locates().then(answer));

/** A socket that notes the frames that it gets, and can hold them back until the page has sent a message. */
function watchedLink() {
  const link = { frames: [], held: undefined };
  link.Socket = class extends WebSocket {
    constructor(...args) {
      super(...args);
      this.addEventListener("message", (event) => {
        if (!link.held) return void link.frames.push(event.data);
        link.held.push(event.data);
        event.stopImmediatePropagation();
      });
    }

    send(data) {
      super.send(data);
      if (!data.includes("cf_agent_use_chat_request")) return;
      const held = link.held ?? [];
      link.held = undefined;
      queueMicrotask(() => held.forEach((data) => this.dispatchEvent(new MessageEvent("message", { data }))));
    }
  };
  return link;
}

/** Resolves once this process has been running for a while. A stall of any length counts as one step. */
async function timeToRender() {
  for (let step = 0; step < 10; step++) await sleep(20);
}

/**
 * The server leaves half a second between a replay and its `done`, for `useAgentChat` to render in. A busy machine can
 * use that up, which is a documented limit. This socket gives the time back, but not to a `done` that was sent early.
 */
const withTimeToRender = (Socket) =>
  class extends Socket {
    #ackedAt = Infinity;
    send(data) {
      if (data.includes("cf_agent_stream_resume_ack")) this.#ackedAt = performance.now();
      super.send(data);
    }

    addEventListener(type, listener) {
      if (type !== "message") return super.addEventListener(type, listener);
      let rendered;
      let delivered = Promise.resolve();
      super.addEventListener(type, (event) => {
        const { replay, done } = JSON.parse(event.data);
        const awaited = done && performance.now() - this.#ackedAt > 450 ? rendered : undefined;
        if (replay && !done) rendered = timeToRender();
        delivered = delivered.then(() => awaited).then(() => listener(event));
      });
    }
  };

const replyParts = (messages) =>
  messages.slice(messages.findLastIndex((message) => message.role === "user") + 1).flatMap((m) => m.parts ?? [m]);

async function mountHook(useHook) {
  let chat;
  function Page() {
    const latest = useHook();
    useEffect(() => void (chat = latest));
    return null;
  }
  const root = create(createElement(Suspense, null, createElement(Page)));
  await eventually(() => assert(chat, "the hook never rendered"));
  const asked = () => replyParts(chat.messages).find((part) => part.state === "approval-requested");
  return {
    chat: () => chat,
    messages: () => plain(chat.messages),
    text: () => replyParts(chat.messages).map((part) => (part.type === "text" ? part.text : "")).join(""),
    busy: () => chat.status === "submitted" || chat.status === "streaming" || !!chat.isStreaming,
    error: () => chat.error?.message,
    send: (text) => void chat.sendMessage({ text }),
    asked,
    decide: (approved) => chat.addToolApprovalResponse({ id: asked().approval.id, approved }),
    stop: () => chat.stop(),
    close: () => root.unmount(),
  };
}

async function agentChat({ url, agent, conversation, late, locates = true, tools = [LOCATE], limit, Socket, onFinish }) {
  const { host, pathname } = new URL(`${url}/agents`);
  const socket = { host, prefix: pathname.slice(1), agent, name: conversation, minReconnectionDelay: RETRY_MS };
  const link = watchedLink();
  Socket ??= late ? LateProbes : withTimeToRender(link.Socket);
  let failure;
  const tab = await mountHook(() =>
    useAgentChat({
      agent: useAgent({ ...socket, ...(limit && { query: { limit: `${limit}` } }), WebSocket: Socket }),
      prepareSendMessagesRequest: limit && (({ messages }) => ({ body: { messages: messages.slice(-2) } })),
      body: { clientTools: tools },
      onToolCall: ({ toolCall: { toolName, toolCallId }, addToolOutput }) => {
        if (locates && toolName === "locate") whenLocated(locates, () => addToolOutput({ toolCallId, output: PLACE }));
      },
      onTurnEnd: ({ error }) => (failure = error),
      onFinish,
    }),
  );
  return { ...tab, link, error: () => tab.error() ?? failure };
}

/** The AI SDK shows a step's start only once the step has a part. */
const withoutEmptyLastStep = (messages) =>
  messages.map((m) => (m.parts.at(-1)?.type === "step-start" ? { ...m, parts: m.parts.slice(0, -1) } : m));

/** `ai` 7.0.0 keeps no id on a reasoning part. */
const withoutPartIds = (messages) => messages.map((m) => ({ ...m, parts: m.parts.map(({ id, ...part }) => part) }));

async function aiSdkChat(version, { url, agent, conversation, locates = true, fetch = globalThis.fetch }) {
  const { Chat, DefaultChatTransport, useChat, ...ai } = await sdk(version);
  const api = `${url}/api/${agent}/chat`;
  const page = new AbortController();
  const messages = await (await fetch(`${url}/agents/${agent}/${conversation}/get-messages`)).json();
  let requests = 0;
  let unansweredResume;
  const transport = new DefaultChatTransport({
    api,
    body: { clientTools: [LOCATE] },
    fetch: async (to, init) => {
      requests++;
      unansweredResume?.abort();
      const request = new AbortController();
      if (init.method === "GET") unansweredResume = request;
      const signal = AbortSignal.any([request.signal, page.signal, init.signal ?? page.signal]);
      const response = await fetch(to, { ...init, signal });
      if (unansweredResume === request) unansweredResume = undefined;
      if ([502, 503, 504].includes(response.status)) throw new TypeError("Failed to fetch");
      // This version adds a replay to the reply that it has.
      const replays = init.method === "GET" && response.status === 200 && chat.lastMessage?.role === "assistant";
      if (version === "7.0" && replays) chat.messages = chat.messages.slice(0, -1);
      return response;
    },
  });
  const retry = () => (chat.lastMessage?.role === "user" ? chat.sendMessage() : chat.resumeStream());
  const isBreak = (error) => error instanceof TypeError || error.message.includes('"type":"reset-step"');
  const chat = new Chat({
    id: conversation,
    messages,
    transport,
    onError: (error) => isBreak(error) && setTimeout(retry, RETRY_MS),
    onToolCall: ({ toolCall: { toolName, toolCallId } }) => {
      const answer = () => chat.addToolOutput({ tool: toolName, toolCallId, output: PLACE });
      if (locates && toolName === "locate") whenLocated(locates, answer);
    },
    sendAutomaticallyWhen: ({ messages }) => {
      const reply = messages.at(-1);
      if (!reply) return false;
      const asking = reply.parts.filter(ai.isToolUIPart).map((call) => call.callProviderMetadata?.perdure?.parentCallId);
      const parts = reply.parts.filter((part) => !ai.isToolUIPart(part) || !asking.includes(part.toolCallId));
      const state = { messages: [{ ...reply, parts }] };
      return (
        ai.lastAssistantMessageIsCompleteWithToolCalls(state) ||
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(state)
      );
    },
  });
  const tab = await mountHook(() => useChat({ chat, resume: true }));
  return {
    ...tab,
    // A browser disables the buttons before the next click. The test renderer may be a render behind.
    busy: () => tab.busy() || chat.status === "submitted" || chat.status === "streaming",
    requests: () => requests,
    comparable: (held) => withoutEmptyLastStep(version === "7.0" ? withoutPartIds(held) : held),
    stop: () => fetch(`${api}/${conversation}/stop`, { method: "POST" }),
    close: () => (page.abort(), tab.close()),
  };
}

async function perdureChat(version, { url, agent, conversation, locates = true, limit, options }) {
  const { usePerdureChat } = await sdk(version);
  const told = { calls: [], data: [], finishes: [], errors: [] };
  let setLimit;
  const tab = await mountHook(() => {
    const [shown, setShown] = useState(limit);
    setLimit = setShown;
    const chat = usePerdureChat({
      limit: shown,
      api: `${url}/api/${agent}/chat`,
      id: conversation,
      body: { clientTools: [LOCATE] },
      onToolCall: ({ toolCall: { toolName, toolCallId } }) => {
        told.calls.push(toolName);
        if (locates) whenLocated(locates, () => chat.addToolOutput({ tool: toolName, toolCallId, output: PLACE }));
      },
      onData: ({ data }) => told.data.push(data),
      onFinish: (finish) => told.finishes.push(finish),
      onError: (error) => told.errors.push(error),
      ...options,
    });
    return chat;
  });
  await eventually(() => assert(tab.chat().connection !== "loading" || tab.error()));
  return { ...tab, told, setLimit };
}

/** A client holds the results of one step in the order of their arrival, and the store in that of their calls. */
function withResultsSorted(items) {
  const isResult = (item) => item.role === "tool" || item.type === "tool-result";
  const results = items.filter(isResult).sort((a, b) => a.toolCallId.localeCompare(b.toolCallId));
  return items.map((item) => (isResult(item) ? results.shift() : item));
}

/**
 * TanStack builds slightly different messages from events and from a snapshot of the same events: it puts reasoning
 * in the message before or after, and a snapshot has no `approval`. So compare the parts in order, less those fields.
 */
function tanstackParts(messages) {
  return plain(messages).flatMap(({ id, role, parts }) =>
    parts.map(({ createdAt, approval, ...part }) => {
      if (part.type === "thinking") return part;
      if (part.type === "tool-result") return { ...part, id: undefined, error: part.outcome ?? part.error };
      return { ...part, message: id, role };
    }),
  );
}

function tanstackTab(connection, { conversation, locates = true }, options) {
  const locate = toolDefinition({ name: LOCATE.name, description: LOCATE.description });
  const tools = [locates ? locate.client(() => whenLocated(locates, () => PLACE)) : locate.client()];
  const client = new ChatClient({ threadId: conversation, connection, tools, ...options });
  return {
    client,
    messages: () => client.getMessages(),
    comparable: (messages) => withResultsSorted(tanstackParts(messages)),
    text: () => replyParts(client.getMessages()).map((part) => (part.type === "text" ? part.content : "")).join(""),
    busy: () => client.getIsLoading() || client.getSessionGenerating(),
    error: () => client.getError()?.message,
    send: (text) => void client.sendMessage(text),
    asked: () => client.getInterrupts()[0],
    decide: (approved) => client.getInterrupts()[0].resolveInterrupt(approved),
    close: () => (client.detach(), client.unsubscribe()),
  };
}

/**
 * TanStack silently gives up joining a run that brings no chunk in 2 s, and a busy machine can take that long. This
 * lifts the deadline. The caller must wait for the chunk in its place, before the scenario lets the run go on.
 */
function withoutJoinDeadline(client) {
  const join = client.resumeInFlightRun.bind(client);
  let isJoining = false;
  client.updateOptions({ onChunk: () => void (isJoining = false) });
  client.resumeInFlightRun = (...args) => {
    const stock = setTimeout;
    globalThis.setTimeout = (callback, ms, ...rest) => stock(ms === 2000 ? () => {} : callback, ms, ...rest);
    isJoining = true;
    join(...args);
    globalThis.setTimeout = stock;
  };
  return () => isJoining;
}

async function tanstackChat(place) {
  const api = `${place.url}/api/${place.agent}/ag-ui`;
  const reconnect = { budgetMs: 60_000, initialDelayMs: place.retryMs ?? RETRY_MS, maxDelayMs: 500 };
  const options = { cancelUrl: `${api}/cancel`, reconnect };
  const connection = fetchServerSentEvents(api, { ...options, fetchClient: place.fetch });
  const tab = tanstackTab(connection, place, { persistence: true });
  const isJoining = withoutJoinDeadline(tab.client);
  tab.client.attach();
  await eventually(() => assert(!tab.client.getSnapshot().isHydrating));
  await eventually(() => assert(!isJoining(), "joining the run brought no chunk"));
  return { ...tab, stop: () => tab.client.stop() };
}

async function bridgedChat(place) {
  let queued = [];
  const errors = [];
  const options = { maxDelayMs: 500, onQueued: (messages) => (queued = messages), onError: (error) => errors.push(error) };
  const bridge = new PerdureBridge(`${place.url}/agents/${place.agent}/${place.conversation}`, options);
  const tab = tanstackTab(bridge, place);
  const stock = WebSocket;
  const link = watchedLink();
  globalThis.WebSocket = place.late ? LateProbes : link.Socket;
  tab.client.subscribe();
  globalThis.WebSocket = stock;
  await eventually(() => assert(bridge.counts.connections));
  return { ...tab, link, bridge, errors, queued: () => queued, stop: () => bridge.stop() };
}

async function httpAgent({ url, agent: name, conversation, locates = true }) {
  const api = `${url}/api/${name}/ag-ui`;
  const agent = new HttpAgent({ url: api, threadId: conversation });
  let running = 0;
  let closed = false;
  let failure;
  async function run(given = {}) {
    const parameters = { runId: crypto.randomUUID(), tools: [LOCATE], ...given };
    let pending = [];
    const subscriber = {
      onRunErrorEvent: ({ event }) => void (failure = event.message),
      onRunFinishedEvent: ({ event }) => void (pending = event.outcome?.pendingToolCallIds ?? []),
    };
    running++;
    try {
      await agent.runAgent(parameters, subscriber);
      if (locates && pending.length) {
        await whenLocated(locates, () => {});
        for (const toolCallId of pending) {
          agent.addMessage({ id: crypto.randomUUID(), role: "tool", toolCallId, content: JSON.stringify(PLACE) });
        }
        await run();
      }
    } catch (error) {
      if (closed) return;
      if (error instanceof TypeError) await new Promise((wake) => setTimeout(wake, RETRY_MS)).then(() => run(parameters));
      else failure = error.message;
    } finally {
      running--;
    }
  }
  const loaded = run();
  return {
    agent,
    messages: () => plain(agent.messages),
    comparable: withResultsSorted,
    text: () => replyParts(agent.messages).map((m) => (m.role === "assistant" && m.content) || "").join(""),
    busy: () => running > 0,
    error: () => failure,
    send: async (content) => {
      await loaded;
      agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
      void run();
    },
    asked: () => running === 0 && agent.pendingInterrupts[0],
    decide: (approved) => {
      const answer = ({ id, reason }) => ({
        interruptId: id,
        status: "resolved",
        payload: reason === "tool_call" ? { approved } : PLACE,
      });
      void run({ resume: agent.pendingInterrupts.map(answer) });
    },
    stop: () => fetch(`${api}/cancel`, { method: "POST", body: JSON.stringify({ threadId: conversation }) }),
    close: () => ((closed = true), agent.abortRun()),
  };
}

function ofVersion(open, version) {
  return { load: () => sdk(version), open: (place) => open(version, place), vocabulary: "ai-sdk", format: "ui" };
}

/** `format` is that of its messages. One that `watches` follows replies that another tab asks for. */
export const clients = {
  useAgentChat: { open: agentChat, vocabulary: "ai-sdk", format: "ui", watches: true },
  useChat: ofVersion(aiSdkChat, "latest"),
  "useChat 6.0": ofVersion(aiSdkChat, "6.0"),
  "useChat 7.0": ofVersion(aiSdkChat, "7.0"),
  usePerdureChat: ofVersion(perdureChat, "latest"),
  "usePerdureChat 6.0": ofVersion(perdureChat, "6.0"),
  "usePerdureChat 7.0": ofVersion(perdureChat, "7.0"),
  ChatClient: { open: tanstackChat, vocabulary: "ag-ui", format: "tanstack" },
  bridge: { open: bridgedChat, vocabulary: "ag-ui", format: "tanstack", watches: true },
  HttpAgent: { open: httpAgent, vocabulary: "ag-ui", format: "ag-ui" },
};

/** Wait until each tab is at rest and holds exactly what is stored, which is returned. */
export function agree(tabs, stored, failure) {
  return eventually(async () => {
    for (const tab of tabs) {
      assert(!tab.busy(), `still busy, showing "${tab.text()}"`);
      failure ? assert.match(tab.error() ?? "", failure) : assert.equal(tab.error(), undefined);
    }
    const messages = await stored();
    for (const { messages: held, comparable = plain } of tabs) {
      assert.deepEqual(comparable(held()), comparable(messages));
    }
    return messages;
  });
}
