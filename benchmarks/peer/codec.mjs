// Times the peer's recovery codec on a file of AI SDK chunks, one a line, and prints the result as JSON.
// Usage: node codec.mjs agents|agents-036 FILE
import fs from "node:fs";
import { registerHooks } from "node:module";

// agents/chat imports cloudflare:* modules that the codec never uses.
const stub = "data:text/javascript,export class DurableObject{};export class RpcTarget{};export class WorkerEntrypoint{};" +
  "export class EmailMessage{};export const env={},exports={},tracing={}";
registerHooks({ resolve: (s, c, next) => (s.startsWith("cloudflare:") ? { url: stub, shortCircuit: true } : next(s, c)) });

const [pkg, file] = process.argv.slice(2);
const { aiSdkRecoveryCodec: codec } = await import(`${pkg}/chat`);
const bodies = fs.readFileSync(file, "utf8").split("\n");

// The same method as benchmarks/rebuild.py: the median of 9 samples of at least 60 ms, after 300 ms of warm-up.
let partial;
function sample(ms) {
  const start = performance.now();
  let runs = 0;
  do { partial = codec.toRecoveryPartial(bodies); runs++; } while (performance.now() - start < ms);
  return (runs * bodies.length * 1000) / (performance.now() - start);
}
sample(300);
const rate = Array.from({ length: 9 }, () => sample(60)).sort((a, b) => a - b)[4];

console.log(JSON.stringify({
  rate,
  chars: partial.text.length,
  parts: partial.parts.filter((part) => part.type !== "step-start").length,
  settled: partial.parts.filter((part) => part.state === "output-available").length,
}));
