// Black-box probe for a server that speaks the cf_agent_* chat protocol. See README.md.
import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import net from "node:net";
import os from "node:os";
import { parseArgs } from "node:util";
import WebSocket from "ws";

const defaults = { url: "", path: "/agents/chat", cmd: "", pid: "", via: "raw", runs: "5", tokens: "",
  rate: "50", conns: "50", at: "mid", ledger: "18901", budget: "55", log: "", vocabulary: "ai-sdk", watch: "", bytes: "2",
  provider: "", patience: "", ramp: "1000" };
const flags = ["no-client", "retry", "trace", "sse"];
const { values: o, positionals: [mode] } = parseArgs({ allowPositionals: true, options: Object.fromEntries([
  ...Object.entries(defaults).map(([k, v]) => [k, { type: "string", default: v }]),
  ...flags.map((k) => [k, { type: "boolean" }])]) });

const now = () => performance.now();
const sleep = (ms) => new Promise((r) => setTimeout(r, ms));
const pct = (xs, p) => Float64Array.from(xs).sort()[Math.min(xs.length - 1, Math.floor(xs.length * p))];
const texts = {};
const expected = (n) => (texts[n] ??= Array.from({ length: n }, (_, i) => `w${i} `).join(""));
const print = (x) => console.log(JSON.stringify(x, (_, v) => (typeof v === "number" ? +v.toFixed(3) : v)));
const left = () => o.budget * 1000 - now();
async function until(what, test, ms = left() - 500) {
  for (const end = now() + ms; !(await test()); await sleep(2)) if (now() > end) throw new Error(`timeout: ${what}`);
}

// ---- the server process (only if --cmd or --pid is given) ----
let child, stateDir, base;
const portOpen = () => new Promise((r) => {
  const s = net.connect(base.port, base.hostname, () => { s.destroy(); r(true); }).on("error", () => r(false));
});
async function start() {
  if (await portOpen()) throw new Error("port already in use");
  stateDir ??= fs.mkdtempSync(`${process.env.STATE_ROOT ?? os.tmpdir()}/probe-state-`);
  const log = o.log ? fs.openSync(o.log, "a") : "ignore", spawned = now();
  child = spawn("sh", ["-c", `exec ${o.cmd}`],
    { detached: true, stdio: ["ignore", log, log], env: { ...process.env, STATE_DIR: stateDir } });
  await until("port open", portOpen, 15000);
  return { spawned, open: now() };
}
async function kill() {
  const c = child;
  child = undefined;
  process.kill(-c.pid, "SIGKILL"); // the process group this probe created
  await once(c, "exit");
}
process.on("exit", () => {
  try { if (child) process.kill(-child.pid, "SIGKILL"); } catch {}
  if (stateDir) fs.rmSync(stateDir, { recursive: true, force: true, maxRetries: 5 });
});
for (const s of ["SIGINT", "SIGTERM"]) process.on(s, () => process.exit(130));
function usage(pid = child?.pid ?? o.pid) { // summed over the process tree
  if (!pid) return { cpu: NaN, rss: NaN, peak: NaN };
  const read = (f) => fs.readFileSync(`/proc/${pid}/${f}`, "utf8");
  const stat = read("stat").split(") ").pop().split(" "), status = read("status");
  const mb = (k) => status.match(`${k}:\\s+(\\d+)`)[1] / 1024;
  const u = { cpu: (+stat[11] + +stat[12]) / 100, rss: mb("VmRSS"), peak: mb("VmHWM") };
  for (const k of childrenOf(pid)) for (const [key, v] of Object.entries(usage(k))) u[key] += v;
  return u;
}
function childrenOf(pid) {
  try { return fs.readFileSync(`/proc/${pid}/task/${pid}/children`, "utf8").split(" ").filter(Boolean); } catch { return []; }
}
function workerOf(clientPort) { // the server's child that holds the other end of a connection
  const port = `:${clientPort.toString(16).toUpperCase().padStart(4, "0")}`;
  const sockets = fs.readFileSync("/proc/net/tcp", "utf8").split("\n").map((line) => line.trim().split(/\s+/))
    .filter((fields) => fields[2]?.endsWith(port)).map((fields) => `socket:[${fields[9]}]`);
  const target = (link) => { try { return fs.readlinkSync(link); } catch {} };
  const holds = (pid) => fs.readdirSync(`/proc/${pid}/fd`).some((fd) => sockets.includes(target(`/proc/${pid}/fd/${fd}`)));
  const worker = childrenOf(child.pid).find(holds);
  if (!worker) throw new Error("no worker holds the connection");
  return +worker;
}

// ---- the ledger: the scripted model and its tool report here, so it outlives the server ----
async function ledger() {
  const l = { events: [], onEffect: (res) => res.end("ok"), url: (room) => `http://127.0.0.1:${o.ledger}/${room}` };
  l.of = (room, event) => l.events.filter((e) => e.room === room && e.event === event);
  const server = http.createServer((req, res) => {
    const u = new URL(req.url, "http://127.0.0.1");
    const e = { room: u.pathname.slice(1), t: now(), ...Object.fromEntries(u.searchParams) };
    l.events.push(e);
    e.event === "effect" ? l.onEffect(res) : res.end("ok");
  }).listen(+o.ledger, "127.0.0.1");
  await once(server, "listening");
  return l;
}

// ---- one tab ----
const TEXT_DELTAS = new Set(["text-delta", "TEXT_MESSAGE_CONTENT", "text_delta"]);
const userMessage = (text) => ({ id: randomUUID(), role: "user", parts: [{ type: "text", text }] });
class Tab {
  frames = 0; bytes = 0; chunks = 0; text = ""; idx = []; times = []; acked = new Set();
  static async open(room = randomUUID(), resume = false, origin = base.origin) {
    const t = new Tab();
    t.room = room; t.began = now();
    if (o.sse) return t;
    t.ws = new WebSocket(`${origin.replace("http", "ws")}${o.path}/${room}`, { perMessageDeflate: false });
    t.ws.on("message", (d) => t.receive(d)).on("error", () => {}).on("close", () => (t.closed = true));
    await once(t.ws, "open");
    if (resume) t.send({ type: "cf_agent_stream_resume_request" });
    return t;
  }
  send(x) { this.ws.send(JSON.stringify(x)); }
  ask(script, history = []) {
    const text = JSON.stringify({ ...script, ...(o.via === "sdk" && { via: "sdk" }) });
    const messages = [...history, userMessage(text)];
    this.id = randomUUID(); this.asked = now();
    if (o.sse) return this.post(messages, text);
    this.send({ type: "cf_agent_use_chat_request", id: this.id,
      init: { method: "POST", body: JSON.stringify({ messages, trigger: "submit-message" }) } });
    return this;
  }
  post(messages, text) {
    const [route, body] = o.vocabulary === "ag-ui"
      ? ["ag-ui", { threadId: this.room, runId: this.id, messages: [{ id: randomUUID(), role: "user", content: text }] }]
      : ["chat", { id: this.room, messages, trigger: "submit-message" }];
    let rest = "";
    http.request(`${base.origin}/api/chat/${route}`, { method: "POST" }, (res) => res.setEncoding("utf8").on("data", (data) => {
      const t = now(), lines = (rest + data).split("\n");
      rest = lines.pop();
      for (const line of lines) if (line.startsWith("data: {")) this.chunk(JSON.parse(line.slice(6)), t);
    }).on("end", () => (this.done = now()))).end(JSON.stringify(body));
    return this;
  }
  chunk(c, t) {
    this.chunks++;
    const event = c.assistantMessageEvent ?? c;
    // A delta may hold several tokens: a server is free to coalesce.
    if (TEXT_DELTAS.has(event.type)) this.text += event.delta;
    if (TEXT_DELTAS.has(event.type)) for (const w of event.delta.split(" ")) if (w) { this.idx.push(+w.slice(1)); this.times.push(t); }
    this.onChunk?.(c);
  }
  receive(data) {
    const t = now(), f = JSON.parse(data);
    this.frames++; this.bytes += data.length;
    if (o.trace) console.error(t.toFixed(0), String(data).slice(0, 260));
    if (f.type === "cf_agent_stream_resuming" && !this.acked.has(f.id)) {
      this.acked.add(f.id);
      this.send({ type: "cf_agent_stream_resume_ack", id: f.id });
    }
    if (f.type !== "cf_agent_use_chat_response") return;
    if (f.error) this.error = f.body;
    else if (f.body) this.chunk(JSON.parse(f.body), t);
    if (f.replayComplete) this.caughtUp ??= t;
    if (f.done) this.done = t;
  }
  exact(n) { return !this.error && this.text === expected(n); }
  async finish() { await until("done", () => this.done); this.close(); return this; }
  close() { this.ws?.terminate(); }
}
async function stored(room) {
  const messages = await (await fetch(`${base.origin}${o.path}/${room}/get-messages`)).json();
  const replies = messages.filter((m) => m.role === "assistant"), parts = replies.flatMap((m) => m.parts);
  return { replies: replies.length, parts, text: parts.map((p) => (p.type === "text" ? p.text : "")).join("") };
}
async function settle(room, n) { // the stored reply once it is complete, or as it stands after 6 s
  let s;
  for (let i = 0; i < 60 && !(s = await stored(room)).text.endsWith(`w${n - 1} `); i++) await sleep(100);
  return s;
}
const warm = async () => { for (let i = 0; i < 3; i++) await (await Tab.open()).ask({ tokens: 1000, rate: 0 }).finish(); };

async function openMany(count, open = () => Tab.open()) {
  const tabs = [];
  while (tabs.length < count) tabs.push(...await Promise.all(
    Array.from({ length: Math.min(25, count - tabs.length) }, (_, i) => open(tabs.length + i))));
  return tabs;
}

const modes = {
  async *flat() {
    const n = +o.tokens || 10000;
    await warm();
    for (let r = 0; r < o.runs; r++) {
      const t = await Tab.open(), u = usage();
      await t.ask({ tokens: n, rate: 0 }).finish();
      yield { tokens: n, chunksPerS: (t.chunks * 1000) / (t.done - t.asked), tokensPerS: (n * 1000) / (t.done - t.asked),
        firstTokenMs: t.times[0] - t.asked, cpuPer1k: ((usage().cpu - u.cpu) * 1000) / n, exact: t.exact(n) };
    }
  },
  async *ttft() {
    await warm();
    for (let r = 0; r < o.runs; r++) {
      const t = await Tab.open(), connectMs = now() - t.began, out = { connectMs };
      for (const key of ["firstTurnMs", "secondTurnMs"]) {
        await sleep(30);
        t.times = []; t.idx = []; t.text = ""; t.done = undefined;
        t.ask({ tokens: 3, rate: 50 });
        await until("done", () => t.done);
        out[key] = t.times[0] - t.asked;
        out.exact = (out.exact ?? true) && t.exact(3);
      }
      t.close();
      yield out;
    }
  },
  async *load() { // one run per invocation, so that RSS is that of a fresh server
    const n = +o.tokens || 250, step = 1000 / o.rate;
    await warm();
    const idle = usage();
    const senders = await openMany(+o.conns);
    // With --watch, what is measured is a second tab of each conversation, on that server.
    const tabs = o.watch ? await openMany(senders.length, (i) => Tab.open(senders[i].room, false, o.watch)) : senders;
    const u = usage(), provider = usage(o.provider), self = process.cpuUsage(), t0 = now();
    const giveUp = o.patience ? t0 + +o.ramp + n * step + +o.patience : Infinity;
    for (const [i, t] of tabs.entries()) { // starts are spread over --ramp ms
      const wait = t0 + (i * o.ramp) / tabs.length - now();
      if (wait > 1) await sleep(wait);
      t.asked = senders[i].ask({ tokens: n, rate: +o.rate }).asked;
    }
    while (left() > 4000 && now() < giveUp && !tabs.every((t) => t.done || t.closed)) await sleep(20);
    if (o.patience && !tabs.every((t) => t.done || t.closed)) return yield { gaveUp: 1, exact: true };
    const wall = (now() - t0) / 1000, v = usage(), { user, system } = process.cpuUsage(self);
    const lag = tabs.flatMap((t) => t.times.map((x, k) => x - t.asked - t.idx[k] * step));
    const drift = tabs.flatMap((t) => t.times.map((x, k) => x - t.times[0] - t.idx[k] * step));
    const [w0, w1] = [t0 + +o.ramp + 500, t0 + n * step - 500]; // every conversation is due to be streaming
    const steady = tabs.reduce((a, t) => a + t.times.filter((x) => x >= w0 && x < w1).length, 0);
    yield { conns: tabs.length, tokens: n, exact: tabs.filter((t, i) => t.exact(n) && expected(n).startsWith(senders[i].text)).length, delivered: lag.length, wall,
      tokensPerS: lag.length / wall, tokensPerChunk: lag.length / tabs.reduce((a, t) => a + t.chunks, 0),
      firstP99: pct(tabs.map((t) => t.times[0] - t.asked), 0.99), steadyTokensPerS: (steady * 1000) / (w1 - w0),
      lagP50: pct(lag, 0.5), lagP99: pct(lag, 0.99),
      driftP50: pct(drift, 0.5), driftP99: pct(drift, 0.99), cpuPer1k: ((v.cpu - u.cpu) * 1000) / lag.length,
      serverCores: (v.cpu - u.cpu) / wall, probeCores: (user + system) / 1e6 / wall,
      providerCores: (usage(o.provider).cpu - provider.cpu) / wall, idleRssMb: idle.rss, peakRssMb: v.peak };
  },
  async *join() {
    const n = +o.tokens || 1000;
    await warm();
    const owner = (await Tab.open()).ask({ tokens: n, rate: 0, holdMs: 50000 });
    await until("all tokens", () => owner.idx.length >= n);
    await sleep(300);
    for (let r = 0; r < o.runs; r++) {
      const t = await Tab.open(owner.room, true);
      await until("replayComplete", () => t.caughtUp);
      yield { tokens: n, ms: t.caughtUp - t.began, frames: t.frames, bytes: t.bytes, exact: t.exact(n) && owner.exact(n) };
      t.close();
      await sleep(100);
    }
    owner.send({ type: "cf_agent_chat_request_cancel", id: owner.id });
    await sleep(50);
  },
  async *kill() {
    const n = +o.tokens || o.rate * 2, l = await ledger();
    for (let r = 0; r < o.runs; r++) {
      const a = await Tab.open(), room = a.room;
      a.ask({ tokens: n, rate: +o.rate, report: l.url(room) });
      await until("mid-stream", () => a.idx.length >= n * 0.3);
      await sleep(Math.random() * (n / o.rate) * 300);
      await kill();
      await until("socket closed", () => a.closed);
      const seen = a.idx.length, up = await start(), out = { seen };
      const again = () => l.of(room, "model")[1];
      if (o["no-client"]) { // nothing but a TCP connect touches the server until the model reports
        out.unattended = await until("", again, left() - 10000).then(() => true, () => false);
        out.waitedMs = now() - up.spawned;
        if (out.unattended) await sleep((n / o.rate) * 1000);
      }
      const b = await Tab.open(room, true);
      await until("continuation", again, 10000);
      const from = +again().from;
      Object.assign(out, { recovered: from, lost: Math.max(0, seen - from), portOpenMs: up.open - up.spawned, modelCalledMs: again().t - up.spawned });
      if (!out.unattended) {
        await until("last token", () => b.idx.includes(n - 1), 10000);
        out.exact = b.exact(n) && a.exact(seen);
        const first = b.times[b.idx.findIndex((i) => i >= from)];
        Object.assign(out, { restartToTokenMs: first - up.spawned, portToTokenMs: first - up.open });
      }
      const s = await settle(room, n);
      b.close();
      yield { ...out, finalOk: s.text === expected(n), replies: s.replies };
    }
  },
  async *replace() { // SIGKILL the worker that streams, and leave the rest to its supervisor
    const n = +o.tokens || o.rate * 2, l = await ledger();
    for (let r = 0; r < o.runs; r++) {
      await sleep(3000); // for the supervisor's spare to be ready
      const a = await Tab.open(), room = a.room;
      a.ask({ tokens: n, rate: +o.rate, report: l.url(room) });
      await until("mid-stream", () => a.idx.length >= n * 0.3);
      const worker = workerOf(a.ws._socket.localPort), killed = now();
      process.kill(worker, "SIGKILL");
      await until("socket closed", () => a.closed);
      const b = await Tab.open(room, true);
      await until("last token", () => b.idx.includes(n - 1), 15000);
      const from = +l.of(room, "model")[1].from, first = b.times[b.idx.findIndex((i) => i >= from)];
      const s = await settle(room, n);
      b.close();
      yield { killToTokenMs: first - killed, lost: Math.max(0, a.idx.length - from),
        exact: b.exact(n) && a.exact(a.idx.length), finalOk: s.text === expected(n) };
    }
  },
  async *tool() { // --at mid: effect done, tool not returned; returned: just after it returns; seen: client saw the result
    const n = 25, l = await ledger();
    for (let r = 0; r < o.runs; r++) {
      const a = await Tab.open(), room = a.room;
      let killed, sawResult = false;
      const fire = () => (killed ??= kill());
      l.onEffect = (res) => {
        if (killed || o.at === "seen") res.end("ok");
        else if (o.at === "mid") setTimeout(fire, 100);
        else setTimeout(() => res.end("ok", fire), 100);
      };
      a.onChunk = (c) => { if (c.type === "tool-output-available") { sawResult = true; if (o.at === "seen") fire(); } };
      a.ask({ tokens: n, rate: 50, report: l.url(room), tool: { retry: !!o.retry } });
      await until("kill point", () => !!killed, 10000);
      await killed;
      await start();
      const b = await Tab.open(room, true), s = await settle(room, n);
      b.close();
      yield { at: o.at, retry: !!o.retry, sawResult, effects: l.of(room, "effect").length, finalOk: s.text === expected(n),
        toolParts: s.parts.filter((p) => p.toolCallId).map((p) => p.state + (p.errorText ? `: ${p.errorText}` : "")) };
    }
  },
  async *viewers() { // --conns tabs watch one stream
    const n = +o.tokens || 150, step = 1000 / o.rate;
    await warm();
    const owner = await Tab.open(), tabs = await openMany(+o.conns, () => Tab.open(owner.room)), u = usage();
    await sleep(300);
    owner.ask({ tokens: n, rate: +o.rate });
    await until("done", () => tabs.every((t) => t.done || t.closed));
    const lag = tabs.flatMap((t) => t.times.map((x, k) => x - owner.asked - t.idx[k] * step)), v = usage();
    yield { conns: tabs.length, exact: tabs.filter((t) => t.exact(n)).length, lagP99: pct(lag, 0.99),
      cpuPer1k: ((v.cpu - u.cpu) * 1000) / lag.length, peakRssMb: v.peak };
  },
  async *idle() { // --conns sockets, each in its own conversation
    await warm();
    const u = usage(), t0 = now(), tabs = await openMany(+o.conns), connectMs = (now() - t0) / tabs.length, v = usage();
    await sleep(3000);
    const t = await (await Tab.open()).ask({ tokens: 3, rate: 50 }).finish();
    yield { conns: tabs.length, connectMs, kbEach: ((v.rss - u.rss) * 1024) / tabs.length, idleCores: (usage().cpu - v.cpu) / 3,
      firstTokenMs: t.times[0] - t.asked, exact: t.exact(3) && tabs.every((tab) => !tab.closed) };
  },
  async *history() { // a turn in a chat of --conns messages
    await warm();
    const t = await Tab.open(), history = Array.from({ length: +o.conns }, (_, i) => userMessage(`Message ${i}. ${"Some words. ".repeat(15)}`));
    t.send({ type: "cf_agent_chat_messages", messages: history });
    const list = async () => (await fetch(`${base.origin}${o.path}/${t.room}/get-messages`)).json();
    await until("the history", async () => (await list()).length === history.length || (await sleep(100)));
    for (let r = 0; r < o.runs; r++) {
      Object.assign(t, { times: [], idx: [], text: "", done: undefined }).ask({ tokens: 2000, rate: 0 }, await list());
      await until("done", () => t.done);
      yield { firstTokenMs: t.times[0] - t.asked, turnMs: t.done - t.asked, exact: t.exact(2000) };
      await sleep(300);
    }
  },
  async *recover() { // --conns unfinished turns at start-up
    const l = await ledger(), tabs = await openMany(+o.conns);
    for (const t of tabs) t.ask({ tokens: 20, rate: 0, holdMs: 600000, report: l.url(t.room) });
    await until("all tokens", () => tabs.every((t) => t.exact(20)));
    await kill();
    const up = await start();
    await until("every turn", () => l.events.length === 2 * tabs.length);
    yield { conns: tabs.length, portToAllMs: l.events.at(-1).t - up.open, peakRssMb: usage().peak,
      exact: l.events.slice(tabs.length).every((e) => +e.from === 20) };
  },
  async *calls() { // one step of --conns tool calls, each returning --bytes
    await warm();
    for (let r = 0; r < o.runs; r++) {
      const t = await Tab.open();
      let results = 0;
      t.onChunk = (c) => { results += c.type === "tool-output-available" && c.output.length === +o.bytes; };
      await t.ask({ tokens: 3, rate: 0, calls: +o.conns, bytes: +o.bytes }).finish();
      yield { turnMs: t.done - t.asked, peakRssMb: usage().peak, exact: t.exact(3) && results === +o.conns };
    }
  },
  async *startup() {
    for (let r = 0; r < o.runs; r++) {
      await kill();
      const up = await start(), t = await (await Tab.open()).ask({ tokens: 3, rate: 0 }).finish();
      yield { portOpenMs: up.open - up.spawned, firstTokenMs: t.times[0] - up.spawned, exact: t.exact(3) };
    }
  },
};

if (!modes[mode] || !o.url || (["kill", "replace", "tool", "recover", "startup"].includes(mode) && !o.cmd)) {
  console.error(`usage: probe.mjs ${Object.keys(modes).join("|")} --url URL [--cmd CMD] (modes that restart the server need --cmd)`);
  process.exit(2);
}
base = new URL(o.url);
setTimeout(() => { print({ mode, error: "time budget spent" }); process.exit(1); }, left());
if (o.cmd) await start();
const rows = [];
try {
  for await (const row of modes[mode]()) { rows.push(row); print({ mode, via: o.via, ...row }); }
} catch (e) { print({ mode, error: e.message }); process.exitCode = 1; }
if (rows.length > 1) print({ mode, via: o.via, runs: rows.length, median: Object.fromEntries(Object.keys(rows[0])
  .filter((k) => typeof rows[0][k] === "number").map((k) => [k, pct(rows.map((r) => r[k]), 0.5)])) });
if (child) await kill();
process.exit();
