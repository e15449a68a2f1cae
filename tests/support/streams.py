"""Tools, chunks and bodies for tests."""

import json

import httpx2

from toolwire import ChatToolwire


def schema(name, required=(), **properties):
    described = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required)}
    return {
        "type": "function",
        "function": {"name": name, "description": f"{name}.", "parameters": parameters},
    }


TOOLS = [
    schema("book", ["room"], room="string", nights="integer"),
    schema("cancel", ["room"], room="string"),
    schema("rooms"),
    schema("search", filter="object"),
]


def delta(finish=None, **fields):
    choice = {"index": 0, "delta": fields, "finish_reason": finish}
    return {
        "id": "r",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "served",
        "choices": [choice],
    }


def entry(index=None, id=None, name=None, arguments=None, **fields):
    function = {
        key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None
    }
    whole = {"index": index, "id": id, "function": function, **fields}
    return {key: value for key, value in whole.items() if value is not None}


def part(*args, **fields):
    """A chunk with one entry of `tool_calls`."""
    return delta(tool_calls=[entry(*args, **fields)])


def text_reply(text):
    return [delta(role="assistant", content=text), delta("stop")]


def call_reply(name, arguments, finish="tool_calls"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return [part(0, "c1", name, ""), part(0, arguments=text), delta(finish)]


def events(chunks, done=True):
    lines = [f"data: {json.dumps(chunk)}\n\n" for chunk in chunks] + ["data: [DONE]\n\n"] * done
    return "".join(lines).encode()


def made(reply):
    """The runnable calls of a `Reply` or a message."""
    calls = reply.tool_calls
    return [
        (call["name"], call["args"]) if isinstance(call, dict) else (call.name, call.args) for call in calls
    ]


def mock_client(*replies, requests=None):
    """An HTTP client that answers with each reply in turn: chunks, a body or a response."""
    waiting = list(replies)

    def answer(request):
        if requests is not None:
            requests.append(request)
        reply = waiting.pop(0) if len(waiting) > 1 else waiting[0]
        if isinstance(reply, httpx2.Response):
            return reply
        body = events(reply) if isinstance(reply, list) else reply
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body)

    return httpx2.Client(transport=httpx2.MockTransport(answer))


def mock_model(*replies, requests=None, **settings):
    defaults = {"model": "m", "max_retries": 0} | (
        {} if "provider" in settings else {"base_url": "http://mock.test/v1"}
    )
    return ChatToolwire(http_client=mock_client(*replies, requests=requests), **defaults | settings)
