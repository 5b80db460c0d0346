// The server's HTTP routes. A request that meets a restart is made again, so that no click is lost.

const TRIES = 60;
const PAUSE_MS = 250;
const CONVERSATIONS = "/api/demo/conversations";

async function request(method, path, body) {
  const options = { method, headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  for (let tries = 0; tries < TRIES; tries++) {
    const answer = await attempt(path, options);
    if (answer?.ok) return answer.body;
    if (answer) throw new Error(answer.body?.error ?? "The server refused that.");
    await new Promise((wake) => setTimeout(wake, PAUSE_MS));
  }
  throw new Error("The server cannot be reached. Is `perdure demo` still running?");
}

/** Undefined if the server is away. */
async function attempt(path, options) {
  try {
    const response = await fetch(path, options);
    if (response.status === 503) return undefined;
    return { ok: response.ok, body: response.status === 204 ? undefined : await response.json() };
  } catch (error) {
    if (error instanceof TypeError) return undefined;
    return { ok: false };
  }
}

const one = (name) => `${CONVERSATIONS}/${encodeURIComponent(name)}`;

export const pid = () => request("GET", "/pid");
export const turns = (name) => request("GET", `/turns?chat=${encodeURIComponent(name)}`);
export const list = (limit) => request("GET", `${CONVERSATIONS}?limit=${limit}`);
export const history = (name) => request("GET", `${one(name)}/messages?limit=1000`);
export const rename = (name, title) => request("PATCH", one(name), { title });
export const remove = (name) => request("DELETE", one(name));
export const fork = (name, copy, at) => request("POST", `${one(name)}/fork`, { name: copy, at });
export const switchTo = (name, messageId, version) => request("POST", `${one(name)}/switch`, { messageId, version });

/** Never made again, as that would kill the next process too. */
export const kill = () => fetch("/kill", { method: "POST" });
