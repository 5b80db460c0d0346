// A reply as an AI SDK message, and how each chunk changes it.

export const textOf = (message) => message.parts.map((part) => (part.type === "text" ? part.text : "")).join("");

export function isRunning(part) {
  return part.preliminary || ["input-available", "approval-responded"].includes(part.state);
}

export function apply(reply, chunk) {
  const { parts } = reply;
  const [kind] = chunk.type.split("-");
  const lane = `${kind} ${chunk.id}`;
  const change = (members) => {
    const call = parts.findLast((part) => part.toolCallId === chunk.toolCallId);
    if (call) Object.assign(call, { preliminary: false }, members);
  };
  switch (chunk.type) {
    case "start-step":
      return parts.push({ type: "step-start" });
    case "reset-step":
      return parts.splice(parts.findLastIndex((part) => part.type === "step-start") + 1);
    case "text-start":
    case "reasoning-start":
      return parts.push({ type: kind, lane, text: "" });
    case "text-delta":
    case "reasoning-delta":
      return (parts.findLast((part) => part.lane === lane).text += chunk.delta);
    case "tool-input-start":
      return parts.push({ type: `tool-${chunk.toolName}`, toolCallId: chunk.toolCallId, state: "input-streaming" });
    case "tool-input-available":
      return change({ state: "input-available", input: chunk.input });
    case "tool-approval-request":
      return change({ state: "approval-requested" });
    case "tool-approval-response":
      return change({ state: "approval-responded" });
    case "tool-output-available":
      return change({ state: "output-available", output: chunk.output, preliminary: chunk.preliminary });
    case "tool-input-error":
    case "tool-output-error":
      return change({ state: "output-error", output: undefined });
    case "tool-output-denied":
      return change({ state: "output-denied" });
  }
}
