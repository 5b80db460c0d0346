import { Chat, useChat } from "@ai-sdk/react";
import { DefaultChatTransport } from "ai";
import { useEffect, useState } from "react";
import { host, serverIsUp } from "./server.js";
import { Thread } from "./Thread.jsx";

const api = `http://${host}/api/chat/chat`;
const transport = new DefaultChatTransport({ api });

/** This hook leaves three things to the app: loading the history, resuming a broken stream, and a durable stop. */
export function AiSdkChat({ conversation }) {
  const [history, setHistory] = useState();
  useEffect(() => {
    fetch(`http://${host}/agents/chat/${conversation}/get-messages`)
      .then((response) => response.json())
      .then(setHistory);
  }, [conversation]);
  return history && <Loaded conversation={conversation} history={history} />;
}

function createChat(conversation, history) {
  // A message with no reply may never have arrived. The server knows one that did by its id.
  const retry = () => (chat.lastMessage?.role === "user" ? chat.sendMessage() : chat.resumeStream());
  const chat = new Chat({
    id: conversation,
    messages: history,
    transport,
    // A TypeError is the browser's word for a broken link. Any other error is how the turn ended.
    onError: (error) => error instanceof TypeError && serverIsUp().then(retry),
  });
  return chat;
}

function Loaded({ conversation, history }) {
  const [chat] = useState(() => createChat(conversation, history));
  const { messages, sendMessage, status, error } = useChat({ chat, resume: true });
  const reconnecting = error instanceof TypeError;
  return (
    <Thread
      messages={messages}
      busy={status === "submitted" || status === "streaming" || reconnecting}
      error={reconnecting ? undefined : error}
      onSend={(text) => sendMessage({ text })}
      onStop={() => fetch(`${api}/${conversation}/stop`, { method: "POST" })}
    />
  );
}
