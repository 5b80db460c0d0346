import { usePerdureChat } from "perdure-react";
import { host } from "./server.js";
import { Thread } from "./Thread.jsx";

/** The AI SDK's `useChat`, with the history, resuming and a durable stop added. */
export function AiSdkChat({ conversation }) {
  const chat = usePerdureChat({ api: `http://${host}/api/chat/chat`, id: conversation });
  return (
    <Thread
      messages={chat.messages}
      busy={chat.status === "submitted" || chat.status === "streaming"}
      reconnecting={chat.connection === "reconnecting"}
      error={chat.error}
      onSend={(text) => chat.sendMessage({ text })}
      onStop={chat.stop}
    />
  );
}
