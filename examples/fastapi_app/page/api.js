// Requests to the server. Perdure's routes are all under API, and the login cookie goes with each.

export const API = "/chat/api/support";

/** The server said no, so trying again will not help. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function call(method, path, body, signal) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body), signal });
  if (response.status >= 500) throw new Error("The server is unavailable.");
  if (response.ok) return response;
  const { error, detail } = await response.json();
  throw new Refusal(response.status, error ?? (typeof detail === "string" ? detail : "That is not valid."));
}

export async function get(path, query = {}, signal) {
  const response = await call("GET", `${path}?${new URLSearchParams(query)}`, undefined, signal);
  return response.json();
}

/** The AI SDK chunks of a reply. It throws if the stream breaks before its end. */
export async function* chunks(response) {
  if (response.status === 204) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The reply was cut.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
