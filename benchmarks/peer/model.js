// The scripted model and its one tool, shared by both workers. The script contract is in README.md.
import { jsonSchema, tool } from "ai";

const sleep = (ms) => new Promise((r) => setTimeout(r, ms));
const partsOf = (m) => m.parts ?? (typeof m.content === "string" ? [{ type: "text", text: m.content }] : m.content);
const textOf = (m) => partsOf(m).filter((p) => p.type === "text").map((p) => p.text).join("");
export const report = (s, query) => s.report && fetch(`${s.report}?${new URLSearchParams(query)}`).then((r) => r.text());

// Takes UI or model messages. A server may append its own "continue" user message; that is no script.
export function readScript(messages) {
  const at = messages.findLastIndex((m) => m.role === "user" && textOf(m).startsWith("{"));
  const after = messages.slice(at + 1);
  const said = after.filter((m) => m.role === "assistant").map(textOf).join("");
  return { s: JSON.parse(textOf(messages[at])), from: said.match(/w\d+ /g)?.length ?? 0, after };
}

// A pull stream of: head, tokens from..s.tokens-1 on an absolute schedule, optional hold, tail.
export function scripted(s, from, head, delta, tail, signal) {
  let i = from, t0;
  return new ReadableStream({
    start(c) { head.forEach((x) => c.enqueue(x)); },
    async pull(c) {
      t0 ??= Date.now();
      if (i < s.tokens && !signal?.aborted) {
        const wait = s.rate ? t0 + ((i - from) * 1000) / s.rate - Date.now() : 0;
        if (wait > 0) await sleep(wait);
        return c.enqueue(delta(`w${i++} `));
      }
      for (let t = 0; t < (s.holdMs ?? 0) && !signal?.aborted; t += 100) await sleep(100);
      tail.forEach((x) => c.enqueue(x));
      c.close();
    },
  });
}

const usage = { inputTokens: { total: 0 }, outputTokens: { total: 0 } };
const finish = (unified) => ({ type: "finish", finishReason: { unified, raw: unified }, usage });

export const model = {
  specificationVersion: "v3", provider: "scripted", modelId: "scripted", supportedUrls: {},
  async doStream({ prompt, abortSignal }) {
    const { s, from, after } = readScript(prompt);
    await report(s, { event: "model", from });
    const results = after.filter((m) => m.role === "tool").flatMap(partsOf);
    if (s.tool && !results.some((r) => !s.tool.retry || !r.output.type.startsWith("error"))) {
      const call = { type: "tool-call", toolCallId: crypto.randomUUID(), toolName: "effect", input: JSON.stringify({ report: s.report }) };
      return { stream: scripted({ tokens: 0 }, 0, [call], null, [finish("tool-calls")]) };
    }
    return { stream: scripted(s, from, [{ type: "text-start", id: "t" }],
      (delta) => ({ type: "text-delta", id: "t", delta }),
      [{ type: "text-end", id: "t" }, finish("stop")], abortSignal) };
  },
};

export const tools = {
  effect: tool({ inputSchema: jsonSchema({ type: "object" }), execute: (input) => report(input, { event: "effect" }) }),
};
