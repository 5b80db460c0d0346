import { useChat } from "@tanstack/ai-react";
import { PerdureBridge } from "perdure-tanstack-bridge";
import { useMemo, useState } from "react";
import { host } from "./server.js";
import { Thread } from "./Thread.jsx";

/** With `live`, the bridge brings the history and any reply in progress, and reconnects by itself. */
export function TanStackChat({ conversation }) {
  const [queued, onQueued] = useState([]);
  const url = `ws://${host}/agents/chat-ag-ui/${conversation}`;
  const bridge = useMemo(() => new PerdureBridge(url, { onQueued, onError: console.warn }), [url]);
  const { messages, sendMessage, isLoading, sessionGenerating, error } = useChat({
    connection: bridge,
    threadId: conversation,
    live: true,
  });
  const busy = isLoading || sessionGenerating || queued.length > 0;
  const waiting = queued.map(({ id, text }) => ({ id, role: "user", parts: [{ type: "text", text }] }));
  return (
    <Thread
      messages={[...messages, ...waiting.filter(({ id }) => !messages.some((shown) => shown.id === id))]}
      busy={busy}
      error={error}
      onSend={(text) => (busy ? bridge.enqueue(text) : sendMessage(text))}
      onStop={() => bridge.stop()}
    />
  );
}
