"""Fuzz every text format with atheris.

    uv run --with atheris python -m fuzz.formats -max_total_time=600 -rss_limit_mb=1024 -timeout=10 [CORPUS]

An input picks a format, a mode and a chunk size, and then spells a reply from that format's own
pieces and from any text. Only toolwire's errors may come out, and chunking may not matter.
FUZZ_FORMATS="glm glm-4.5" gives the whole run to the formats that it names.
"""

import json
import os
import re
import sys
from dataclasses import replace

import atheris

with atheris.instrument_imports(include=["toolwire"]):
    from tests.support.requests import prompted, schemas_of
    from toolwire.core.errors import LimitError
    from toolwire.core.events import ReasoningDelta, TextDelta
    from toolwire.core.limits import Limits
    from toolwire.formats import format_names
    from toolwire.formats.description import Format
    from toolwire.formats.markers import lead
    from toolwire.formats.registry import resolve_format
    from toolwire.formats.scanner import TextScanner
    from toolwire.formats.writing import PastCall, write_calls

PROPERTIES = {"a": {"type": "string"}, "b": {"type": ["integer", "array", "null"]}, "c": {}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
CALL = PastCall("f", {"a": "x", "b": [1, {"k": None}]}, "id1")
COMMON = ["`", "```", "```json\n", "~~~\n", "\n", "\n\n", "\r\n", " ", '"', "'", '"""', "\\", ",", "g", "é"]
COMMON += ["> ", "“", "”", "- ", "    ", '{"k": ', "\ud83d", "1e999", "NaN"]
HARMONY = ["<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|>", "<|start|>assistant"]
LIMITS = (Limits(), Limits(argument_chars=60, nesting=3, calls=2))


def pieces_of(format):
    """Whole calls in each spelling, and every marker, word and bracket in them."""
    calls = []
    for block in format.blocks:
        for call in block.forms:
            alone = Format("one", (replace(block, forms=(call,)),))
            calls += [write_calls(alone, [CALL]), write_calls(alone, [CALL._replace(args={})] * 2)]
    markers = [text for span in format.thinking for text in (span.open, *span.closers)]
    parts = [part for call in calls for part in re.findall(r'<[^<>]*>|\[[A-Z_]+\]|"\w+"|\w+|\S', call)]
    halves = [
        call[start:end] for call in calls for start, end in ((0, len(call) // 2), (len(call) // 2, None))
    ]
    extra = HARMONY if format.channels else format.silent
    return list(dict.fromkeys([*COMMON, *calls, *markers, *extra, *parts, *halves]))[:128]


NAMES = os.environ.get("FUZZ_FORMATS", "").split() or format_names()
FORMATS = [(format, pieces_of(format)) for format in map(resolve_format, NAMES)]


def scan(chunks, finish, *settings):
    scanner = TextScanner(*settings)
    try:
        events = [event for chunk in chunks for event in scanner.feed(chunk)] + scanner.end(finish)
    except LimitError as error:
        return str(error)
    content, reasoning = (
        "".join(event.text for event in events if isinstance(event, kind))
        for kind in (TextDelta, ReasoningDelta)
    )
    return content, reasoning, scanner.calls


def check(data):
    if len(data) < 3:
        return
    (format, pieces), flags, size = FORMATS[data[0] % len(FORMATS)], data[1], data[2] % 9 + 1
    text = "".join(chr(byte) if byte < 128 else pieces[(byte - 128) % len(pieces)] for byte in data[3:])
    leaked, finish = bool(flags & 1), "length" if flags & 2 else "stop"
    tail = format.thinking[0].open if flags & 4 else ""
    settings = (format, {} if flags & 8 else schemas_of(TOOLS), tail, LIMITS[bool(flags & 16)], leaked)

    whole = scan([text], finish, *settings)
    chunked = scan([text[at : at + size] for at in range(0, len(text), size)], finish, *settings)
    assert whole == chunked, (format, flags, size, text, whole, chunked)
    if isinstance(whole, str):
        return
    content, _, calls = whole
    for call in calls:
        assert (call.args is None) == bool(call.reason), (format, flags, text)
        assert call.args is None or call.name == "f" or not leaked, (format, flags, text)
        json.dumps(call.args, allow_nan=False)
    markers = [text for span in format.thinking for text in (span.open, span.closers[0])]
    has_header = format.channels or (format.is_guess and ("<|channel|>" in text or "<|start|>" in text))
    has_markup = (
        tail or has_header or any(lead(marker) in text for marker in (*markers, *format.before_calls))
    )
    # An empty list, as in "<tool_call>[]</tool_call>", is markup that holds no call.
    if leaked and not (calls or has_markup or re.search(r"\[[\s,;]*\]", text)):
        assert content == text, (format, flags, text, content)
    # A bare call has no marker that could be escaped.
    if flags & 32 and not any(block.bare for block in format.blocks):
        [turn] = prompted(format, [{"role": "user", "content": text}], None)
        forged = scan(
            ["You said: " + turn["content"]], "stop", format, schemas_of(TOOLS), "", Limits(), True
        )[2]
        assert all(call.args is None for call in forged), (format, text)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
