import { execFileSync, spawn } from "node:child_process";
import { createServer } from "node:net";
import { fileURLToPath } from "node:url";
import { defineConfig } from "vite";

const port = await freePort(Number(process.env.PERDURE_PORT ?? 0));

/** With 0, any port that is free. */
function freePort(wanted) {
  return new Promise((resolve) => {
    const probe = createServer();
    probe.on("error", ({ code }) => quit(`Cannot use port ${wanted} (${code}). Change or unset PERDURE_PORT.`));
    probe.listen(wanted, "127.0.0.1", () => {
      const { port } = probe.address();
      probe.close(() => resolve(String(port)));
    });
  });
}

function quit(reason) {
  console.error(reason);
  process.exit(1);
}

/** Runs `perdure serve` beside the page, and starts it again after the page's button has killed it. */
function perdure() {
  return {
    name: "perdure",
    configureServer({ middlewares, config }) {
      const python = process.env.PYTHON ?? findPython(config.root);
      let server;
      const start = () => {
        const command = ["-m", "perdure.adapters", "serve", "agents:agents", "--port", port];
        server = spawn(python, command, { cwd: config.root, stdio: ["ignore", "inherit", "inherit"] });
        server.on("exit", (status, signal) => {
          if (signal === "SIGKILL") start();
          else if (status) quit("perdure serve has stopped, for the reason above.");
        });
      };
      start();
      process.on("exit", () => server.kill());
      middlewares.use("/kill", (request, response) => {
        if (request.method !== "POST" || request.headers["sec-fetch-site"] === "cross-site") response.statusCode = 403;
        else server.kill("SIGKILL");
        response.end(String(server.pid));
      });
    },
  };
}

/** A SIGKILL would end `uv run` and leave its child, so uv is asked only where Python is. */
function findPython(cwd) {
  const options = { cwd, encoding: "utf8", stdio: ["ignore", "pipe", "inherit"] };
  return execFileSync("uv", ["run", "python", "-c", "import sys; print(sys.executable)"], options).trim();
}

export default defineConfig({
  plugins: [perdure()],
  define: { PERDURE_HOST: JSON.stringify(`127.0.0.1:${port}`) },
  resolve: {
    alias: {
      "perdure-react": fileURLToPath(new URL("../../clients/react/index.ts", import.meta.url)),
      "perdure-tanstack-bridge": fileURLToPath(new URL("../../clients/tanstack-bridge/index.ts", import.meta.url)),
    },
    dedupe: ["@ai-sdk/react", "@tanstack/ai", "ai", "react"],
  },
});
