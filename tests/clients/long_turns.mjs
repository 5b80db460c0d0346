// Steering and sub-agents, as each client shows them. long_agents.py has the replies.

import assert from "node:assert/strict";
import { existsSync, readFileSync, writeFileSync } from "node:fs";

import { ask, eventually, runAll, settings, shows } from "./harness.mjs";
import { agree, clients } from "./tabs.mjs";

const STEERED = ["search", "Searching.", "shorter", "Read: search|Searching.|shorter"];

const partText = (part) => (part.type === "text" ? (part.text ?? part.content) : "");
const textOf = (message) => (message.parts?.map(partText).join("") ?? message.content ?? "").trim();
const dialogue = (messages) => messages.filter(({ role }) => role === "user" || role === "assistant").map(textOf);
const holds = (tab, text) => eventually(() => assert.match(JSON.stringify(tab.messages().slice(1)), text));
const asked = (tab) => eventually(() => assert(tab.asked() && !tab.busy(), "no approval is asked for"));

/** A function that gives what the tab has of a child's progress. AG-UI has that in custom events, not in messages. */
function progressIn(tab) {
  if (!tab.client && !tab.agent) return () => JSON.stringify(tab.messages());
  let latest = "";
  const note = (name, value) => void (latest = name === "perdure.preliminary-output" ? value.output.text : latest);
  tab.client?.updateOptions({ onCustomEvent: note });
  tab.agent?.subscribe({ onCustomEvent: ({ event }) => note(event.name, event.value) });
  return () => latest;
}

/** TanStack keeps a call's metadata from a snapshot and not from events, so a tab may have it or not. */
function withoutCallMetadata(tab) {
  const strip = ({ metadata, ...part }) => (part.type === "tool-call" ? part : { ...part, metadata });
  return tab.client ? { ...tab, comparable: (messages) => tab.comparable(messages).map(strip) } : tab;
}

function sceneOf(client, conversation, kill, tabs) {
  const agent = client.vocabulary;
  const file = (name) => `${settings.gates}/${conversation}.${name}`;
  const stored = (format = client.format) => ask("stored", agent, conversation, format);
  return {
    client,
    conversation,
    kill,
    stored,
    release: (gate) => writeFileSync(file(gate), ""),
    payments: () => (existsSync(file("payments")) ? readFileSync(file("payments"), "utf8") : ""),
    async open() {
      tabs.push(await client.open({ url: settings.url, agent, conversation }));
      return tabs.at(-1);
    },
    async ends(open, text) {
      for (const tab of open) await shows(tab, text);
      await agree(open.map(withoutCallMetadata), stored);
    },
  };
}

async function searching(scene) {
  const tab = await scene.open();
  tab.send("search");
  await shows(tab, "Searching.");
  return tab;
}

/** Once the second message is stored, let the step end. It must stand between the two replies, also after a reload. */
async function steered(scene, tabs) {
  await eventually(async () => assert(dialogue(await scene.stored("ui")).includes("shorter")));
  scene.release("search");
  await scene.ends(tabs, STEERED.at(-1));
  await eventually(async () => assert.deepEqual(dialogue(await scene.stored("ui")), STEERED));
  const reloaded = await scene.open();
  await scene.ends([reloaded], STEERED.at(-1));
  for (const tab of [...tabs, reloaded]) assert.deepEqual(dialogue(tab.messages()), STEERED);
}

async function askedByAChild(scene, child) {
  const tab = await scene.open();
  tab.send(`${child} ${scene.conversation}`);
  await asked(tab);
  await holds(tab, /"(tool-)?pay"/);
  assert.equal(scene.payments(), "");
  return tab;
}

/** The parent's model is told the child's answer, and nothing of the call that was relayed. */
async function decide(scene, tab, approved) {
  tab.decide(approved);
  await scene.ends([tab], `Asking. Told: ['It is ${approved ? "paid" : "refused"}.']`);
  assert.equal(scene.payments(), approved ? "paid\n" : "");
}

const scenarios = {
  async "steering from the same tab"(scene) {
    const watchers = scene.client.watches ? [await scene.open()] : [];
    const tab = await searching(scene);
    tab.bridge ? tab.bridge.enqueue("shorter") : tab.send("shorter");
    await steered(scene, [tab, ...watchers]);
  },

  async "steering from elsewhere"(scene) {
    const tab = await searching(scene);
    const other = await clients[scene.client.vocabulary === "ag-ui" ? "bridge" : "useAgentChat"].open({
      url: settings.url,
      agent: scene.client.vocabulary,
      conversation: scene.conversation,
    });
    try {
      await shows(other, "Searching.");
      other.bridge ? other.bridge.enqueue("shorter") : other.send("shorter");
      await steered(scene, scene.client.watches ? [tab] : []);
      await eventually(() => assert(!tab.busy() && !tab.error()));
      assert.deepEqual(dialogue(tab.messages()), STEERED.slice(0, Math.max(2, dialogue(tab.messages()).length)));
    } finally {
      other.close();
    }
  },

  async "a child's progress, and then a kill"(scene) {
    const tabs = scene.client.watches ? [await scene.open(), await scene.open()] : [await scene.open()];
    const progress = tabs.map(progressIn);
    tabs[0].send(`reader ${scene.conversation}`);
    for (const shown of progress) await eventually(() => assert.match(shown(), /Owls hunt first\./));
    scene.release("first");
    for (const shown of progress) await eventually(() => assert.match(shown(), /first\. Bats hunt second\./));
    assert(tabs.every((tab) => tab.busy()) && !progress.some((shown) => shown().includes("Both fly")));
    await scene.kill();
    await scene.ends(tabs, "Asking. Told: ['Owls hunt first. Bats hunt second. Both fly.']");
  },

  "a child's approval": async (scene) => decide(scene, await askedByAChild(scene, "payer"), true),

  "a child's denial": async (scene) => decide(scene, await askedByAChild(scene, "payer"), false),

  async "a grandchild's approval after a kill and a reload"(scene) {
    (await askedByAChild(scene, "manager")).close();
    await scene.kill();
    const tab = await scene.open();
    await asked(tab);
    await decide(scene, tab, true);
  },
};

// Loading blocks this process, so it must not happen during a scenario.
await Promise.all(settings.cases.map(([client]) => clients[client].load?.()));

const cases = settings.cases.map(([client, scenario], index) => [
  `${client}: ${scenario}`,
  async (kill) => {
    const tabs = [];
    try {
      await scenarios[scenario](sceneOf(clients[client], `chat-${index}`, kill, tabs));
    } finally {
      for (const tab of tabs) tab.close();
    }
  },
]);
await runAll(Object.fromEntries(cases), async () => {
  await ask("kill");
  await ask("start");
});
