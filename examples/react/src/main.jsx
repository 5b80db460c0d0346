import { Suspense } from "react";
import { createRoot } from "react-dom/client";
import { AgentChat } from "./AgentChat.jsx";
import { AiSdkChat } from "./AiSdkChat.jsx";
import { serverIsUp } from "./server.js";
import { TanStackChat } from "./TanStackChat.jsx";

const CLIENTS = {
  agents: ["useAgentChat", AgentChat],
  "ai-sdk": ["AI SDK useChat", AiSdkChat],
  tanstack: ["TanStack useChat", TanStackChat],
};
const asked = new URLSearchParams(location.search).get("client");
const client = Object.hasOwn(CLIENTS, asked) ? asked : "agents";
const Chat = CLIENTS[client][1];

const root = createRoot(document.getElementById("root"));
root.render(<p role="status">Waiting for the server…</p>);
await serverIsUp();
root.render(
  <>
    <nav>
      {Object.entries(CLIENTS).map(([name, [label]]) => (
        <a key={name} href={`?client=${name}`} aria-current={name === client ? "page" : undefined}>
          {label}
        </a>
      ))}
      <button onClick={() => fetch("/kill", { method: "POST" })}>Kill the server</button>
    </nav>
    <Suspense>
      <Chat conversation={client} />
    </Suspense>
  </>,
);
