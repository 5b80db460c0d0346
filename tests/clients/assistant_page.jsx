import * as ui from "@assistant-ui/react";
import { useAISDKRuntime } from "@assistant-ui/react-ai-sdk";
import { usePerdureChat } from "perdure-react";
import { createRoot } from "react-dom/client";

const id = new URLSearchParams(location.search).get("id");
const Text = ({ text }) => text;

const Message = () => (
  <ui.MessagePrimitive.Root>
    <article>
      <ui.MessagePrimitive.Parts components={{ Text }} />
    </article>
    <ui.ActionBarPrimitive.Edit>Edit</ui.ActionBarPrimitive.Edit>
    <ui.ActionBarPrimitive.Reload>Again</ui.ActionBarPrimitive.Reload>
  </ui.MessagePrimitive.Root>
);

const EditComposer = () => (
  <ui.ComposerPrimitive.Root>
    <ui.ComposerPrimitive.Input aria-label="New text" />
  </ui.ComposerPrimitive.Root>
);

function Page() {
  const chat = usePerdureChat({ api: "/api/guarded/chat", id, headers: { authorization: "Bearer token" } });
  return (
    <ui.AssistantRuntimeProvider runtime={useAISDKRuntime(chat)}>
      <main aria-busy={chat.status === "submitted" || chat.status === "streaming"}>
        <ui.ThreadPrimitive.Messages components={{ Message, EditComposer }} />
        {chat.error && <p role="alert">{chat.error.message}</p>}
        <ui.ComposerPrimitive.Root>
          <ui.ComposerPrimitive.Input aria-label="Message" />
          <ui.ComposerPrimitive.Cancel>Stop</ui.ComposerPrimitive.Cancel>
        </ui.ComposerPrimitive.Root>
      </main>
    </ui.AssistantRuntimeProvider>
  );
}

createRoot(document.getElementById("root")).render(<Page />);
