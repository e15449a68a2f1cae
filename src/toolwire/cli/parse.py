"""`toolwire parse`: a saved stream, a recording or raw text, as the reply."""

import re
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from typing import Any

from toolwire.cli.terminal import decoded, name_of, print_json, read_bytes, read_text
from toolwire.core.errors import StreamError, UsageError
from toolwire.core.protocols.base import error_text
from toolwire.core.protocols.parser import parse_stream
from toolwire.core.protocols.saved import (
    DONE,
    find_completion,
    is_event_stream,
    read_chunks,
    without_http_head,
)
from toolwire.core.reply import Reply
from toolwire.formats import Format, format_for
from toolwire.formats.registry import resolve_format
from toolwire.recording.file import Recorded, is_recording, read_recording

# Tells a server's JSON from a call that a model wrote as bare JSON, by the object's first key.
_SERVER_JSON = re.compile(
    r'\s*\[?\s*\{\s*"(id|object|choices|created|model|delta|role|content|tool_calls|reasoning\w*|error|usage'
    r'|system_fingerprint|service_tier|prompt_filter_results)"\s*:'
)
# A line with a stream's chunk, such as `data: {"choices": [{"delta": ...`, anywhere in the text.
_STRAY_EVENT = re.compile(
    r'^[ \t]*(data: ?)?\{.*"choices": ?\[\{\s*"(index|delta|finish_reason|logprobs)"', re.MULTILINE
)


def run_parse(file: Path | None, format_name: str | None, tools_file: Path | None, prompt_tail: str) -> None:
    format = _format(format_name) if format_name else None
    tools = read_chunks(read_text(tools_file)) if tools_file else None
    data = read_bytes(file)
    if is_recording(data.decode("utf-8-sig", "replace")):  # Its last line may be cut inside a character.
        for _, exchange in read_recording(BytesIO(data), name_of(file)):
            print_json(_recorded(exchange, format, tools, prompt_tail))
        return
    text = without_http_head(decoded(data, name_of(file)))
    if not text.strip():
        raise UsageError("There is nothing to parse: give a file, or pipe a stream in.")
    start = find_completion(text)
    if start is None and (stray := _STRAY_EVENT.search(text)):
        start = stray.start()
    above = text[: start or 0]
    if (
        is_event_stream(text)
        or (start is not None and not above.strip())
        or (_SERVER_JSON.match(text) and (not format or '"choices"' in text))
    ):
        print_json(_plain(_from_server(text, format, tools, prompt_tail)))
    elif start is not None:
        line = above.count("\n") + 1
        raise UsageError(f"A reply starts on line {line}, after other text. Remove what stands before it.")
    else:
        print_json(_plain(parse_stream([text], tools, format or "hermes", prompt_tail)))


def _format(name: str) -> Format:
    """The format of that name, or else of the model of that name."""
    try:
        return resolve_format(name)
    except UsageError:
        if format := format_for(name):
            return format
        raise


def _from_server(
    text: str, format: Format | None, tools: Any, prompt_tail: str, leaked: bool = False
) -> Reply:
    chunks = read_chunks(text)
    saw_done = bool(chunks) and chunks[-1] is DONE
    deltas = [chunk for chunk in chunks if chunk is not DONE]
    reply = parse_stream(deltas, tools, format, prompt_tail, "stop" if saw_done else None, leaked=leaked)
    if is_event_stream(text) and not reply.finish_reason:
        raise StreamError("The stream ends without a finish_reason or [DONE]: it was cut off.")
    return reply


def _recorded(exchange: Recorded, format: Format | None, tools: Any, prompt_tail: str) -> dict[str, Any]:
    """One recorded exchange as a result. An error is not raised, since recordings hold failures too."""
    body = exchange.body.replace("\r\n", "\n")
    if exchange.has_failed:
        return {"error": error_text(body), "status": exchange.status}
    model_format = format_for(str(exchange.request.get("model"))) or resolve_format("auto")
    try:
        tools = tools or exchange.request.get("tools")
        return _plain(_from_server(body, format or model_format, tools, prompt_tail, leaked=format is None))
    except StreamError as error:
        return {"error": str(error), "status": exchange.status}


def _plain(reply: Reply) -> dict[str, Any]:
    """The reply as a dict to print, without its internal and its empty optional fields."""
    fields = asdict(reply)
    del fields["reasoning_field"], fields["origin"]
    for name in ("id", "metadata", "layout"):
        if not fields[name]:
            del fields[name]
    for holder in (fields, *fields["tool_calls"], *fields["invalid_tool_calls"]):
        if not holder["provider_fields"]:
            del holder["provider_fields"]
    return fields
