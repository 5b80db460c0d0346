// AIChatAgent as its docs show it: streamText with the OpenAI provider package, here against the benchmark's provider.
import { createOpenAI } from "@ai-sdk/openai";
import { AIChatAgent } from "@cloudflare/ai-chat";
import { routeAgentRequest } from "agents";
import { convertToModelMessages, streamText } from "ai";

const openai = createOpenAI({ apiKey: "benchmark", baseURL: "https://provider.test/v1" });

export class Chat extends AIChatAgent {
  chatRecovery = true;

  async onChatMessage(_onFinish, { abortSignal } = {}) {
    const messages = await convertToModelMessages(this.messages);
    return streamText({ model: openai.chat("benchmark"), messages, abortSignal }).toUIMessageStreamResponse();
  }
}

export default {
  fetch: async (req, env) => (await routeAgentRequest(req, env)) ?? new Response("not found", { status: 404 }),
};
