"use client";

import { useChat } from "@ai-sdk/react";
import type { UseChatHelpers } from "@ai-sdk/react";
import type { UIMessage } from "ai";
import { useEffect, useMemo, useState } from "react";

import { type Connection, PerdureChat, type PerdureChatOptions } from "./chat";

export type { Connection, PerdureChatOptions };
export { Refusal } from "./link";

/** The AI SDK's `useChat`, on a Perdure conversation. */
export function usePerdureChat<M extends UIMessage = UIMessage>(
  options: PerdureChatOptions<M>,
): UseChatHelpers<M> & { connection: Connection } {
  const { api, id, limit } = options;
  // Each chat keeps the last options that were meant for it, since it may still be sending after `id` has changed.
  const { chat, latest } = useMemo(() => {
    const latest = { options };
    return { chat: new PerdureChat<M>(() => latest.options), latest };
  }, [api, id]);
  useEffect(() => void (latest.options = options));
  const [seen, setSeen] = useState<{ chat: object; connection: Connection }>();
  useEffect(() => chat.attach((connection) => setSeen({ chat, connection })), [chat, limit]);
  const helpers = useChat({ chat, experimental_throttle: options.throttleMs });
  return { ...helpers, connection: seen?.chat === chat ? seen.connection : "loading" };
}
