"""Replies in each of the three protocols, written from their documentation and not with toolwire's code.

A reply is a list of parts: `("text", "Hi")`, `("thinking", "Hm", "signature")`,
`("call", "id", "name", "{}")`, or `("own", {...})` for an item of the server's own tools.
"""

import json
import zlib
from contextlib import suppress

import httpx2

from tests.support import ollama
from tests.support.streams import delta, mock_model, part

APIS = ["chat", "responses", "messages"]


def pieces(text, size=4):
    return [text[at : at + size] for at in range(0, len(text), size)]


def chat_events(parts, cut=False, model="served"):
    chunks, calls = [], 0
    for kind, *values in parts:
        if kind == "call":
            chunks += [part(calls, *values[:2], ""), *(part(calls, arguments=p) for p in pieces(values[2]))]
            calls += 1
        elif kind != "own":
            field = "content" if kind == "text" else "reasoning_content"
            chunks += [delta(**{field: piece}) for piece in pieces(values[0])]
    last = delta("length" if cut else "tool_calls" if calls else "stop")
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
    return [{**chunk, "model": model} for chunk in [*chunks, {**last, "usage": usage}]]


def _block(kind, *values):
    """A block of Messages as it starts, its deltas, and the block when it is whole."""
    if kind == "text":
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces(values[0])]
        return {"type": "text", "text": ""}, deltas, lambda: {"type": "text", "text": values[0]}
    if kind == "thinking":
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(values[0])]
        deltas.append({"type": "signature_delta", "signature": values[1]})
        start = {"type": "thinking", "thinking": "", "signature": ""}
        return start, deltas, lambda: {**start, "thinking": values[0], "signature": values[1]}
    if kind == "own":
        return values[0], [], lambda: values[0]
    start = {"type": "tool_use", "id": values[0], "name": values[1], "input": {}}
    deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces(values[2])]
    return start, deltas, lambda: {**start, "input": json.loads(values[2])}


def _message(parts, cut, model):
    has_calls = any(kind == "call" for kind, *_ in parts)
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": model,
        "stop_reason": "max_tokens" if cut else "tool_use" if has_calls else "end_turn",
        "usage": {"input_tokens": 5, "output_tokens": 2},
    }


def messages_events(parts, cut=False, model="served"):
    whole = _message(parts, cut, model)
    events = [{"type": "message_start", "message": {**whole, "content": [], "stop_reason": None}}]
    for index, each in enumerate(parts):
        start, deltas, _ = _block(*each)
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": piece} for piece in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = {
        "type": "message_delta",
        "delta": {"stop_reason": whole["stop_reason"]},
        "usage": whole["usage"],
    }
    return [*events, ending, {"type": "message_stop"}]


def _item(index, kind, *values):
    """An item of Responses as it starts, the type and the texts of its deltas, and the whole item."""
    if kind == "text":
        start = {"type": "message", "id": f"msg_{index}", "role": "assistant", "content": []}
        content = [{"type": "output_text", "text": values[0], "annotations": []}]
        return start, "output_text", values[0], {**start, "status": "completed", "content": content}
    if kind == "thinking":
        start = {"type": "reasoning", "id": f"rs_{index}", "summary": []}
        summary = [{"type": "summary_text", "text": values[0]}]
        return (
            start,
            "reasoning_summary_text",
            values[0],
            {**start, "summary": summary, "encrypted_content": values[1]},
        )
    if kind == "own":
        return values[0], "", "", values[0]
    start = {
        "type": "function_call",
        "id": f"fc_{index}",
        "call_id": values[0],
        "name": values[1],
        "arguments": "",
    }
    return start, "function_call_arguments", values[2], {**start, "arguments": values[2]}


def _response(parts, cut, model):
    return {
        "id": f"resp_{zlib.crc32(repr(parts).encode())}",
        "object": "response",
        "created_at": 1,
        "model": model,
        "status": "incomplete" if cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "output": [_item(index, *each)[3] for index, each in enumerate(parts)],
        "usage": {"input_tokens": 5, "output_tokens": 2, "total_tokens": 7},
    }


def responses_events(parts, cut=False, model="served"):
    whole = _response(parts, cut, model)
    events = [
        {
            "type": "response.created",
            "response": {**whole, "status": "in_progress", "output": [], "usage": None},
        }
    ]
    for index, each in enumerate(parts):
        start, kind, text, done = _item(index, *each)
        place = {"output_index": index, "item_id": start.get("id"), "content_index": 0, "summary_index": 0}
        events.append({"type": "response.output_item.added", "output_index": index, "item": start})
        events += [{"type": f"response.{kind}.delta", **place, "delta": piece} for piece in pieces(text)]
        events.append({"type": "response.output_item.done", "output_index": index, "item": done})
    return [*events, {"type": f"response.{whole['status']}", "response": whole}]


def ollama_events(parts, cut=False, model="served"):
    lines = []
    for kind, *values in parts:
        if kind == "call":
            with suppress(ValueError):  # Ollama leaves out a call that it cannot parse.
                lines.append(ollama.call(values[1], json.loads(values[2]), values[0]))
        elif kind != "own":
            lines += [ollama.line(**{"content" if kind == "text" else kind: p}) for p in pieces(values[0])]
    return [{**line, "model": model} for line in [*lines, ollama.line("length" if cut else "stop")]]


EVENTS = {
    "chat": chat_events,
    "responses": responses_events,
    "messages": messages_events,
    "ollama": ollama_events,
}


def document(api, parts):
    """The reply when it is not streamed."""
    if api == "responses":
        return _response(parts, False, "served")
    if api == "messages":
        return {**_message(parts, False, "served"), "content": [_block(*each)[2]() for each in parts]}
    calls = [{"id": p[1], "function": {"name": p[2], "arguments": p[3]}} for p in parts if p[0] == "call"]
    text, thinking = ("".join(p[1] for p in parts if p[0] == kind) for kind in ("text", "thinking"))
    message = {"role": "assistant", "content": text, "reasoning_content": thinking, "tool_calls": calls}
    return {**chat_events(parts)[-1], "choices": [{"message": message, "finish_reason": "stop"}]}


def as_sse(events):
    named = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    return "".join(
        f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(named, events, strict=True)
    ).encode()


def stream(api, parts, **options):
    return as_sse(EVENTS[api](parts, **options))


def model_speaking(api, *replies, requests=None, **settings):
    """A model whose server gives each reply in turn: parts, a body or a response."""
    bodies = [stream(api, reply) if isinstance(reply, list) else reply for reply in replies]
    return mock_model(*bodies, requests=requests, api=api, **settings)


def refusal(message, status=400, headers=None, **fields):
    return httpx2.Response(status, json={"error": {"message": message, **fields}}, headers=headers)


def bodies(requests):
    return [json.loads(request.content) for request in requests if request.content]
