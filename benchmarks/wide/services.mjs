// What the wide cases need beside the server, both on loopback:
//   provider PORT             the three provider APIs, following the probe's script, one event a write
//   delay PORT TARGET MS      a TCP proxy that holds each request back, as a distant database would
import http from "node:http";
import net from "node:net";

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const named = (event) => `event: ${event.type}\ndata: ${JSON.stringify(event)}\n\n`;
const chat = (delta, finish_reason = null) => `data: ${JSON.stringify({ id: "chatcmpl-1", object: "chat.completion.chunk",
  created: 1, model: "m", choices: [{ index: 0, delta, finish_reason }] })}\n\n`;
const response = (status) => ({ id: "resp_1", status, output: [], usage: { input_tokens: 1, output_tokens: 1 } });

const APIS = {
  "/v1/chat/completions": [chat({ role: "assistant" }), (content) => chat({ content }), `${chat({}, "stop")}data: [DONE]\n\n`],
  "/v1/responses": [
    named({ type: "response.created", sequence_number: 0, response: response("in_progress") }),
    (delta, i) => named({ type: "response.output_text.delta", sequence_number: i + 1, item_id: "msg_1", output_index: 0, content_index: 0, delta }),
    named({ type: "response.completed", sequence_number: 1e9, response: response("completed") }),
  ],
  "/v1/messages": [
    named({ type: "message_start", message: { id: "msg_1", usage: { input_tokens: 1, output_tokens: 1 } } }) +
      named({ type: "content_block_start", index: 0, content_block: { type: "text", text: "" } }),
    (text) => named({ type: "content_block_delta", index: 0, delta: { type: "text_delta", text } }),
    [{ type: "content_block_stop", index: 0 }, { type: "message_delta", delta: { stop_reason: "end_turn" }, usage: { output_tokens: 1 } },
      { type: "message_stop" }].map(named).join(""),
  ],
};

async function answer(request, reply) {
  let body = "";
  for await (const part of request) body += part;
  const [, tokens, rate] = body.match(/.*tokens\\":(\d+),\\"rate\\":(\d+)/s).map(Number);
  const [head, delta, tail] = APIS[request.url.split("?")[0]], began = performance.now();
  reply.writeHead(200, { "content-type": "text/event-stream" }).write(head);
  for (let i = 0; i < tokens && !reply.destroyed; i++) {
    const wait = rate ? began + (i * 1000) / rate - performance.now() : 0;
    if (wait > 0) await sleep(wait);
    reply.write(delta(`w${i} `, i));
  }
  reply.end(tail);
}

function delay(client, target, ms) {
  const server = net.connect({ port: target, host: "127.0.0.1", noDelay: true });
  client.on("data", (data) => setTimeout(() => server.write(data), ms));
  server.pipe(client);
  for (const [one, other] of [[client, server], [server, client]]) one.on("error", () => {}).on("close", () => other.destroy());
}

const [role, port, target, ms] = process.argv.slice(2);
const server = role === "provider" ? http.createServer(answer) : net.createServer({ noDelay: true }, (client) => delay(client, +target, +ms));
server.listen(+port, "127.0.0.1", 4096, () => console.log("ready"));
