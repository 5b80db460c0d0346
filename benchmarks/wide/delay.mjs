// `delay.mjs PORT TARGET MS`: a TCP proxy on loopback that holds each request back, as a distant database would.
import net from "node:net";

const [port, target, ms] = process.argv.slice(2).map(Number);

function delay(client) {
  const server = net.connect({ port: target, host: "127.0.0.1", noDelay: true });
  client.on("data", (data) => setTimeout(() => server.write(data), ms));
  server.pipe(client);
  client.on("error", () => {}).on("close", () => server.destroy());
  server.on("error", () => {}).on("close", () => client.destroy());
}

net.createServer({ noDelay: true }, delay).listen(port, "127.0.0.1", () => console.log("ready"));
