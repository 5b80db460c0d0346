import { useAgentChat } from "@cloudflare/ai-chat/react";
import { useAgent } from "agents/react";
import { host } from "./server.js";
import { Thread } from "./Thread.jsx";

/** The hook loads the history, resumes and reconnects by itself. */
export function AgentChat({ conversation }) {
  const agent = useAgent({ host, agent: "chat", name: conversation, minReconnectionDelay: 200 });
  const { messages, sendMessage, stop, isStreaming, error } = useAgentChat({ agent });
  return (
    <Thread messages={messages} busy={isStreaming} error={error} onSend={(text) => sendMessage({ text })} onStop={stop} />
  );
}
