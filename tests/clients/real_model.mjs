// useAgentChat asks a real model, and the server is killed in the middle of the answer.

import assert from "node:assert/strict";

import { ask, eventually, runAll, settings } from "./harness.mjs";
import { agree, clients } from "./tabs.mjs";

async function answer(kill) {
  const place = { url: settings.url, agent: "real", conversation: "chat", tools: [] };
  const tab = await clients.useAgentChat.open(place);
  tab.send(settings.question);
  await eventually(() => assert(tab.text().length > 60));
  let shown;
  await kill(() => (shown = tab.text()));
  const messages = await agree([tab], () => ask("stored", place.agent, place.conversation, "ui"));
  return { shown, messages };
}

await runAll({ answer }, async (whileDown) => {
  await ask("kill");
  whileDown();
  await ask("start");
});
