// Runs scenarios side by side, and talks to pytest in JSON lines: a question on stdout, its answer on stdin.

import assert from "node:assert/strict";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

export const settings = JSON.parse(process.argv[2]);

console.log = console.info = console.error;
process.on("unhandledRejection", (error) => console.error("unhandled:", error));

const waiting = [];
createInterface({ input: process.stdin }).on("line", (line) => waiting.shift()(JSON.parse(line)));

export function ask(question, ...args) {
  process.stdout.write(JSON.stringify([question, ...args]) + "\n");
  return new Promise((resolve) => waiting.push(resolve));
}

/** Retry `check` until it stops throwing. */
export async function eventually(check, seconds = settings.patience ?? 40) {
  const deadline = Date.now() + seconds * 1000;
  for (let pause = 20; ; pause = Math.min(pause * 1.5, 250)) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
    await sleep(pause);
  }
}

export const plain = (value) => JSON.parse(JSON.stringify(value));

export const shows = (tab, text) =>
  eventually(() => assert.equal(tab.text().trim(), text, `"${tab.text()}" is not "${text}" (${tab.error()})`));

/** Run each of `{name: async (kill) => result}`. `kill()` waits for all that are still running, then kills once. */
export async function runAll(cases, restart) {
  const running = new Set(Object.keys(cases));
  let arrivals = [];
  const review = async () => {
    if (arrivals.length === 0 || arrivals.length < running.size) return;
    const released = arrivals;
    arrivals = [];
    await restart(() => released.forEach(({ whileDown }) => whileDown?.()));
    released.forEach(({ resolve }) => resolve());
  };
  const kill = (whileDown) => new Promise((resolve) => (arrivals.push({ resolve, whileDown }), review()));
  await Promise.all(
    Object.entries(cases).map(async ([name, run]) => {
      const outcome = await run(kill).then(
        (result) => ({ result }),
        (error) => ({ error: `${error.stack}\n${error.cause ?? ""}` }),
      );
      await ask("report", name, outcome);
      running.delete(name);
      await review();
    }),
  );
  process.exit(0);
}
