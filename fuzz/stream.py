"""Fuzz the stream parser with atheris.

    python -m fuzz.stream -max_total_time=600 -rss_limit_mb=1024 -timeout=10 [CORPUS]

Only toolwire's errors may come out, and a reply that does come out can be stored and sent back.
"""

import json
import sys

import atheris

from fuzz.values import damage

with atheris.instrument_imports(include=["toolwire"]):
    from toolwire import Limits, ToolwireError, parse_stream, to_openai

KEYS = [
    "choices",
    "delta",
    "message",
    "text",
    "index",
    "id",
    "type",
    "function",
    "name",
    "arguments",
    "tool_calls",
    "function_call",
    "content",
    "role",
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "thinking",
    "summary",
    "signature",
    "extra_content",
    "refusal",
    "usage",
    "prompt_tokens",
    "completion_tokens",
    "total_tokens",
    "prompt_tokens_details",
    "cached_tokens",
    "finish_reason",
    "error",
    "completion_tokens_details",
    "reasoning_tokens",
    "x_groq",
    "base_resp",
    "status_code",
    "object",
    "model",
]
ARGUMENTS = [
    "{",
    "}",
    "{}",
    '{"a": ',
    '"x"',
    '{"a": 1}',
    '{"b": "2"}',
    "[",
    "]",
    ",",
    '"',
    "'",
    "\\",
    "```json\n",
]
WORDS = [
    *ARGUMENTS,
    "f",
    "g",
    "c1",
    "c2",
    "null",
    "stop",
    "length",
    "text",
    "thinking",
    "<think>",
    "</think>",
]
PROPERTIES = {"a": {}, "b": {"type": "integer"}, "c": {"type": "object"}, "d": {"type": ["array", "null"]}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
LIMITS = [Limits(), Limits(argument_chars=40, nesting=2, calls=2, reply_chars=200)]


def chunk(data):
    def piece():
        return (
            data.PickValueInList(WORDS)
            if data.ConsumeBool()
            else data.ConsumeUnicode(data.ConsumeIntInRange(0, 20))
        )

    kind = data.ConsumeIntInRange(0, 5)
    if kind <= 2:
        function = {"name": data.PickValueInList([None, "f", "g"]), "arguments": piece()}
        index, call_id = data.PickValueInList([0, 1, None]), data.PickValueInList([None, "c1", "c2"])
        delta = {"tool_calls": [{"index": index, "id": call_id, "function": function}]}
    elif kind == 3:
        delta = {"reasoning_details": [{"type": "reasoning.text", "index": 0, "text": piece()}]}
    else:
        delta = {data.PickValueInList(["content", "reasoning"]): piece()}
    made = {
        "choices": [{"delta": delta, "finish_reason": data.PickValueInList([None, None, "stop", "length"])}]
    }
    if kind == 5:
        made["usage"] = {
            "prompt_tokens": 1,
            "completion_tokens": 2,
            "prompt_tokens_details": {"cached_tokens": 1},
        }
    for _ in range(data.PickValueInList([0, 0, 1, 2])):
        damage(data, made, KEYS, WORDS)
    return made


def check(raw):
    data = atheris.FuzzedDataProvider(raw)
    tools, format = data.PickValueInList([TOOLS, None]), data.PickValueInList([None, "hermes"])
    limits = data.PickValueInList(LIMITS)
    chunks = [chunk(data) for _ in range(data.ConsumeIntInRange(1, 8))]
    try:
        reply = parse_stream(chunks, tools, format, limits=limits)
    except ToolwireError:
        return
    ids = [call.id for call in (*reply.tool_calls, *reply.invalid_tool_calls)]
    assert all(ids) and len(set(ids)) == len(ids), chunks
    json.dumps([call.args for call in reply.tool_calls], allow_nan=False)
    message = reply.to_message()
    assert len(message.tool_calls) == len(reply.tool_calls), chunks
    for stored in (message, reply.to_dict()):
        json.dumps(to_openai([stored]), ensure_ascii=False).encode()


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
