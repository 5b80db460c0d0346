// TanStack's client, through the bridge, against the recovery harness of `perdure demo`.

import assert from "node:assert/strict";

import { ask, eventually, runAll, settings } from "./harness.mjs";
import { agree, clients } from "./tabs.mjs";

const { url } = settings;
const agent = "tan-stack-agent";

async function watch(session, start, kill) {
  const status = async () => (await fetch(`${url}/status?session=${session}`)).json();
  await fetch(`${url}/start?session=${session}`, { method: "POST", body: JSON.stringify(start) });
  await eventually(async () => assert((await status()).bufferedChars > 60));
  const tab = await clients.bridge.open({ url, agent, conversation: session });
  await eventually(() => assert(tab.text().length > 60));
  const replayed = { ...tab.bridge.counts, text: tab.text() };
  await eventually(() => assert(tab.text().length > replayed.text.length));
  const live = { ...tab.bridge.counts, text: tab.text() };
  await kill();
  await eventually(async () => assert.equal((await status()).assistantCount, 1));
  await agree([tab], () => ask("stored", agent, session, "tanstack"));
  return { replayed, live, end: { ...tab.bridge.counts, text: tab.text() }, status: await status() };
}

const cases = Object.entries(settings.sessions).map(([name, start]) => [name, (kill) => watch(name, start, kill)]);
await runAll(Object.fromEntries(cases), () => fetch(`${url}/kill`, { method: "POST" }).catch(() => {}));
