// The AI SDK calls a part's text `text`, and TanStack calls it `content`.
const textOf = ({ parts }) => parts.map((part) => (part.type === "text" ? (part.text ?? part.content) : "")).join("");

export function Thread({ messages, busy, error, onSend, onStop }) {
  function submit(event) {
    event.preventDefault();
    onSend(event.target.elements.text.value);
    event.target.reset();
  }
  return (
    <>
      <main aria-busy={busy}>
        {messages.map((message) => (
          <p key={message.id} className={message.role}>
            {textOf(message)}
          </p>
        ))}
        {error && <p role="alert">{error.message}</p>}
      </main>
      <form onSubmit={submit}>
        <input name="text" aria-label="Message" placeholder="Say anything, then reload or kill the server" required />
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
