// A streamed tool loop with Vercel's AI SDK. Its telemetry is off unless an integration is registered.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { jsonSchema, stepCountIs, streamText, tool } from "ai";

globalThis.AI_SDK_LOG_WARNINGS = false;
const [api, baseURL] = process.argv.slice(2);
const settings = { baseURL, apiKey: "none" };
const model = api === "messages" ? createAnthropic(settings)("m") : createOpenAI(settings)[api]("m");
const rooms = [];
const book = tool({
  inputSchema: jsonSchema({ type: "object", properties: { room: { type: "string" } }, required: ["room"] }),
  execute: ({ room }) => rooms.push(room),
});
const result = streamText({
  model,
  prompt: "Go",
  tools: { book },
  stopWhen: stepCountIs(3),
  providerOptions: { openai: { store: false } },
});
const text = await result.text;
console.log(JSON.stringify({ rooms, text }));
