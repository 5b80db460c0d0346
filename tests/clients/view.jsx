export function View({ messages, status, error, sendMessage, stop }) {
  return (
    <main aria-busy={status === "submitted" || status === "streaming"}>
      {messages.map(({ id, parts }) => (
        <article key={id}>{parts.map((part) => (part.type === "text" ? part.text : ""))}</article>
      ))}
      {error && <p role="alert">{error.message}</p>}
      <form action={(form) => void sendMessage({ text: form.get("text") })}>
        <input name="text" aria-label="Message" />
      </form>
      <button onClick={() => stop()}>Stop</button>
    </main>
  );
}
