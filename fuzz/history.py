"""Fuzz the history conversion with atheris.

    python -m fuzz.history -max_total_time=600 -rss_limit_mb=1024 -timeout=10 [CORPUS]

Only toolwire's errors may come out, the input stays as it was, and each call that goes out has its result.
"""

import json
import sys
from contextlib import suppress

import atheris

from fuzz.values import damage

with atheris.instrument_imports(include=["toolwire"]):
    from toolwire import ToolwireError, message_field, to_langchain, to_openai
    from toolwire.core.providers import PROVIDERS

KEYS = [
    "role",
    "type",
    "content",
    "name",
    "id",
    "tool_calls",
    "invalid_tool_calls",
    "tool_call_id",
    "function",
    "arguments",
    "args",
    "error",
    "text",
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "thinking",
    "additional_kwargs",
    "response_metadata",
    "usage_metadata",
    "toolwire",
    "fields",
    "call_fields",
    "reasons",
    "reasoning_field",
    "refusal",
    "function_call",
    "image_url",
    "url",
    "base64",
    "mime_type",
    "status",
    "artifact",
    "extra_content",
    "__invalid__",
    "c1",
]
WORDS = [
    "user",
    "assistant",
    "tool",
    "system",
    "developer",
    "function",
    "ai",
    "text",
    "thinking",
    "reasoning",
    "image",
    "image_url",
    "file",
    "audio",
    "c1",
    "c2",
    "f",
    "{}",
    '{"a":1}',
    '{"a":',
    "null",
    "content",
    "tool_call",
]


def message(data):
    call_id = data.PickValueInList(["c1", "c2", "", None, "x" * 50])
    call = {
        "id": call_id,
        "function": {"name": "f", "arguments": data.PickValueInList(['{"a": 1}', '{"a', ""])},
    }
    made = data.PickValueInList(
        [
            {"role": "user", "content": "Hi"},
            {"role": "system", "content": [{"type": "text", "text": "Rule"}]},
            {"role": "user", "content": [{"type": "image", "base64": "AA", "mime_type": "image/png"}]},
            {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [call]},
            {"type": "ai", "content": "", "invalid_tool_calls": [{"id": call_id, "name": "f", "args": "{"}]},
            {"type": "ai", "content": "Yes", "additional_kwargs": {"toolwire": {"fields": {"x": 1}}}},
            {"role": "tool", "tool_call_id": call_id, "content": "Done"},
        ]
    )
    for _ in range(data.PickValueInList([0, 0, 1, 2])):
        damage(data, made, KEYS, WORDS)
    return made


def check_pairs(sent):
    waiting = []
    for turn in sent:
        if turn["role"] == "tool":
            assert turn["tool_call_id"] == waiting.pop(0), sent
            continue
        assert not waiting, sent
        waiting = [call["id"] for call in turn.get("tool_calls", ())]
        assert all(
            isinstance(json.loads(call["function"]["arguments"]), dict) for call in turn.get("tool_calls", ())
        )
    assert not waiting, sent


def check(raw):
    data = atheris.FuzzedDataProvider(raw)
    provider = data.PickValueInList([None, *PROVIDERS])
    history = [message(data) for _ in range(data.ConsumeIntInRange(1, 6))]
    before = repr(history)
    with suppress(ToolwireError):
        check_pairs(to_openai(history, provider))
    with suppress(ToolwireError):
        check_pairs(to_openai(to_langchain(history), provider))
    with suppress(ToolwireError):
        message_field(history[0], data.PickValueInList(KEYS))
    assert repr(history) == before


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
