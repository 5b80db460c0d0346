// The scenarios. Each runs once for each client, in a conversation of its own. agents.py has the replies.

import assert from "node:assert/strict";
import { existsSync, writeFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

import { ask, eventually, plain, runAll, settings, shows } from "./harness.mjs";
import { agree, clients } from "./tabs.mjs";

const FIRST = "Here is the first.";
const FILLER = "after more words than a continuation holds back while it looks for a fresh start of the answer";
const SECOND = `${FIRST} And then, ${FILLER}, the second.`;
const STORY = `${SECOND} The end.`;

const textOf = ({ parts }) => parts.map((part) => (part.type === "text" ? (part.text ?? part.content) : "")).join("");
const texts = (messages) => messages.map((message) => textOf(message).trim());
const onScreen = (tab) => [...texts(tab.messages()), ...(tab.queued?.() ?? []).map(({ text }) => text)].filter(Boolean);

class Scene {
  #tabs = [];

  constructor(client, conversation, kill) {
    Object.assign(this, { client, conversation, kill, agent: client.vocabulary });
  }

  get api() {
    return `${settings.url}/api/${this.agent}`;
  }

  async open(options) {
    const { agent, conversation } = this;
    const tab = await this.client.open({ url: settings.url, agent, conversation, ...options });
    this.#tabs.push(tab);
    return tab;
  }

  /** Send a message from a new tab, and wait until it shows `text`. */
  async begin(message, text, options) {
    const tab = await this.open(options);
    tab.send(message);
    await shows(tab, text);
    return tab;
  }

  /** As `begin`, with a second tab that has the same on screen. */
  async beginInTwo(message, text) {
    const early = this.client.watches && (await this.open());
    const tabs = [await this.begin(message, text), early || (await this.open())];
    await shows(tabs[1], text);
    return tabs;
  }

  release(...gates) {
    for (const gate of gates) writeFileSync(`${settings.gates}/${this.conversation}.${gate}`, "");
  }

  stored(format = this.client.format) {
    return ask("stored", this.agent, this.conversation, format);
  }

  ended() {
    return eventually(async () => assert.equal((await this.stored("ui")).at(-1).role, "assistant"));
  }

  async ends(tabs, text, failure) {
    for (const tab of tabs) await shows(tab, text);
    return agree(tabs, () => this.stored(), failure);
  }

  /** Let the story run on from its first hold, checking what is on screen while it still streams. */
  async finishStory(tabs, before = "") {
    for (const tab of tabs) await shows(tab, before + FIRST);
    this.release("first");
    await this.finishFromSecond(tabs, before);
  }

  /** A continuation does not stop at the first hold again. */
  async finishFromSecond(tabs, before) {
    for (const tab of tabs) await shows(tab, before + SECOND);
    this.release("second");
    await this.ends(tabs, before + STORY);
  }

  async calls() {
    const parts = (await this.stored("ui")).flatMap((message) => message.parts);
    return parts.filter((part) => part.toolCallId).map(({ state, output }) => (output ? [state, output] : [state]));
  }

  async texts() {
    return texts(await this.stored("ui"));
  }

  close() {
    for (const tab of this.#tabs) tab.close();
  }
}

/** The first tab sends a message, and all come to hold the history with its reply. */
async function say(scene, tabs, message) {
  const count = (await scene.stored("ui")).length;
  tabs[0].send(message);
  await eventually(async () => assert.equal((await scene.stored("ui")).length, count + 2));
  await agree(tabs, () => scene.stored());
}

/** A socket on which nothing moves, in either direction, for its first half second. Its frames then come apart. */
class SlowToGreet extends WebSocket {
  #gate = sleep(500);
  #sent = this.#gate;
  send(data) {
    this.#sent = this.#sent.then(() => super.send(data)).then(() => sleep(60));
  }
  addEventListener(type, listener) {
    super.addEventListener(type, type === "message" ? (event) => this.#gate.then(() => listener(event)) : listener);
  }
}

const asked = (tab) => eventually(() => assert(tab.asked() && !tab.busy(), "no approval is asked for"));

async function decide(scene, tabs, approved) {
  await asked(tabs[0]);
  tabs[0].decide(approved);
  await scene.finishStory(tabs, "Paying. ");
  assert.deepEqual(await scene.calls(), [approved ? ["output-available", { paid: 5 }] : ["output-denied"]]);
}

/** A `fetch` that holds a resume back, on its way to the `server` or to the `page`, until `release()`. */
function slowToResume(towards) {
  const held = Promise.withResolvers();
  const released = Promise.withResolvers();
  function hold(signal) {
    held.resolve();
    const aborted = new Promise((resolve) => signal.addEventListener("abort", resolve));
    return Promise.race([released.promise, aborted]).then(() => signal.throwIfAborted());
  }
  async function slowFetch(url, init) {
    if (init?.method !== "GET") return fetch(url, init);
    if (towards === "server") return hold(init.signal).then(() => fetch(url, init));
    const response = await fetch(url, init);
    const replay = await response.bytes();
    await hold(init.signal);
    return new Response(replay, response);
  }
  async function release() {
    released.resolve();
    await sleep(1000); // so that a replay which does harm has done it
  }
  return { fetch: slowFetch, held: held.promise, release };
}

const LONGER_THAN_FIRST_REFUSAL = 3500;

/** One tab asks and is at work on the call. Of the others, one was open before if its client watches. */
async function locateInThreeTabs(scene) {
  const runs = [];
  const answers = {};
  const named = (name) => ({ locates: () => new Promise((resolve) => (runs.push(name), (answers[name] = resolve))) });
  const early = scene.client.watches && (await scene.open(named("early")));
  const asker = await scene.begin("locate", "Locating.", named("asker"));
  await eventually(() => assert.deepEqual(runs, ["asker"]));
  const tabs = [asker, early || (await scene.open(named("early"))), await scene.open(named("late"))];
  return { runs, tabs, answer: (name) => answers[name]() };
}

async function decideWithLateProbes(scene, approved) {
  const other = await scene.begin("pay", "Paying.");
  await asked(other);
  other.close();
  await decide(scene, await Promise.all([scene.open({ late: true }), scene.open({ late: true })]), approved);
}

/** A socket's list shows the reply before its run is offered. Until then the tab is not busy, and has nothing to stop. */
async function stopAfterAReload(scene, options) {
  (await scene.begin("story", FIRST)).close();
  const tab = await scene.open(options);
  await shows(tab, FIRST);
  await eventually(() => assert(tab.busy()));
  await tab.stop();
  await scene.ended();
  await scene.ends([tab], FIRST);
}

async function replaced(scene, tabs, before = "") {
  for (const tab of tabs) await shows(tab, `${before}A new second.`);
  scene.release("second");
  await scene.ends(tabs, `${before}A new second. The end.`);
}

/** The reply ends in a tool's result, which `useChat` sends back by itself. It must not go on doing so. */
async function restsAfterTool(scene, tab, text) {
  await scene.ended();
  for (const each of [tab, await scene.open()]) {
    await scene.ends([each], text);
    await sleep(1000);
    // The resume at mounting and the send may each bring the reply, and each is then followed by one more request.
    assert((each.requests?.() ?? 0) <= 4, `it keeps sending: ${each.requests?.()} requests`);
  }
  tab.send("hello");
  await scene.ends([tab], "Hello there.");
}

async function runQueued(scene, tabs) {
  scene.release("first", "second");
  for (const tab of tabs) {
    await shows(tab, "Now the third.");
    const earlier = await scene.stored();
    const { comparable = plain } = tab;
    await eventually(() => assert.deepEqual(comparable(tab.messages().slice(0, -1)), comparable(earlier)));
  }
  scene.release("third");
  await scene.ends(tabs, "Now the third. Done.");
  assert.deepEqual(await scene.texts(), ["story", STORY, "next", "Now the third. Done."]);
}

const scenarios = {
  async "two plain turns"(scene) {
    const tab = await scene.begin("hello", "Hello there.");
    await scene.ends([tab], "Hello there.");
    tab.send("story");
    await scene.finishStory([tab]);
    assert.deepEqual(await scene.texts(), ["hello", "Hello there.", "story", STORY]);
  },

  async "turns that bring no list"(scene) {
    const tabs = [await scene.open(), await scene.open()];
    await say(scene, tabs, "hello");
    const before = tabs.map(({ link }) => link.frames.length);
    for (const message of ["count", "count", "count"]) await say(scene, tabs, message);
    const [asker, watcher] = tabs.map(({ link }, index) => link.frames.slice(before[index]));
    const resent = asker.filter((frame) => frame.includes("Hello there."));
    if (resent[0]?.includes("cf_agent_message_updated")) resent.shift(); // a reply's stored form follows its end
    assert.deepEqual(resent, []);
    assert.equal(watcher.filter((frame) => frame.includes("cf_agent_chat_messages")).length, 3);
    await say(scene, tabs.toReversed(), "count");
    await say(scene, tabs, "count");
    tabs[0].send("pay");
    await decide(scene, tabs, true);
  },

  async "a send that crosses a list"(scene) {
    const tabs = [await scene.open(), await scene.open()];
    await say(scene, tabs, "hello");
    await say(scene, tabs, "count");
    tabs[0].link.held = [];
    tabs[1].chat().setMessages((messages) => messages);
    await eventually(() => assert(tabs[0].link.held.some((frame) => frame.includes("cf_agent_chat_messages"))));
    await say(scene, tabs, "count");
  },

  async "a send from onFinish after a reload"(scene) {
    (await scene.begin("story", FIRST)).close();
    const unsent = [];
    const tab = await scene.open({ onFinish: () => unsent.splice(0).forEach(tab.send) });
    await shows(tab, FIRST);
    await eventually(() => assert.equal(tab.chat().status, "streaming"));
    unsent.push("count");
    scene.release("first", "second");
    await eventually(async () => assert.equal((await scene.stored()).length, 4));
    await agree([tab], () => scene.stored());
  },

  async "only the last messages"(scene) {
    const whole = await scene.open();
    for (let turn = 0; turn < 4; turn++) await say(scene, [whole], "count");
    const tab = await scene.open({ limit: 4 });
    const showsLast = (count) => agree([tab], async () => (await scene.stored()).slice(-count));
    await showsLast(4);
    tab.send("hello");
    await shows(tab, "Hello there.");
    await showsLast(tab.link ? 5 : 6); // a socket's list has the question as its fourth message
    assert.equal((await scene.stored()).length, 10);
    if (tab.setLimit) {
      tab.setLimit(8);
      await showsLast(8);
      return;
    }
    const kept = (await scene.stored()).slice(0, -1);
    tab.chat().setMessages((messages) => messages.slice(0, -1));
    await agree([whole], () => kept);
    tab.chat().setMessages(kept.slice(-8));
    await sleep(300);
    await showsLast(8);
    assert.deepEqual(await scene.stored(), kept);
  },

  async "a reload mid-stream"(scene) {
    (await scene.begin("tool", `Checking. ${FIRST}`)).close();
    const tab = await scene.open();
    await scene.finishStory([tab], "Checking. ");
  },

  async "a reload after the end"(scene) {
    (await scene.begin("tool", `Checking. ${FIRST}`)).close();
    scene.release("first", "second");
    await scene.ended();
    await scene.ends([await scene.open()], `Checking. ${STORY}`);
  },

  async "a late probe"(scene) {
    (await scene.begin("story", FIRST)).close();
    const tab = await scene.open({ late: true });
    await shows(tab, FIRST);
    await sleep(1500);
    await scene.finishStory([tab]);
  },

  async "two tabs"(scene) {
    await scene.finishStory(await scene.beginInTwo("story", FIRST));
  },

  async "a kill and a continuation"(scene) {
    const tabs = await scene.beginInTwo("tool", `Checking. ${FIRST}`);
    await scene.kill();
    await scene.finishFromSecond(tabs, "Checking. ");
  },

  async "a kill and an end before the client is back"(scene) {
    const tabs = await scene.beginInTwo("story", FIRST);
    scene.release("second");
    await scene.kill();
    await scene.ends(tabs, STORY);
  },

  async "a kill and a replacement"(scene) {
    const tabs = await scene.beginInTwo("replace", "An old first.");
    await scene.kill();
    await replaced(scene, tabs);
  },

  async "a stall and a replacement"(scene) {
    scene.agent = `impatient-${scene.agent}`;
    const tabs = await scene.beginInTwo("stall", "Checking. An old start.");
    scene.release("retry");
    await replaced(scene, tabs, "Checking. ");
  },

  async "a stop"(scene) {
    const tabs = await scene.beginInTwo("story", FIRST);
    await (tabs[0].client ?? tabs[0]).stop();
    await scene.ended();
    await scene.ends(tabs, FIRST);
  },

  "a stop after a reload": (scene) => stopAfterAReload(scene),

  "a stop while a probe is late": (scene) => stopAfterAReload(scene, { late: true }),

  async "a stop during a tool"(scene) {
    const tab = await scene.begin("linger", "Waiting.");
    await eventually(() => assert.match(JSON.stringify(tab.messages().at(-1)), /linger/));
    await tab.stop();
    await scene.ended();
    assert.deepEqual(await scene.calls(), [["output-error"]]);
    if (!tab.client) return restsAfterTool(scene, tab, "Waiting.");
    // TanStack's copy of this call differs from the stored one, as the documented limits say.
    await eventually(() => assert(!tab.busy() && !tab.error()));
    tab.send("hello");
    await shows(tab, "Hello there.");
  },

  async "no text after a tool"(scene) {
    await restsAfterTool(scene, await scene.begin("mute", "Checking."), "Checking.");
  },

  async "a catch-up from an answered message"(scene) {
    const tab = await scene.begin("hello", "Hello there.");
    await scene.ends([tab], "Hello there.");
    tab.send("next");
    scene.release("third");
    const before = await scene.ends([tab], "Now the third. Done.");
    tab.agent.setMessages(before.slice(0, 1));
    await tab.agent.runAgent();
    assert.deepEqual(await scene.ends([tab], "Now the third. Done."), before);
  },

  async "a tool call"(scene) {
    await scene.finishStory([await scene.begin("tool", `Checking. ${FIRST}`)], "Checking. ");
    assert.deepEqual(await scene.calls(), [["output-available", { degrees: 21 }]]);
  },

  async "a client-side tool"(scene) {
    await scene.finishStory([await scene.begin("locate", `Locating. ${FIRST}`)], "Locating. ");
    assert.deepEqual(await scene.calls(), [["output-available", { city: "Oslo" }]]);
  },

  async "a client-side tool after a reload"(scene) {
    const first = await scene.begin("locate", "Locating.", { locates: false });
    await scene.ended();
    first.close();
    await sleep(500);
    let runs = 0;
    await scene.finishStory([await scene.open({ locates: () => sleep(400).then(() => runs++) })], "Locating. ");
    assert.equal(runs, 1);
  },

  async "an approval"(scene) {
    const watchers = scene.client.watches ? [await scene.open()] : [];
    await decide(scene, [await scene.begin("pay", "Paying."), ...watchers], true);
  },

  async "a denial"(scene) {
    await decide(scene, [await scene.begin("pay", "Paying.")], false);
  },

  async "an approval after a kill and a reload"(scene) {
    const first = await scene.begin("pay", "Paying.");
    await asked(first);
    first.close();
    await scene.kill();
    await decide(scene, [await scene.open()], true);
  },

  "an approval while a probe is late": (scene) => decideWithLateProbes(scene, true),

  "a denial while a probe is late": (scene) => decideWithLateProbes(scene, false),

  async "a client-side tool in two tabs"(scene) {
    const { runs, tabs, answer } = await locateInThreeTabs(scene);
    await sleep(LONGER_THAN_FIRST_REFUSAL);
    answer("asker");
    await scene.finishStory(tabs, "Locating. ");
    assert.deepEqual(runs, ["asker"]);
  },

  async "a client-side tool whose tab goes"(scene) {
    const { runs, tabs, answer } = await locateInThreeTabs(scene);
    tabs[0].close();
    await eventually(() => assert.equal(runs.length, 2));
    await sleep(LONGER_THAN_FIRST_REFUSAL);
    answer(runs[1]);
    await scene.finishStory(tabs.slice(1), "Locating. ");
    assert.equal(runs.length, 2);
  },

  async "a client-side tool, and then a reload"(scene) {
    (await scene.begin("locate", `Locating. ${FIRST}`)).close();
    let runs = 0;
    await scene.finishStory([await scene.open({ locates: async () => runs++ })], "Locating. ");
    assert.equal(runs, 0);
  },

  async "an approval just after a client-side tool's answer"(scene) {
    let tab;
    class DecidesBehindItsSecondProbe extends WebSocket {
      #probes = 0;
      send(data) {
        super.send(data);
        if (data.includes("stream_resume_request") && ++this.#probes === 2) setTimeout(() => tab.decide(true), 10);
      }
    }
    tab = await scene.open({ Socket: DecidesBehindItsSecondProbe });
    tab.send("pay-and-locate");
    await scene.finishStory([tab], "Both. ");
  },

  async "an approval before the socket is greeted"(scene) {
    const first = await scene.begin("pay", "Paying.");
    await asked(first);
    first.close();
    const tab = await scene.open({ Socket: SlowToGreet });
    await eventually(() => assert(tab.asked()));
    tab.decide(true);
    await scene.finishStory([tab], "Paying. ");
  },

  async "an approval before a resume is answered"(scene) {
    const first = await scene.begin("pay", "Paying.");
    await asked(first);
    first.close();
    const link = slowToResume("page");
    const tab = await scene.open({ fetch: link.fetch });
    await link.held;
    await decide(scene, [tab], true);
    await link.release();
    await scene.ends([tab], `Paying. ${STORY}`);
  },

  async "a send before a resume is answered"(scene) {
    const link = slowToResume("server");
    let runs = 0;
    const tab = await scene.open({ fetch: link.fetch, locates: async () => runs++ });
    await link.held;
    tab.send("pay-and-locate");
    await asked(tab);
    await link.release();
    await asked(tab);
    tab.decide(true);
    await scene.finishStory([tab], "Both. ");
    assert.equal(runs, 1);
  },

  async "an approval that never arrived is asked for again"(scene) {
    const tab = await scene.begin("pay", "Paying.");
    await asked(tab);
    await scene.kill(() => tab.decide(true));
    await eventually(() => assert(tab.asked() && !tab.error()));
    await decide(scene, [tab], true);
  },

  async "an approval while the server is down"(scene) {
    const tabs = await scene.beginInTwo("pay", "Paying.");
    await asked(tabs[0]);
    await scene.kill(() => tabs[0].decide(true));
    await scene.finishStory(scene.client.watches ? tabs : tabs.slice(0, 1), "Paying. ");
  },

  async "a send while the server is down"(scene) {
    const tab = await scene.begin("hello", "Hello there.");
    await scene.ends([tab], "Hello there.");
    await scene.kill(() => tab.send("story"));
    await scene.finishStory([tab]);
  },

  async "a kill after an approval"(scene) {
    const tab = await scene.begin("pay", "Paying.");
    await asked(tab);
    tab.decide(true);
    await shows(tab, `Paying. ${FIRST}`);
    await scene.kill();
    await scene.finishFromSecond([tab], "Paying. ");
  },

  async "a kill after an approval, and an end before the client is back"(scene) {
    const tab = await scene.begin("pay", "Paying.");
    await asked(tab);
    tab.decide(true);
    await shows(tab, `Paying. ${FIRST}`);
    scene.release("second");
    await scene.kill();
    await scene.ends([tab], `Paying. ${STORY}`);
  },

  async "an approval beside a client-side tool"(scene) {
    const tab = await scene.begin("pay-and-locate", "Both.");
    await asked(tab);
    tab.decide(true);
    await scene.finishStory([tab], "Both. ");
  },

  async "a failure"(scene) {
    const tabs = await scene.beginInTwo("fail", FIRST);
    scene.release("first");
    await scene.ends(tabs, FIRST, /the provider said no/);
  },

  async "a failure while away"(scene) {
    (await scene.begin("fail", FIRST)).close();
    scene.release("first");
    await scene.ended();
    await scene.ends([await scene.open()], FIRST, /the provider said no/);
  },

  async "the wrong vocabulary"(scene) {
    scene.agent = scene.agent === "ai-sdk" ? "ag-ui" : "ai-sdk";
    const tab = await scene.open();
    tab.send("hello");
    await eventually(() => assert.match(tab.error() ?? "", new RegExp(`speaks the '${scene.agent}' vocabulary`)));
    assert.deepEqual(await scene.stored("ui"), []);
  },

  async "a regenerate"(scene) {
    const tab = await scene.open();
    tab.send("count");
    await eventually(() => assert.match(tab.text(), /^Reply .*\.$/));
    const old = tab.text();
    await scene.ends([tab], old);
    void (tab.client?.reload() ?? tab.chat().regenerate());
    await eventually(() => assert(tab.text().endsWith(".") && tab.text() !== old));
    assert.equal((await scene.ends([tab], tab.text())).length, 2);
  },

  async "an edit"(scene) {
    const tab = await scene.begin("hello", "Hello there.");
    const [{ id }] = await scene.ends([tab], "Hello there.");
    void tab.chat().sendMessage({ text: "story", messageId: id });
    await scene.finishStory([tab]);
    assert.deepEqual(await scene.texts(), ["story", STORY]);
  },

  async "a clear"(scene) {
    const tabs = await scene.beginInTwo("story", FIRST);
    tabs[0].chat().clearHistory();
    assert.deepEqual(await scene.ends(tabs, ""), []);
    tabs[1].send("hello");
    assert.equal((await scene.ends(tabs, "Hello there.")).length, 2);
  },

  async "a queued send"(scene) {
    const tabs = await scene.beginInTwo("story", FIRST);
    tabs[0].send("next");
    await eventually(() => assert(tabs[0].client || tabs[1].messages().length === 3));
    await runQueued(scene, tabs);
  },

  async "a queued send from another tab"(scene) {
    const tabs = await scene.beginInTwo("story", FIRST);
    tabs[1].send("next");
    await eventually(async () => assert.deepEqual(await scene.texts(), ["story", "next"]));
    await runQueued(scene, tabs);
  },

  async "a return during a later turn"(scene) {
    const [tab, other] = await scene.beginInTwo("story", FIRST);
    tab.client.unsubscribe();
    await scene.finishStory([other]);
    other.send("next");
    await shows(other, "Now the third.");
    tab.client.subscribe();
    await shows(tab, "Now the third.");
    scene.release("third");
    await eventually(() => assert.equal(tab.bridge.counts.acks, 2, "it never asked how its own run ended"));
    await scene.ends([tab, other], "Now the third. Done.");
  },

  async "a refused message"(scene) {
    const tab = await scene.open();
    void tab.client.sendMessage({ content: "hello", id: "x".repeat(300) });
    await eventually(() => assert.match(tab.error() ?? "", /message id must be 1 to 256/));
    await eventually(() => assert(!tab.busy()));
    tab.bridge.enqueue(" ");
    assert.equal(tab.queued().length, 1);
    await eventually(() => assert(tab.errors.some(({ message }) => message.includes("is blank"))));
    assert.deepEqual(tab.queued(), []);
  },

  async "an output with forbidden keys"(scene) {
    const tab = await scene.begin("scrape", "Scraped. Done.");
    for (const each of [tab, await scene.open()]) {
      await shows(each, "Scraped. Done.");
      await eventually(() => assert(!each.busy() && !each.error()));
      assert.match(JSON.stringify(each.messages()), /__proto__.*one.*constructor.*prototype.*two/);
    }
    assert.match(JSON.stringify(await scene.calls()), /"__proto__":.*"prototype":/);
  },

  async "a send during a reply, then a reload and a kill"(scene) {
    const first = await scene.begin("story", FIRST);
    first.bridge ? first.bridge.enqueue("next") : first.send("next");
    await eventually(async () => assert.deepEqual(await scene.texts(), ["story", "next"]));
    first.close();
    const tab = await scene.open();
    await eventually(() => assert.deepEqual(onScreen(tab), ["story", FIRST, "next"]));
    await scene.kill();
    await eventually(() => assert.deepEqual(onScreen(tab), ["story", SECOND, "next"]));
    await runQueued(scene, [tab]);
    assert.deepEqual(onScreen(tab), await scene.texts());
  },

  async "missed turns"(scene) {
    const [tab, other] = [await scene.begin("hello", "Hello there."), await scene.open()];
    for (const missed of [1, 3]) {
      for (let turn = 0; turn < missed; turn++) await other.chat().sendMessage({ text: "count" });
      await tab.chat().resumeStream();
      await agree([tab, other], () => scene.stored());
    }
    await other.chat().regenerate({ messageId: other.messages()[3].id });
    await tab.chat().resumeStream();
    assert.equal((await agree([tab, other], () => scene.stored())).length, 4);
  },

  /** Each answer is lost once, after the server has acted. A stream ends cleanly before its `finish`, or hangs. */
  async "a link that loses things"(scene) {
    const sent = new Map();
    const faults = ["end", "hang"];
    async function lossy(url, init) {
      const response = await fetch(url, init);
      const fault = url.includes("/stream") && faults.shift();
      const key = init.headers.get("idempotency-key");
      if (fault === "end") return new Response('data: {"type":"start","messageId":"cut"}\n\n');
      if (fault === "hang") return new Promise((_, reject) => init.signal.addEventListener("abort", reject));
      if (!key || sent.has(key)) return response;
      sent.set(key, JSON.parse(init.body).messages.map(({ parts }) => parts.length));
      await response.text();
      return new Response("<html>Bad Gateway</html>", { status: 502 });
    }
    const tab = await scene.open({ options: { fetch: lossy, silenceMs: 3000 } });
    const other = await scene.begin("story", FIRST);
    void tab.chat().resumeStream();
    await scene.finishStory([tab, other]);
    assert.deepEqual(faults, []);
    await tab.chat().sendMessage({ text: "count" });
    await tab.chat().regenerate();
    const [, , , reply] = await agree([tab], () => scene.stored());
    assert.deepEqual([...sent.values()], [[0, 1], [0, 1]], "only the new message is sent");
    const { about } = await (await fetch(`${scene.api}/conversations/${scene.conversation}/messages`)).json();
    assert.equal(about[reply.id].versions, 2);
  },

  async "a stop while the server is down"(scene) {
    const tab = await scene.begin("story", FIRST);
    tab.send("hello");
    await eventually(async () => assert.deepEqual(await scene.texts(), ["story", "hello"]));
    await scene.kill(() => (tab.stop(), tab.stop()));
    const messages = await scene.ends([tab], "Hello there.");
    assert(texts(messages)[1].startsWith(FIRST) && texts(messages)[1] !== STORY);
  },

  async "a stop at once"(scene) {
    const tab = await scene.open();
    const sending = tab.chat().sendMessage({ role: "user", parts: [{ type: "text", text: "story" }] });
    await tab.stop();
    await sending;
    assert.equal(texts(await agree([tab], () => scene.stored()))[0], "story");
  },

  async "callbacks come once"(scene) {
    const first = await scene.begin("note", `Noting. Locating. ${FIRST}`);
    const second = await scene.open();
    await scene.kill();
    await scene.finishFromSecond([first, second], "Noting. Locating. ");
    assert.deepEqual([first.told.data, second.told.data], [["noted"], ["noted"]]);
    assert.deepEqual([first.told.calls, second.told.calls], [["locate"], []]);
    assert.deepEqual(first.told.finishes.map(({ finishReason }) => finishReason), ["tool-calls", "stop"]);
    assert.deepEqual(first.told.errors, []);
  },

  async "a blank message"(scene) {
    const tab = await scene.open();
    await tab.chat().sendMessage({ text: " " });
    assert.deepEqual(await scene.ends([tab], "", /is blank/), []);
    assert.deepEqual(tab.told.errors.map(({ status, unsent }) => [status, textOf(unsent)]), [[400, " "]]);
    tab.send("hello");
    await scene.ends([tab], "Hello there.");
  },

  async "a repeated POST"(scene) {
    let repeats = 0;
    async function postTwice(url, init) {
      if (init.method !== "POST") return fetch(url, init);
      await (await fetch(url, init)).body.cancel();
      repeats++;
      return fetch(url, init);
    }
    await scene.finishStory([await scene.begin("story", FIRST, { fetch: postTwice })]);
    assert.deepEqual([repeats, await scene.texts()], [1, ["story", STORY]]);
  },

  /** A tab opens after each event of the model: inside reasoning, text and a call's input, and between them. */
  async "a new tab at every point"(scene) {
    const tabs = [await scene.open()];
    tabs[0].send("every-point");
    for (let point = 1; point <= 9; point++) {
      await eventually(() => assert(existsSync(`${settings.gates}/${scene.conversation}.${point}.reached`)));
      tabs.push(await scene.open());
      await eventually(() => assert(tabs.at(-1).busy()));
      await sleep(100);
      scene.release(point);
    }
    await scene.ends(tabs, "Look here. Mild.");
  },

  /** The link breaks after every event, and each delta is first cut down to one character. */
  async "a broken link at every cursor"(scene) {
    const cursors = [];
    async function oneEvent(url, init) {
      const response = await fetch(url, init);
      if (init.method !== "POST") return response;
      let [, before, id, data] = (await response.text()).match(/^([^]*?)^id: (.*)\ndata: (.*)$/m);
      const chunk = JSON.parse(data);
      if (chunk.delta) {
        id = id.replace(/\d+$/, (offset) => offset - chunk.delta.length + 1);
        chunk.delta = chunk.delta[0];
      }
      cursors.push(id);
      return new Response(`${before}id: ${id}\ndata: ${JSON.stringify(chunk)}\n\n`);
    }
    const tab = await scene.begin("every-part", "Look. Mild.", { fetch: oneEvent, retryMs: 0 });
    await scene.ends([tab], "Look. Mild.");
    const offsets = cursors.slice(2, -1).map((id) => Number(id.split(".")[2]));
    assert(offsets.length > 35);
    assert.deepEqual(offsets, offsets.map((_, index) => index + 1));
  },
};

// Loading blocks this process, so it must not happen during a scenario.
await Promise.all(settings.cases.map(([client]) => clients[client].load?.()));

const cases = settings.cases.map(([client, scenario], index) => [
  `${client}: ${scenario}`,
  async (kill) => {
    const scene = new Scene(clients[client], `chat-${index}`, kill);
    try {
      await scenarios[scenario](scene);
    } finally {
      scene.close();
    }
  },
]);
await runAll(Object.fromEntries(cases), async (whileDown) => {
  await ask("kill");
  await sleep(200);
  whileDown();
  await ask("start");
});
