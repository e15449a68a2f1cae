"""Fuzz the gateway's reading of one protocol's requests with atheris.

    FUZZ_API=responses python -m fuzz.gateway -max_total_time=600 -rss_limit_mb=2048 -timeout=10

A valid request is damaged, and posted to a gateway whose server always answers. Only 200 or 4xx may result.
"""

import asyncio
import copy
import json
import logging
import os
import sys
import warnings

import atheris
import httpx2

from fuzz.values import damage, strings

with atheris.instrument_imports(include=["toolwire"]):
    from toolwire import ChatToolwire
    from toolwire.core.protocols.parser import parse_stream
    from toolwire.core.reply import as_message
    from toolwire.gateway import create_app
    from toolwire.gateway.incoming import envelope_of

from tests.support.gateway import PATHS
from tests.support.protocols import APIS, EVENTS, document, stream

API = os.environ.get("FUZZ_API", "chat")
PARTS = [("thinking", "Hm", "signed"), ("text", "Hi"), ("call", "c1", "book", '{"room": "a"}')]
ENVELOPE = envelope_of(
    as_message(parse_stream(EVENTS["responses" if API == "messages" else "messages"](PARTS)))
)
IMAGE = "data:image/png;base64,AA"
ROOM = {"type": "string", "pattern": "^a", "anyOf": [{"enum": ["a"]}, {"$ref": "#/$defs/n"}]}
SCHEMA = {
    "type": "object",
    "properties": {"room": ROOM},
    "required": ["room"],
    "$defs": {"n": {"minimum": 1}},
}
BOOK = {"name": "book", "input_schema": SCHEMA}
FUNCTION = {"name": "book", "description": "Book.", "parameters": SCHEMA}
REQUESTS = {
    "chat": {
        "messages": [
            {"role": "system", "content": "Rule"},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]},
            {**document("chat", PARTS)["choices"][0]["message"], "reasoning_details": [{"data": ENVELOPE}]},
            {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "ok"}]},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "book"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
        "stream_options": {"include_usage": True},
    },
    "responses": {
        "instructions": "Rule",
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}]},
            *document("responses", PARTS)["output"],
            {"type": "reasoning", "summary": [], "encrypted_content": ENVELOPE},
            {"type": "custom_tool_call", "call_id": "c2", "name": "patch", "input": "x"},
            {"type": "function_call_output", "call_id": "c1", "output": "ok"},
            {"type": "tool_search_call", "call_id": "c3", "execution": "client", "arguments": {"query": "a"}},
            {"type": "tool_search_output", "call_id": "c3", "tools": [{"type": "function", **FUNCTION}]},
        ],
        "tools": [
            {"type": "function", **FUNCTION},
            {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "patch", "format": {}}]},
            {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
            {"type": "web_search"},
        ],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "book"}]},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    },
    "messages": {
        "system": [{"type": "text", "text": "Rule", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": IMAGE}}]},
            {
                "role": "assistant",
                "content": [
                    *document("messages", PARTS)["content"],
                    {"type": "redacted_thinking", "data": ENVELOPE},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "ok"}]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": BOOK}}]},
        ],
        "tools": [BOOK, {"type": "web_search_20250305", "name": "web_search"}],
        "tool_choice": {"type": "tool", "name": "book"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "thinking": {"type": "enabled", "budget_tokens": 2000},
    },
}
VALID = json.loads(json.dumps({"model": "m", "stream": True, "max_tokens": 99, **REQUESTS[API]}))
EXTRAS = (
    "additional_kwargs toolwire layout origin fields stop user metadata timeout extra_body include $ref anyOf"
    " allOf oneOf not if then items additionalProperties patternProperties const nullable mode tool_removal"
)
WORDS = sorted({*strings(REQUESTS), *VALID, *EXTRAS.split()})


def app_for(upstream, **settings):
    body = stream(upstream, PARTS)
    answer = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body)
    )
    client = httpx2.AsyncClient(transport=answer)
    return create_app(
        ChatToolwire(model="m", base_url="http://mock.test/v1", api=upstream, http_client=client, **settings)
    )


APPS = [*map(app_for, APIS), app_for("chat", provider="ollama"), app_for("chat", format="hermes")]
LOOP = asyncio.new_event_loop()


async def post(app, path, body):
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
        return await client.post(f"http://localhost/v1{path}", content=json.dumps(body))


def check(raw):
    data = atheris.FuzzedDataProvider(raw)
    app, body = data.PickValueInList(APPS), copy.deepcopy(VALID)
    for _ in range(data.ConsumeIntInRange(1, 3)):
        damage(data, body, WORDS, WORDS)
    counts = API == "messages" and data.ConsumeIntInRange(0, 4) == 0
    response = LOOP.run_until_complete(post(app, PATHS[API] + "/count_tokens" * counts, body))
    # A damaged choice or schema can rule out the server's one call, which is then the model's fault.
    is_models_fault = response.status_code == 502 and response.json()["error"]["code"] == "invalid_calls"
    assert response.status_code < 500 or is_models_fault, (response.text, body)
    assert '"code":"internal"' not in response.text, body


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.basicConfig(level=logging.ERROR)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
