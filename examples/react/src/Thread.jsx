import { useLayoutEffect, useRef } from "react";

// The AI SDK calls a part's text `text`, and TanStack calls it `content`.
const textOf = ({ parts }) => parts.map((part) => (part.type === "text" ? (part.text ?? part.content) : "")).join("");

export function Thread({ messages, busy, reconnecting, error, onSend, onStop }) {
  const list = useRef();
  const follows = useRef(true);
  const lastTop = useRef(0);
  useLayoutEffect(() => {
    if (follows.current) list.current.scrollTop = list.current.scrollHeight;
  });

  /** Follow the newest message, unless the reader has scrolled up. */
  function scrolled({ target: { scrollTop, scrollHeight, clientHeight } }) {
    if (scrollHeight - scrollTop - clientHeight < 8) follows.current = true;
    else if (scrollTop < lastTop.current) follows.current = false;
    lastTop.current = scrollTop;
  }

  function submit(event) {
    event.preventDefault();
    const text = event.target.elements.text.value.trim();
    if (!text) return;
    follows.current = true;
    onSend(text);
    event.target.reset();
  }
  return (
    <>
      <main ref={list} onScroll={scrolled} aria-busy={busy}>
        {messages.map((message) => (
          <p key={message.id} className={message.role}>
            {textOf(message)}
          </p>
        ))}
        {error && <p role="alert">{error.message}</p>}
      </main>
      {reconnecting && <p role="status">Reconnecting…</p>}
      <form onSubmit={submit}>
        <input name="text" aria-label="Message" placeholder="Say anything" autoComplete="off" />
        {busy && (
          <button type="button" onClick={() => onStop()}>
            Stop
          </button>
        )}
        <button>Send</button>
      </form>
    </>
  );
}
