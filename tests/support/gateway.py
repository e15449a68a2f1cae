"""A gateway on a real uvicorn, and the requests and replies of its three protocols."""

import json
import socket
import threading
from contextlib import contextmanager

import anthropic
import openai
import uvicorn

from tests.support.protocols import stream
from tests.support.server import Answer

PATHS = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}
SCHEMA = {"type": "object", "properties": {"room": {"type": "string"}}, "required": ["room"]}


@contextmanager
def serving(app):
    """The base URL of `app`, which runs in a thread."""
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=1)
    )
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    finally:
        server.should_exit = True


def minimal(api, **fields):
    history = {"input": "Go"} if api == "responses" else {"messages": [{"role": "user", "content": "Go"}]}
    return {"model": "asked-for", **history, **fields}


def offering(api):
    """The field that offers the tool `book`."""
    function = {"name": "book", "input_schema" if api == "messages" else "parameters": SCHEMA}
    shapes = {
        "chat": {"type": "function", "function": function},
        "responses": {"type": "function", **function},
    }
    return {"tools": [shapes.get(api, function)]}


def misbehaving(api):
    """A server's replies to one loop: nothing, a cut call, a leaked call, a broken stream, and the answer."""
    leak = '<tool_call>\n{"name": "book", "arguments": {"room": "/data/a"}}\n</tool_call>'
    cut = [("call", "c1", "book", '{"room": "/data')]
    bodies = [stream(api, []), stream(api, cut, cut=True), stream(api, [("text", leak)])]
    broken = Answer([stream(api, [("thinking", "Hm.", "signed"), *cut])[:-400]], broken=True)
    return [*(Answer([body]) for body in bodies), broken, Answer([stream(api, [("text", "Booked.")])])]


class SdkClient:
    """A conversation through OpenAI's or Anthropic's SDK, which sends each reply back as the SDK gave it."""

    def __init__(self, api, url, is_streamed, schema=SCHEMA):
        self.api, self.is_streamed, self.tools, self.schema = api, is_streamed, ["book"], schema
        settings = {"api_key": "callers-key", "max_retries": 0}
        self.sdk = (
            anthropic.Anthropic(base_url=url[:-3], **settings)
            if api == "messages"
            else openai.OpenAI(base_url=url, **settings)
        )
        self.history = [{"role": "user", "content": "Go"}]

    def ask(self):
        """The reply's text, and its calls as `(name, arguments)`. Each call is then answered."""
        return getattr(self, f"_{self.api}")()

    def _get(self, endpoint, final, **request):
        if not self.is_streamed:
            self.reply = endpoint.create(model="m", **request)
        else:
            with endpoint.stream(model="m", **request) as events:
                self.events = list(events)
                self.reply = final(self.events, events)
        return self.reply

    def _chat(self):
        tools = [
            {"type": "function", "function": {"name": name, "parameters": self.schema}} for name in self.tools
        ]
        reply = self._get(
            self.sdk.chat.completions,
            lambda _, s: s.current_completion_snapshot,
            messages=self.history,
            tools=tools,
        )
        message = reply.choices[0].message
        calls = message.tool_calls or []
        self.history += [
            message.model_dump(exclude_none=True),
            *({"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in calls),
        ]
        return message.content or "", [
            (call.function.name, json.loads(call.function.arguments)) for call in calls
        ]

    def _responses(self):
        tools = [{"type": "function", "name": name, "parameters": self.schema} for name in self.tools]
        reply = self._get(
            self.sdk.responses, lambda events, _: events[-1].response, input=self.history, tools=tools
        )
        calls = [item for item in reply.output if item.type == "function_call"]
        self.history += [item.model_dump(exclude_none=True, warnings=False) for item in reply.output]
        self.history += [
            {"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls
        ]
        return reply.output_text, [(call.name, json.loads(call.arguments)) for call in calls]

    def _messages(self):
        tools = [{"name": name, "input_schema": self.schema} for name in self.tools]
        reply = self._get(
            self.sdk.messages,
            lambda _, s: s.get_final_message(),
            messages=self.history,
            tools=tools,
            max_tokens=99,
        )
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
        self.history += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results or "More"},
        ]
        return "".join(block.text for block in reply.content if block.type == "text"), [
            (c.name, c.input) for c in calls
        ]
