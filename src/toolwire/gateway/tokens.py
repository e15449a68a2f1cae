"""How many tokens a request has, where no reply says so. A client compacts by this, so it errs high."""

import string
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import msgspec

from toolwire.client.endpoint import Endpoint
from toolwire.client.fitting import fit_request, request_body
from toolwire.client.model import Model
from toolwire.client.source import Workaround
from toolwire.conversation import Media, Message, Opaque, Request, Text, Thinking, Tool, ToolCall
from toolwire.history.repair import unreported

# Words take about four letters a token. Digits, capitals and punctuation can take one each.
_LIGHT = (string.ascii_lowercase + " ").encode()
_LIGHT_BYTES_A_TOKEN = 3.5
_DIGITS = string.digits.encode()
_MORE_A_DIGIT = 0.75  # Digits also split the letters and spaces beside them, as in a hash.
_ASCII = bytes(range(128))
_OTHER_BYTES_A_TOKEN = 2
_TOKENS_A_TURN = 8
_TOKENS_A_PICTURE = 1600
_FILE_CHARACTERS_A_TOKEN = 20
_COUNTING_PATHS = {"messages": "/count_tokens", "responses": "/input_tokens"}
# They count in Messages, whatever protocol their replies are asked for in.
_COUNT_IN_MESSAGES = ("vllm", "sglang", "llamacpp")
_COUNTED_FIELDS = (
    *("model", "messages", "system", "input", "instructions", "tools", "tool_choice"),
    *("thinking", "context_management", "output_config"),
)
_encode = msgspec.json.Encoder(enc_hook=str).encode


def estimate(messages: list[Message], tools: Iterable[Tool] = ()) -> int:
    texts: list[str] = []
    values: list[Any] = [(tool.name, tool.description, tool.parameters) for tool in tools]
    tokens = _TOKENS_A_TURN * (len(messages) + len(values))
    for message in messages:
        for part in message.parts:
            if type(part) is Text or type(part) is Thinking:
                texts.append(part.text)
            elif isinstance(part, ToolCall):
                values.append((part.name, part.args))
            elif isinstance(part, Opaque):
                values.append(part.value)
            elif isinstance(part, Media):
                is_text = part.url.startswith("data:text/") or (part.kind == "file" and not part.url)
                texts.append(part.url or str(part.written) if is_text else "")
                size = len(part.url) // _FILE_CHARACTERS_A_TOKEN if part.kind != "image" else 0
                tokens += max(size, _TOKENS_A_PICTURE)
    written = "\n".join(texts).encode(errors="replace") + _encode(values)
    dense = written.translate(None, _LIGHT)
    other = 0 if dense.isascii() else len(dense.translate(None, _ASCII))
    light = (len(written) - len(dense)) / _LIGHT_BYTES_A_TOKEN
    tokens += round((len(dense) - len(dense.translate(None, _DIGITS))) * _MORE_A_DIGIT)
    return round(tokens + light + len(dense) - other + other / _OTHER_BYTES_A_TOKEN)


async def servers_count(model: Model, request: Request) -> int | None:
    """None if the server has no way to count, or fails."""
    source, provider = model.source, model.setup(request.model or model.name).provider
    api = "messages" if provider.name in _COUNT_IN_MESSAGES else provider.api
    if not isinstance(source, Endpoint) or api not in _COUNTING_PATHS:
        return None
    request, setup = model.prepare(replace(request, live=False), Workaround(api=api))
    sent = fit_request(request, source, setup, unreported).request
    body = {
        name: value for name, value in request_body(sent, setup.provider).items() if name in _COUNTED_FIELDS
    }
    answer = await source.post_below(api, _COUNTING_PATHS[api], body, sent.options.get("extra_headers", {}))
    count = answer.get("input_tokens") if isinstance(answer, dict) else None
    return count if type(count) is int and count > 0 else None
