import { useChat } from "@tanstack/ai-react";
import { PerdureBridge } from "perdure-tanstack-bridge";
import { useMemo } from "react";
import { host } from "./server.js";
import { Thread } from "./Thread.jsx";

/** With `live`, the bridge brings the history and any reply in progress, and reconnects by itself. */
export function TanStackChat({ conversation }) {
  const bridge = useMemo(() => new PerdureBridge(`ws://${host}/agents/chat-ag-ui/${conversation}`), [conversation]);
  const { messages, sendMessage, isLoading, sessionGenerating, error } = useChat({
    connection: bridge,
    threadId: conversation,
    live: true,
  });
  return (
    <Thread
      messages={messages}
      busy={isLoading || sessionGenerating}
      error={error}
      onSend={sendMessage}
      onStop={() => bridge.stop()}
    />
  );
}
